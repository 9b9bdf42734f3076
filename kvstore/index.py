"""The Redis index: which replicas live, and a hint of what each holds.

Each tier of each incarnation has one set of key prefixes, which expires with its heartbeat.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from redis.exceptions import RedisError

from kvstore.keys import KEY_BYTES
from kvstore.redis_client import connect, fleet_key
from kvstore.script_line import ScriptLine
from kvstore.stubs.kvmesh_pb2 import Card

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
LOOKUP_SECONDS = 0.06
_LIFETIME_MS = 6000
_WITHDRAW_SECONDS = 0.25
_BACKGROUND_SECONDS = 2.0
# A false match costs one refused lease, since owners compare full keys.
_HINT_BYTES = 8

# Expiry follows Redis's clock, so the hosts' clocks need not agree.
_MEMBERS_SCRIPT = f"""
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local kind = redis.call('TYPE', KEYS[1]).ok
if kind ~= 'zset' and kind ~= 'none' then redis.call('DEL', KEYS[1]) end
if ARGV[1] then
  redis.call('ZADD', KEYS[1], now + {_LIFETIME_MS}, ARGV[1])
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
  redis.call('PEXPIRE', KEYS[1], {_LIFETIME_MS})
end
return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')
"""

# Replicas mostly hold the same share of a prompt, so each search starts at the last answer.
_LOOKUP_SCRIPT = f"""
local hints, lengths, guess = ARGV[1], {{}}, 0
local function holds(set, block)
  local hint = string.sub(hints, (block - 1) * {_HINT_BYTES} + 1, block * {_HINT_BYTES})
  return redis.pcall('SISMEMBER', set, hint) == 1
end
for i, set in ipairs(KEYS) do
  local low, high = 0, #hints / {_HINT_BYTES}
  if guess > 0 and not holds(set, guess) then
    high = holds(set, 1) and guess - 1 or 0
  elseif guess == high or not holds(set, guess + 1) then
    low, high = guess, guess
  elseif holds(set, high) then
    low = high
  else
    low = guess + 1
  end
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if holds(set, middle) then low = middle else high = middle - 1 end
  end
  lengths[i], guess = low, low
end
return lengths
"""


class IndexUnavailableError(Exception):
    pass


class Index:
    def __init__(self, url: str, patience: float = LOOKUP_SECONDS) -> None:
        """`patience` is the longest that a lookup keeps its caller waiting, in seconds."""
        self._redis, self._members_key = connect(url), fleet_key(url, "members")
        self._members = self._redis.register_script(_MEMBERS_SCRIPT)
        self._lookups = ScriptLine(self._redis.connection_pool, _LOOKUP_SCRIPT, self._lost)
        self._patience = patience
        self.available = True

    async def lookup(self, keys: Sequence[bytes], cards: Iterable[Card]) -> dict[str, int]:
        """How many of these consecutive keys each incarnation holds, on its fullest tier."""
        held = await self.lookup_tiers(keys, cards)
        return {incarnation: max(tiers.values()) for incarnation, tiers in held.items()}

    async def lookup_tiers(
        self, keys: Sequence[bytes], cards: Iterable[Card]
    ) -> dict[str, dict[str, int]]:
        """How many each incarnation holds on each tier, in one round trip.

        Empty if Redis is slow to answer. If it has stopped answering, empty at once until it
        answers a heartbeat again.
        """
        places = [(card.incarnation, tier) for card in cards for tier in card.tiers]
        held: dict[str, dict[str, int]] = {}
        if not (self.available and keys and places):
            return held
        hints = np.frombuffer(b"".join(keys), np.uint64)[:: KEY_BYTES // _HINT_BYTES].tobytes()
        lengths = await self._lookups.call(
            [_set_name(*place) for place in places], hints, self._patience
        )
        for (incarnation, tier), length in zip(places, lengths or (), strict=False):
            held.setdefault(incarnation, {})[tier] = length
        return held

    async def members(self, heartbeat: Card | None = None) -> list[Card]:
        """The replicas whose heartbeat lives, after renewing the caller's own."""
        async with self._within(_BACKGROUND_SECONDS):
            own = [heartbeat.SerializeToString()] if heartbeat else []
            entries = await self._members([self._members_key], own)
        if not self.available:
            log.warning("Redis answers again")
        self.available = True
        cards = []
        for entry in entries:
            with contextlib.suppress(DecodeError):
                cards.append(Card.FromString(entry))
        return [card for card in cards if card.incarnation and card.address]

    async def update(
        self, card: Card, tier: str, version: int, changes: dict[bytes, bool], fresh: bool
    ) -> bool:
        """Take a tier's set to `version`. False if it had missed an earlier one, or was lost.

        The version is a member of the set, so that the two can only be lost together.
        """
        name = _set_name(card.incarnation, tier)
        added = [key[:_HINT_BYTES] for key, held in changes.items() if held]
        removed = [key[:_HINT_BYTES] for key, held in changes.items() if not held]
        async with self._within(_BACKGROUND_SECONDS), self._redis.pipeline() as batch:
            if fresh:
                batch.unlink(name)
            batch.sadd(name, f"version:{version}", *added)
            if removed:
                batch.srem(name, *removed)
            batch.pexpire(name, _LIFETIME_MS)
            batch.srem(name, f"version:{version - 1}")
            # Where junk has taken the set's name, its commands fail and it is made afresh.
            results = await batch.execute(raise_on_error=False)
        return fresh or bool(results[-1] == 1)

    async def withdraw(self, card: Card) -> None:
        with contextlib.suppress(IndexUnavailableError):
            async with self._within(_WITHDRAW_SECONDS), self._redis.pipeline() as batch:
                batch.zrem(self._members_key, card.SerializeToString())
                for tier in card.tiers:
                    batch.unlink(_set_name(card.incarnation, tier))
                await batch.execute()

    async def close(self) -> None:
        await self._lookups.close()
        await self._redis.aclose()

    def _lost(self, reason: str) -> None:
        if self.available:
            log.warning("Redis is unavailable, so only local caches serve: %s", reason)
        self.available = False

    @contextlib.asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except (RedisError, OSError) as error:
            self._lost(str(error) or f"no answer in {seconds} s")
            raise IndexUnavailableError from error


def _set_name(incarnation: str, tier: str) -> str:
    return f"kvmesh:blocks:{incarnation}:{tier}"
