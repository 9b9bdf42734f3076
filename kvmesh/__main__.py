import os
import sys

# `python -m` puts the current folder first, where a `worker.py` would hide kvmesh's package.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from kvmesh.cli import main

main()
