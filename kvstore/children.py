"""Child processes and temporary folders that do not outlive their parent."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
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


@contextlib.contextmanager
def kept_process(
    command: Sequence[str], folders: Sequence[Path], grace_seconds: float, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """For a command that starts processes of its own. They all end with it, and `folders` go.

    That holds even if this process gets SIGKILL. The status for a signal is 128 and its number.
    """
    with contextlib.ExitStack() as stack:
        for folder in folders:  # In case the keeper is killed.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        keeper = stack.enter_context(
            subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, start_new_session=True, **options)
        )
        assert keeper.stdin
        job = {"command": command, "folders": list(map(str, folders))}
        keeper.stdin.write(json.dumps(job).encode() + b"\n")
        keeper.stdin.flush()
        try:
            yield keeper
        finally:
            if keeper.poll() is None:
                os.killpg(keeper.pid, signal.SIGCONT)
                if grace_seconds:
                    keeper.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        keeper.wait(grace_seconds)


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """It is removed even if this process gets SIGKILL."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    with kept_process([], [folder], 0, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield folder


def socket_folder() -> Path:
    """For `kept_process`. A socket's path must fit in 107 bytes, which rules out a long TMPDIR."""
    return Path(tempfile.mkdtemp(prefix="kvmesh-", dir="/tmp"))


def import_path() -> str:
    """This process's, as a child's PYTHONPATH."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
