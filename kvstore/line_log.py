"""A JSON Lines file that is written behind, so that a slow or full disk only costs lines."""

import logging
import os
import threading
from collections import Counter

import msgspec

from kvstore.errors import KVMeshError

log = logging.getLogger(__name__)

DROPPED = "log_lines_dropped"
_WAITING_BYTES = 16 << 20
_BATCH_SECONDS = 0.2
_CLOSE_SECONDS = 2.0


class LineLog:
    """Processes may share a file. It is opened for each batch, so it can be rotated by renaming."""

    def __init__(self, path: str, counters: Counter[str]) -> None:
        self._path, self._counters = path, counters
        try:
            os.close(self._open())
        except OSError as error:
            raise KVMeshError(f"Cannot append to {path}: {error.strerror}.") from None
        counters[DROPPED] = 0
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._failing = self._torn = False
        self._lock, self._closing = threading.Lock(), threading.Event()
        # A daemon, since a write to a hung disk may never return.
        self._writer = threading.Thread(target=self._keep_writing, name="kvmesh-log", daemon=True)
        self._writer.start()

    def append(self, entry: object) -> None:
        line = msgspec.json.encode(entry) + b"\n"
        with self._lock:
            if self._waiting_bytes > _WAITING_BYTES:
                self._counters[DROPPED] += 1
            else:
                self._waiting.append(line)
                self._waiting_bytes += len(line)

    def close(self) -> None:
        self._closing.set()
        self._writer.join(_CLOSE_SECONDS)

    def _open(self) -> int:
        # Opening a pipe that nobody reads would block.
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        os.set_blocking(file, True)
        return file

    def _keep_writing(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_BATCH_SECONDS)
            with self._lock:
                lines, self._waiting, self._waiting_bytes = self._waiting, [], 0
            if lines:
                self._write(b"".join(lines))

    def _write(self, lines: bytes) -> None:
        lines, written = b"\n" * self._torn + lines, 0
        try:
            file = self._open()
            try:
                while written < len(lines):
                    written += os.write(file, lines[written:])
            finally:
                os.close(file)
            self._failing = self._torn = False
        except OSError as error:
            with self._lock:
                self._counters[DROPPED] += lines.count(b"\n", max(written, self._torn))
            if written:
                self._torn = not lines.endswith(b"\n", 0, written)
            if not self._failing:
                log.warning("Lines for %s are being dropped: %s", self._path, error.strerror)
            self._failing = True
