"""The disk tier's files. docs/tiers.md describes the format; any change to it raises FORMAT."""

import contextlib
import ctypes
import functools
import itertools
import os
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
from xxhash import xxh3_64_digest

from kvstore.copies import adjacent_runs
from kvstore.keys import KEY_BYTES
from kvstore.pool import Checksums, Label, Slots

FORMAT = 1
NO_PARENT = bytes(KEY_BYTES)

_HEADER, _CATALOG = "header.json", "catalog"
_LABEL_BYTES = 175
_SEAL_BYTES = 8
_RECORDS_AT_ONCE = 4096
_ZEROS_BYTES = 1 << 20
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class Header(msgspec.Struct, frozen=True):
    format: int
    identity: str
    part_bytes: tuple[int, ...]
    replica: str = ""
    fleet_epoch: int = 0

    def suits(self, other: "Header") -> bool:
        return (self.identity, self.part_bytes) == (other.identity, other.part_bytes)


class Record(NamedTuple):
    slot: int
    key: bytes
    parent: bytes
    label: Label
    checksums: bytes


class Folder:
    """One replica's files, under its lock. The calls block, and must not overlap."""

    def __init__(self, path: Path, header: Header, slots: int = 0, lock: int = -1) -> None:
        self.path, self.header, self.slots, self._lock = path, header, slots, lock
        self._body = struct.Struct(
            f"{KEY_BYTES}s{KEY_BYTES}s{_LABEL_BYTES + 1}p{8 * len(header.part_bytes)}s"
        )
        self._record_bytes = self._body.size + _SEAL_BYTES
        self._slot_bytes = {_part_name(rank): size for rank, size in enumerate(header.part_bytes)}
        # Last, so that an erasure which is cut short leaves no bytes without their label.
        self._slot_bytes[_CATALOG] = self._record_bytes

    @staticmethod
    def can_record(label: Label) -> bool:
        return len(msgspec.json.encode(label)) <= _LABEL_BYTES

    def clear(self) -> None:
        for path in (*self.path.glob(_part_name("*")), self.path / _CATALOG):
            path.unlink(missing_ok=True)

    def prepare(self) -> None:
        """Make the files that are missing, and cut off slots that the tier no longer has."""
        os.fchmod(self._lock, 0o700)
        for name, size in self._slot_bytes.items():
            if not _is_own_file(self.path / name):
                (self.path / name).unlink(missing_ok=True)
            else:
                (self.path / name).chmod(0o600)
            with _opened(self.path / name, os.O_CREAT) as file:
                os.ftruncate(file, min(os.fstat(file).st_size, self.slots * size))
        self.note_epoch(self.header.fleet_epoch)

    def note_epoch(self, fleet_epoch: int) -> None:
        self.header = msgspec.structs.replace(self.header, fleet_epoch=fleet_epoch)
        if read_header(self.path) != self.header:
            (draft := self.path / "header.draft").unlink(missing_ok=True)
            with _opened(draft, os.O_CREAT) as file:
                _write_all(file, memoryview(msgspec.json.encode(self.header)), 0)
                os.fsync(file)
            draft.replace(self.path / _HEADER)

    def records(self) -> Iterator[Record]:
        """Those that are whole."""
        size, slots = self._record_bytes, itertools.count()
        with _opened(self.path / _CATALOG) as file:
            while len(batch := os.read(file, size * _RECORDS_AT_ONCE)) >= size:
                for at, slot in zip(range(0, len(batch) - size + 1, size), slots, strict=False):
                    body = batch[at : at + self._body.size]
                    if batch[at + len(body) : at + size] == xxh3_64_digest(body, slot):
                        key, parent, label, checksums = self._body.unpack(body)
                        yield Record(slot, key, parent, _decode_label(label), checksums)

    def record(
        self, slots: Slots, chain: Sequence[bytes], checksums: Checksums, label: Label
    ) -> None:
        """`chain` is the first block's parent, and then the blocks' own keys."""
        encoded, sealed = msgspec.json.encode(label), []
        for block, slot in enumerate(slots.tolist()):
            body = self._body.pack(
                chain[block + 1], chain[block], encoded, checksums[block].tobytes()
            )
            sealed.append(body + xxh3_64_digest(body, slot))
        self._put_records(slots, sealed)

    def unrecord(self, slots: Slots) -> None:
        self._put_records(slots, [bytes(self._record_bytes)] * len(slots))

    def erase(self, slots: Slots) -> None:
        """Their bytes read as zeros from now on, also after a crash."""
        for name, size in self._slot_bytes.items() if len(slots) else ():
            with contextlib.suppress(FileNotFoundError), _opened(self.path / name) as file:
                length = os.fstat(file).st_size
                for first, end in adjacent_runs(slots):
                    offset = slots.item(first) * size
                    _punch(file, offset, min((end - first) * size, length - offset))
                os.fsync(file)

    def erase_where(self, doomed: Callable[[Label], bool]) -> None:
        """It goes by the catalog, which also has blocks that a pool has dropped."""
        doomed = functools.cache(doomed)
        self.erase(np.array([r.slot for r in self.records() if doomed(r.label)], np.int64))

    def close(self) -> None:
        os.close(self._lock)

    def _put_records(self, slots: Slots, records: list[bytes]) -> None:
        with _opened(self.path / _CATALOG) as file:
            for first, end in adjacent_runs(slots):
                content = memoryview(b"".join(records[first:end]))
                _write_all(file, content, slots.item(first) * self._record_bytes)


