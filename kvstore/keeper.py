"""A program that runs a command, and leaves none of its processes and none of its folders.

It reads the job as one line of JSON, and cleans up when the command ends or its input closes,
which happens however its starter dies. It is run by path, with the standard library alone.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator

_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP}
# These end by themselves once the rest has, and first remove folders and files in /dev/shm.
_CLEANERS = (b"multiprocessing.resource_tracker", os.fsencode(__file__))
_CLEANERS_SECONDS, _SWEEP_SECONDS = 5, 30


def main() -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If inherited as ignored, it is never sent.
    job = json.loads(sys.stdin.buffer.readline())
    _adopt_orphans()
    # Twice over, because Ray kills an ending actor's own children outright.
    if not (child := os.fork()):
        _adopt_orphans()
        child = _start(job["command"]) if job["command"] else 0
        threading.Thread(target=_hang_up_at_end_of_input, daemon=True).start()
    status = _wait_for(child)
    _kill_descendants()
    for folder in job["folders"]:
        shutil.rmtree(folder, ignore_errors=True)
    return status


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _start(command: list[str]) -> int:
    return os.posix_spawnp(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setsigmask=(),
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )


def _hang_up_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGHUP)


def _wait_for(child: int) -> int:
    """Its status as a shell gives it. SIGTERM is passed on to it."""
    while (number := signal.sigwait(_SIGNALS)) != signal.SIGHUP:
        if number == signal.SIGTERM and child:
            os.kill(child, signal.SIGTERM)
        if (status := dict(_reap()).get(child)) is not None:
            return 128 - status if status < 0 else status
    return 0


def _reap() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _kill_descendants() -> None:
    """Each round's orphans are the next round's children."""
    started = time.monotonic()
    while (children := dict(_children())) and time.monotonic() < started + _SWEEP_SECONDS:
        patient = time.monotonic() < started + _CLEANERS_SECONDS
        for pid, command in children.items():
            if not (patient and any(cleaner in command for cleaner in _CLEANERS)):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
        list(_reap())


def _children() -> Iterator[tuple[int, bytes]]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                with open(f"/proc/{pid}/cmdline", "rb") as command:
                    yield int(pid), command.read()


if __name__ == "__main__":
    sys.exit(main())
