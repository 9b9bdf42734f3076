import os
import subprocess
import sys

import psutil
import pytest

from testbed.fleets import alive, wait_until

STARTER = """
import sys
from kvstore.children import kept_process, socket_folder
folder = socket_folder()
with kept_process([sys.executable, "-c", sys.argv[1], str(folder)], [folder], 5) as process:
    process.wait()
"""
# It has shared memory, and a daemon that ignores SIGTERM and leaves its session and its parent.
UNTIDY = """
import subprocess, sys, time
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=8)
subprocess.run(["sh", "-c", "trap '' TERM; setsid sleep 60 &"])
print(sys.argv[1], "/dev/shm/" + memory.name, flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("victims", [[0], [1], [2], [3], [0, 1]], ids=str)
def test_nothing_is_left_whichever_process_is_killed(victims):
    """They are the starter, its two keepers, and the command."""
    command = [sys.executable, "-c", STARTER, UNTIDY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as starter:
        files = starter.stdout.readline().split()
        line = [psutil.Process(starter.pid)]
        for _ in range(3):
            line += [child for child in line[-1].children() if child.name() != "sleep"][:1]
        started = line[0].children(recursive=True)
        assert (len(started), list(map(os.path.exists, files))) == (5, [True, True])
        for victim in victims:
            line[victim].kill()
        wait_until(lambda: not alive(started))
    assert list(filter(os.path.exists, files)) == []
