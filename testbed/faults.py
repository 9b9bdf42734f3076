"""Deliberate faults in a worker's keys, for verification to catch."""

import os

ADAPTER_LEFT_OUT = """
from kvstore.identity import Identity
_for_request = Identity.for_request
Identity.for_request = lambda self, salt, adapter="": _for_request(self, salt)
"""
WEIGHTS_LEFT_OUT = """
from kvstore.checkpoint import WeightFiles
WeightFiles.version = lambda self, config: "0" * 64
"""
NO_PROBE = """
from kvstore.verifier import Verifier
Verifier.compute_probe = lambda self: self._engine.wait_until_up()
"""


def with_faults(environment, folder, *faults):
    """An environment in which every Python process has these faults."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text("".join(faults))
    path = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path}
