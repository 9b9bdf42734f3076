"""Which replica has which folder of a --disk-dir. A model's folders are called its family."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from kvstore.disk_files import FORMAT, Folder, Header, read_header
from kvstore.errors import KVMeshError
from kvstore.identity import Identity, digest
from kvstore.pool import Label
from kvstore.settings import StoreSettings

log = logging.getLogger(__name__)

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def claim_folder(
    settings: StoreSettings, identity: Identity, part_bytes: Sequence[int]
) -> Folder | None:
    """A folder that no running replica has. None if the disk is too full even for that."""
    root, size = Path(settings.disk_dir or "").expanduser().absolute(), settings.disk_bytes or 0
    if not (slots := size // sum(part_bytes)):
        raise KVMeshError(f"--disk-cache must hold at least one block of {sum(part_bytes)} bytes.")
    header = Header(FORMAT, identity.namespace().hex(), tuple(part_bytes), settings.replica)
    family = root / f"kvmesh-{digest('model', identity.model)[:8].hex()}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if size > (total := shutil.disk_usage(root).total):
            raise KVMeshError(
                f"The disk tier needs {size / 2**30:.1f} GiB and the file system of {root} has "
                f"{total / 2**30:.1f} GiB in all: lower --disk-cache."
            )
        family.mkdir(mode=0o700, exist_ok=True)
        if family.lstat().st_uid != os.geteuid():
            raise KVMeshError(f"{family} belongs to another user: choose another --disk-dir.")
        with _claims_held(family):
            return _claim(family, header, slots)
    except OSError as error:
        if error.errno in _FULL:
            log.warning("There is no disk tier, as %s is full", root)
            return None
        raise KVMeshError(f"Cannot use {root} ({error.strerror}): set --disk-dir.") from None


def sweep_unclaimed(family: Path, doomed: Callable[[Label], bool]) -> None:
    """Erase blocks on behalf of replicas that are down, since they may never come back."""
    with _claims_held(family):
        for path, lock in _unclaimed(family):
            try:
                if header := read_header(path):
                    Folder(path, header).erase_where(doomed)
            except OSError as error:
                log.warning("Cannot erase blocks in %s: %s", path, error)
            finally:
                os.close(lock)


def _claim(family: Path, header: Header, slots: int) -> Folder:
    def preference(path: Path) -> tuple[bool, bool]:
        found = read_header(path)
        return (found.replica == header.replica, found.suits(header)) if found else (False, False)

    if not (locks := dict(_unclaimed(family))):
        names = (family / str(number) for number in itertools.count())
        next(path for path in names if not os.path.lexists(path)).mkdir(mode=0o700)
        locks = dict(_unclaimed(family))
    if not locks:
        raise OSError(errno.ENOLCK, "its file system cannot lock a folder")
    path = max(locks, key=preference)
    try:
        if (found := read_header(path)) and found.suits(header):
            header = msgspec.structs.replace(header, fleet_epoch=found.fleet_epoch)
        else:
            Folder(path, header).clear()
        folder = Folder(path, header, slots, locks[path])
        folder.prepare()
        del locks[path]
        return folder
    finally:
        for lock in locks.values():
            os.close(lock)


@contextlib.contextmanager
def _claims_held(family: Path) -> Iterator[None]:
    """Without this, a replica that starts could find its folder locked by one that only looks."""
    lock = os.open(family, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.fchmod(lock, 0o700)
        yield
    finally:
        os.close(lock)


def _unclaimed(family: Path) -> Iterator[tuple[Path, int]]:
    """Locks each folder that is free. One that has folders inside is not of this format."""
    for path in sorted(family.iterdir()):
        if path.name.isdecimal() and not path.is_symlink() and path.is_dir():
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            with contextlib.suppress(BlockingIOError):
                if not any(entry.is_dir() for entry in path.iterdir()):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield path, lock
                    continue
            os.close(lock)
