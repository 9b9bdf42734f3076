"""Deliberate faults inside a worker's processes."""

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


def signal_at_read(trigger):
    """Once the file `trigger` holds "during|after SIGNAL PID...", the next read sends it."""
    return f"""
import os
from kvstore.arena import Arena
_run = Arena.run

async def _run_with_signal(self, job):
    if not (job.HasField("read") and os.path.exists({str(trigger)!r})):
        return await _run(self, job)
    when, number, *pids = open({str(trigger)!r}).read().split()
    os.remove({str(trigger)!r})
    outcome = await _run(self, job) if when == "after" else None
    for pid in pids:
        os.kill(int(pid), int(number))
    return outcome or await _run(self, job)

Arena.run = _run_with_signal
"""
