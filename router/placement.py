"""Finding out what each replica holds of a request, and booking it on the best."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

from kvstore.cost import Service
from kvstore.http import ApiError
from kvstore.index import Index
from router.dispatch import Dispatcher
from router.keying import Keyer, Query
from router.policy import Prediction
from router.prompts import Prompter
from router.replica import Replica
from router.ticket import Sighting, Ticket

COMPUTES_NOTHING = "/tokenize"
Whereabouts = dict[Replica, Sighting]


class Booking(NamedTuple):
    replica: Replica
    prediction: Prediction
    prompt_tokens: int
    waited: float = 0.0


class Quote(NamedTuple):
    each: dict[Replica, tuple[Service, Prediction]]
    choice: Replica | None


class Placer:
    def __init__(self, index: Index, max_held: int | None = None) -> None:
        """`max_held` is how many requests may wait here. By default it grows with the fleet."""
        self._index, self._keyer = index, Keyer()
        self._dispatcher: Dispatcher[Replica] = Dispatcher(time.monotonic, max_held)
        self._dispatcher.on_wake_change = self._set_alarm
        self._alarm: asyncio.TimerHandle | None = None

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
            keys, tokens = await self._keyer.keys(query, group[0])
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
