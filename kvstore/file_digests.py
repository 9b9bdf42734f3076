"""Digests of large files: in parallel, with progress, and read only once."""

import contextlib
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvstore.identity import digest

log = logging.getLogger(__name__)

_SEGMENT_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_PROGRESS_SECONDS = 5
# A file written this recently could be written again without its times changing.
_SETTLED_NS = 2 * 10**9
_DIGEST_BYTES = 32


def fingerprint(path: Path) -> tuple[int, ...]:
    """Changes with every write. Unlike the modification time, ctime cannot be set back."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def digest_files(paths: Sequence[Path]) -> bytes:
    """Of these files' names and contents."""
    segments = [
        (path, offset) for path in paths for offset in range(0, path.stat().st_size, _SEGMENT_BYTES)
    ]
    digests, shown = [], time.monotonic()
    with ThreadPoolExecutor() as threads:
        for part in threads.map(lambda segment: _digest_segment(*segment), segments):
            digests.append(part)
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                log.info("Digesting the weights: %.0f%%", 100 * len(digests) / len(segments))
    return digest("files", digests)


def remembered_digest(paths: Sequence[Path]) -> bytes:
    """`digest_files`, kept in the user's cache folder for as long as no file is touched."""

    def state() -> list[tuple[bytes, bytes, tuple[int, ...]]]:
        return [(bytes(path), bytes(path.resolve()), fingerprint(path)) for path in paths]

    before, started = state(), time.time_ns()
    if any(started - times[-1] < _SETTLED_NS for *_, times in before):
        return digest_files(paths)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    memo = cache / "kvmesh" / "digests-1" / digest("state", before).hex()
    found = None
    with contextlib.suppress(OSError):  # A cache that cannot be used costs only time.
        memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with memo.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # Replicas that start together read the files once.
            file.seek(0)
            saved = file.read()
            if saved == _sealed(saved[:_DIGEST_BYTES]):
                return saved[:_DIGEST_BYTES]
            found = digest_files(paths)
            if state() == before:
                file.truncate(0)
                file.write(_sealed(found))
    return found or digest_files(paths)


def _sealed(value: bytes) -> bytes:
    """So that a torn or zeroed memo is never taken for a digest."""
    return value + hashlib.sha256(value).digest()


def _digest_segment(path: Path, offset: int) -> tuple[str, bytes]:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        for _ in range(_SEGMENT_BYTES // _READ_BYTES):
            hashed.update(file.read(_READ_BYTES))
    return path.name, hashed.digest()