class PartFile:
    """A rank's parts of the blocks on disk, and the `[slots, block_bytes]` memory beside them."""

    def __init__(self, folder: str, rank: int, memory: np.ndarray) -> None:
        self._file = _open(Path(folder, _part_name(rank)))
        self._memory, self._size = memory.data.cast("B"), memory.shape[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._file)

    def read(self, slots: Slots, places: Slots) -> None:
        """What a file cut short lacks is read as zeros, and left to the checksums."""
        for content, offset in self._extents(slots, places):
            while content and (count := os.preadv(self._file, [content], offset)):
                content, offset = content[count:], offset + count
            content[:] = bytes(len(content))

    def write(self, slots: Slots, places: Slots) -> None:
        for content, offset in self._extents(slots, places):
            _write_all(self._file, content, offset)

    def _extents(self, slots: Slots, places: Slots) -> Iterator[tuple[memoryview, int]]:
        for first, end in adjacent_runs(slots, places):
            at = places.item(first) * self._size
            yield self._memory[at : at + (end - first) * self._size], slots.item(first) * self._size


def read_header(folder: Path) -> Header | None:
    with contextlib.suppress(OSError, ValueError), _opened(folder / _HEADER) as file:
        header = msgspec.json.decode(os.read(file, 1 << 16), type=Header)
        return header if header.format == FORMAT else None
    return None


@functools.lru_cache(1024)
def _decode_label(encoded: bytes) -> Label:
    return msgspec.json.decode(encoded, type=Label)


def _part_name(rank: object) -> str:
    return f"rank-{rank}"


def _is_own_file(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        found = path.lstat()
        return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
    return False


def _open(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)


@contextlib.contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    file = _open(path, flags)
    try:
        yield file
    finally:
        os.close(file)


def _write_all(file: int, content: memoryview, offset: int) -> None:
    while content:
        count = os.pwrite(file, content, offset)
        content, offset = content[count:], offset + count


def _punch(file: int, offset: int, length: int) -> None:
    """Make a hole, or write zeros on a file system that has none."""
    if length > 0 and _fallocate(file, _PUNCH_HOLE_AND_KEEP_SIZE, offset, length):
        zeros = memoryview(bytes(_ZEROS_BYTES))
        for at in range(0, length, _ZEROS_BYTES):
            _write_all(file, zeros[: length - at], offset + at)
