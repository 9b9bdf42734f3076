"""Finding out what each replica holds of a request, and booking it on the best."""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from kvstore import http
from kvstore.cost import Service
from kvstore.http import ApiError
from kvstore.identity import CacheMode, Identity
from kvstore.index import Index
from kvstore.keys import BlockChain
from router.conversation import Prompt
from router.dispatch import Dispatcher
from router.policy import Prediction
from router.prompts import Prompter, Tokens
from router.replica import Replica
from router.ticket import Sighting, Ticket

# Past this, the prompt is too long for the engine or the rest does not affect the choice.
_CHARACTERS_PER_TOKEN = 16
# A larger body would hold up the streams for more than a few milliseconds, so it gets a thread.
_INLINE_BYTES = 48 << 10
_REMEMBERED_KEYS = 1 << 18
_ENTRY_KEYS = 8
COMPUTES_NOTHING = "/tokenize"
_RawPrompt = msgspec.defstruct(
    "_RawPrompt", [(name, msgspec.Raw, msgspec.Raw(b"0")) for name in Prompt.__struct_fields__]
)

Whereabouts = dict[Replica, Sighting]


class Query(NamedTuple):
    """What the choice of replica needs to know of a request."""

    id: str
    tenant: str
    route: str
    body: bytes
    """As the engine will get it."""
    salt: str
    adapter: str = ""
    cache: CacheMode = "shared"


class Booking(NamedTuple):
    replica: Replica
    prediction: Prediction
    prompt_tokens: int
    waited: float = 0.0


class Quote(NamedTuple):
    each: dict[Replica, tuple[Service, Prediction]]
    choice: Replica | None


class _Keyed(NamedTuple):
    keys: list[bytes]
    """Those that a hit may cover."""
    tokens: int


class Placer:
    def __init__(self, index: Index, max_held: int | None = None) -> None:
        """`max_held` is how many requests may wait here. By default it grows with the fleet."""
        self._index = index
        self._dispatcher: Dispatcher[Replica] = Dispatcher(time.monotonic, max_held)
        self._dispatcher.on_wake_change = self._set_alarm
        self._alarm: asyncio.TimerHandle | None = None
        # The salt is part of an entry's name, so its speed tells nothing of another's prompts.
        self._keyed: OrderedDict[tuple[object, ...], _Keyed] = OrderedDict()
        self._remembered_keys = 0

    @property
    def held(self) -> int:
        return len(self._dispatcher)

    async def locate(self, query: Query, replicas: list[Replica]) -> Whereabouts:
        if query.route == COMPUTES_NOTHING:
            return {replica: Sighting([], 0) for replica in replicas}
        groups: dict[tuple[bytes, Prompter], list[Replica]] = {}
        for replica in replicas:
            groups.setdefault((replica.namespace, replica.prompter), []).append(replica)
        found = {}
        for group in groups.values():
            keys, tokens = await self._keys(query, group[0])
            # Without the index, each replica is known only by what was sent to it.
            cards = [replica.card for replica in group] if query.cache == "shared" else []
            held = await self._index.lookup_tiers(keys, cards)
            for replica in group:
                tiers = held.get(replica.card.incarnation, {})
                device, host, disk = (tiers.get(name, 0) for name in ("device", "host", "disk"))
                stored = max(device, host) if tiers else None
                found[replica] = Sighting(keys, tokens, stored, device, disk)
        return found

    @contextlib.asynccontextmanager
    async def book(
        self,
        query: Query,
        found: Whereabouts,
        allowed: Callable[[Replica], bool],
        was_answered: Callable[[], bool] = lambda: True,
    ) -> AsyncIterator[Booking | None]:
        """Waits for the request's turn. It then counts against the replica until the block ends.

        `allowed` is asked at the moment of choosing. None if it rules out every located replica.
        `was_answered` is asked at the end: a replica that refused a prompt does not hold it.
        """
        if query.route == COMPUTES_NOTHING or not found:
            idlest = min(filter(allowed, found), key=lambda r: r.requests, default=None)
            yield Booking(idlest, Prediction(0.0, 0.0, 0), 0) if idlest else None
            return
        decided, answered = asyncio.Event(), False
        ticket = Ticket(query.id, query.tenant, query.adapter, found, allowed, decided.set)
        try:
            self._dispatcher.submit(ticket)
            await decided.wait()
            if seconds := ticket.retry_after:
                message = f"The fleet's queue is full: try again in {seconds} s."
                headers = {"Retry-After": str(seconds)}
                raise ApiError(429, message, "rate_limit_exceeded", headers=headers)
            replica, waited = ticket.replica, ticket.sent_at - ticket.arrived
            yield Booking(replica, ticket.prediction, ticket.tokens, waited) if replica else None
            answered = was_answered()
        finally:
            self._dispatcher.finish(ticket, answered)

    def quote(self, query: Query, found: Whereabouts) -> Quote:
        """What the request would cost on each replica now. Nothing is booked."""
        ticket = Ticket(query.id, query.tenant, query.adapter, found, bool, lambda: None)
        ticket.price()
        choose = partial(
            self._dispatcher.policy.choose,
            tokens=ticket.tokens,
            adapter=query.adapter,
            now=time.monotonic(),
            planned={},
            hot=False,
        )
        each = {o[0]: (o[1], choice[1]) for o in ticket.services if (choice := choose([o]))}
        best = choose(ticket.services)
        return Quote(each, best[0] if best else None)

    async def _keys(self, query: Query, replica: Replica) -> _Keyed:
        identity = replica.identity.for_request(query.salt, query.adapter)
        fields = msgspec.json.encode(http.decode(query.body, _RawPrompt))
        name = (identity, id(replica.prompter), xxh3_128_digest(fields))
        if keyed := self._keyed.get(name):
            self._keyed.move_to_end(name)
            return keyed
        if len(query.body) <= _INLINE_BYTES:
            keyed = _key(query.body, replica, identity)
        else:
            keyed = await asyncio.to_thread(_key, query.body, replica, identity)
        if query.cache == "off":  # Its keys will never be asked for again.
            return _Keyed([], keyed.tokens)
        if self._keyed.setdefault(name, keyed) is keyed:
            self._remembered_keys += len(keyed.keys) + _ENTRY_KEYS
        while self._remembered_keys > _REMEMBERED_KEYS:
            self._remembered_keys -= len(self._keyed.popitem(last=False)[1].keys) + _ENTRY_KEYS
        return keyed

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        if (when := self._dispatcher.wake_at) < math.inf:
            loop = asyncio.get_running_loop()
            # uvloop's timers count whole milliseconds.
            self._alarm = loop.call_later(max(when - time.monotonic(), 1e-3), self._ring)

    def _ring(self) -> None:
        self._dispatcher.advance()
        self._set_alarm()


def _key(body: bytes, replica: Replica, identity: Identity) -> _Keyed:
    ids, more = tokens_of(body, replica)
    return _Keyed(BlockChain(identity, ids).reusable(), len(ids) + more)


def tokens_of(body: bytes, replica: Replica) -> Tokens:
    limit = replica.description.max_model_len
    ids, more = replica.prompter.tokens(http.decode(body, Prompt), limit * _CHARACTERS_PER_TOKEN)
    return Tokens(ids if len(ids) <= limit else ids[:limit], more)
