"""Where the control record lasts: the state directory, and its mirror in Redis."""

import asyncio
import contextlib
import fcntl
import os
from pathlib import Path

import msgspec
from redis.exceptions import RedisError

from kvstore.adapters import AdapterStore
from kvstore.errors import KVMeshError
from kvstore.redis_client import connect, fleet_key
from router.control.record import FORMAT, ControlRecord

MIRROR_SECONDS = 10
_REDIS_SECONDS = 1.0
# Writes unless a controller of an older lineage has. A value starts with its lineage.
_CLAIM = """
local held = redis.pcall('GET', KEYS[1])
local is_claim = type(held) == 'string' and string.find(held, '^%d+%-%x+\\n{')
if is_claim and string.sub(held, 1, #ARGV[1]) < ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1] .. '\\n' .. ARGV[2], 'EX', ARGV[3])
return 1
"""


class _Versioned(msgspec.Struct):
    format: int


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / "control.json"
        self.adapters = AdapterStore(path / "adapters")
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "lock").open("a")
        except OSError as error:
            raise KVMeshError(f"Cannot use {path} ({error.strerror}): set --state-dir.") from None

    def try_lock(self) -> bool:
        """Of the routers that share this directory, one holds it until it ends."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self._lock.close()

    def read(self) -> ControlRecord | None:
        if not self._file.exists():
            return None
        try:
            content = self._file.read_bytes()
            if (found := msgspec.json.decode(content, type=_Versioned).format) > FORMAT:
                raise KVMeshError(f"{self._file} has format {found}: upgrade kvmesh to read it.")
            return msgspec.json.decode(content, type=ControlRecord)
        except (OSError, ValueError) as error:
            raise KVMeshError(f"Cannot read {self._file} ({error}): restore it.") from None

    def write(self, record: ControlRecord) -> None:
        draft = self._file.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(record)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Mirrored(msgspec.Struct):
    controller_url: str
    record: ControlRecord


class Mirror:
    """How other routers find the controller. It expires unless the controller renews it."""

    def __init__(self, redis_url: str) -> None:
        self._redis, self._key = connect(redis_url), fleet_key(redis_url, "control")

    async def read(self) -> Mirrored | None:
        with contextlib.suppress(RedisError, OSError, ValueError):
            async with asyncio.timeout(_REDIS_SECONDS):
                value = await self._redis.get(self._key)
            return msgspec.json.decode((value or b"").partition(b"\n")[2], type=Mirrored)  # type: ignore[arg-type]
        return None

    async def claim(self, mirrored: Mirrored) -> bool:
        """False only if Redis shows that another controller comes first."""
        arguments = mirrored.record.lineage, msgspec.json.encode(mirrored), MIRROR_SECONDS
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(_REDIS_SECONDS):
                return bool(await self._redis.eval(_CLAIM, 1, self._key, *arguments))
        return True

    async def close(self) -> None:
        await self._redis.aclose()
