"""Child processes that do not outlive their parent."""

import contextlib
import ctypes
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@contextlib.contextmanager
def child_process(
    command: Sequence[str], grace_seconds: float = 10, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """It is stopped when the block ends, or by the kernel if the calling thread dies first.

    It has a session of its own, so that Ctrl-C reaches only the parent, which stops its
    children in order.
    """
    with subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)
            try:
                process.wait(grace_seconds)
            except subprocess.TimeoutExpired:
                process.kill()
