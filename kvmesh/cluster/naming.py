"""Keeping apart the fleets that `kvmesh serve` runs on one Redis.

The first has no name, so that workers and routers given the bare URL join it. A later one makes up
a name. Each remembers which it was in its state directory.
"""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from kvstore.errors import KVMeshError
from kvstore.index import Index, IndexUnavailableError
from kvstore.redis_client import connect, fleet_key, fleet_of, with_fleet
from kvstore.tasks import Background

log = logging.getLogger(__name__)

_RENEW_SECONDS, _HOLD_MS, _REDIS_SECONDS = 1, 6000, 2
# Holds the name for ARGV[2] ms and gives 0, or gives the time that another holder has left.
_HOLD = """
local holder = redis.pcall('GET', KEYS[1])
local left = redis.call('PTTL', KEYS[1])
if type(holder) == 'string' and holder ~= ARGV[1] and left > 0 then return left end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 0
"""


class _Remembered(msgspec.Struct):
    id: str
    name: str = ""


@contextlib.asynccontextmanager
async def own_fleet(url: str, state_dir: Path) -> AsyncIterator[str]:
    """Gives the Redis URL with this fleet's name in it, and holds that name meanwhile."""
    file, given = state_dir / "fleet.json", fleet_of(url)
    fleet, has_run, background = _recall(file), file.exists(), Background()
    async with connect(url) as redis:
        url = with_fleet(url, given or fleet.name)
        try:
            if not await _take(redis, url, fleet.id):
                if given:
                    raise KVMeshError(
                        f"Another `kvmesh serve` runs the fleet {given!r} on this Redis: choose "
                        "another --fleet, or join that one with `kvmesh worker`."
                    )
                if has_run:
                    await _refuse_to_desert_workers(url)
                    log.warning("Another fleet has taken this one's name, so it takes a new one")
                fleet.name = f"fleet-{secrets.token_hex(4)}"
                url = with_fleet(url, fleet.name)
                await _take(redis, url, fleet.id)
        except (RedisError, OSError, IndexUnavailableError) as error:
            raise KVMeshError(f"Redis refuses this fleet: {str(error) or 'no answer'}") from None
        _remember(file, fleet)
        if name := fleet_of(url):
            log.info("Workers and routers join this fleet with --fleet %s", name)
        background.spawn(_keep(redis, url, fleet.id))
        try:
            yield url
        finally:
            await background.close()
            with contextlib.suppress(RedisError, OSError):
                await _hold(redis, url, fleet.id, 1)


async def _refuse_to_desert_workers(url: str) -> None:
    """Workers that were started by hand may be this fleet's, and would now serve the other."""
    index = Index(url)
    try:
        names = [card.replica for card in await index.members()]
    finally:
        await index.close()
    if joined := [name for name in names if not re.fullmatch(r"replica-[\d.]+", name)]:
        raise KVMeshError(
            f"Another `kvmesh serve` has taken this fleet's name, with its worker {joined[0]!r}: "
            "stop that one, or give one of them and its workers a --fleet."
        )


async def _take(redis: Redis, url: str, holder: str) -> bool:
    """A holder that lives renews its time. One that has died is waited out."""
    earlier = None
    while left := await _hold(redis, url, holder, _HOLD_MS):
        if earlier is not None and left > earlier:
            return False
        earlier = left
        await asyncio.sleep(0.1)
    return True


async def _keep(redis: Redis, url: str, holder: str) -> None:
    lost = False
    while True:
        await asyncio.sleep(_RENEW_SECONDS)
        with contextlib.suppress(RedisError, OSError):
            was_lost, lost = lost, bool(await _hold(redis, url, holder, _HOLD_MS))
            if lost and not was_lost:
                log.error("Another `kvmesh serve` has this fleet's name: restart one with --fleet")


async def _hold(redis: Redis, url: str, holder: str, milliseconds: int) -> int:
    async with asyncio.timeout(_REDIS_SECONDS):
        return int(await redis.eval(_HOLD, 1, fleet_key(url, "serve"), holder, milliseconds))


def _recall(file: Path) -> _Remembered:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Remembered)
    except (FileNotFoundError, NotADirectoryError):
        return _Remembered(secrets.token_hex(8))
    except (OSError, ValueError) as error:
        raise KVMeshError(f"Cannot read {file} ({error}): restore it or delete it.") from None


def _remember(file: Path, fleet: _Remembered) -> None:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (draft := file.with_suffix(".draft")).write_bytes(msgspec.json.encode(fleet))
        draft.replace(file)
    except OSError as error:
        raise KVMeshError(
            f"Cannot use {file.parent} ({error.strerror}): set --state-dir."
        ) from None
