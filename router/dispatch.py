"""Holding requests, and sending each when its replica is about to run out of prefill.

No I/O, and the clock is passed in: the live router and the simulator both run this.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, cast

from kvstore.cost import Service
from kvstore.keys import shared_blocks
from router.outlook import Outlook, Work
from router.policy import Policy, Prediction, R
from router.queue import AGEING, FairQueue
from router.ticket import Ticket, share_block

_HELD_PER_REPLICA = 256
# About a request's way into the engine. Sent sooner, it would lengthen the last step of the one
# before it, and could no longer give way to a shorter one.
_LEAD_SECONDS = 0.01
# Short prompts go early enough to fill a step with this many times its fixed cost.
_BATCH_OVERHEADS = 4
# In a crowded fleet a request waits this share of its own work for shorter ones in its burst.
_GATHER_SHARE = 0.01
# Replicas weighed in one round, which bounds its time whatever the queue's length.
_ROUND_BUDGET = 2048
# Beside other routers, a request gives way for this many seconds, times the root of its work.
_GIVE_WAY = 0.02
_RETRY_SECONDS = 0.1
_TICK_SECONDS = 1e-4


class Dispatcher(Generic[R]):
    """`advance` is to be called at `wake_at`, and `on_wake_change` says when that has moved."""

    def __init__(
        self, clock: Callable[[], float], max_held: int | None = None, seed: int | None = None
    ) -> None:
        self.wake_at = math.inf
        self.on_wake_change: Callable[[], None] = lambda: None
        self.policy = Policy()
        self._clock, self._max_held = clock, max_held
        self._queue: FairQueue[Ticket[R]] = FairQueue()
        self._wanted: Counter[R] = Counter()
        """How many held requests could go to each replica."""
        self._down: set[R] = set()
        self._longest_fetch = 0.0
        self._random = random.Random(seed)

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, ticket: Ticket[R]) -> None:
        """The ticket must name at least one replica."""
        replicas = list(ticket.sightings)
        # Routers that scanned in one order would all break a tie the same way.
        first = self._random.randrange(count := len(replicas))
        turned = replicas[first:] + replicas[:first]
        ticket.sightings = {replica: ticket.sightings[replica] for replica in turned}
        self._wanted.update(replicas)
        listener, crowd = self._on_status, len(self._queue)
        for replica in replicas:
            replica.on_status = listener
            crowd += replica.requests > replica.decoding
        self.policy.crowd.add(crowd / count)
        ticket.arrived, ticket.held = self._clock(), True
        self._price(ticket)
        self._queue.add(ticket)
        if self._down and not any(map(ticket.allowed, replicas)):
            self._down = set()
        self.advance()
        if ticket.held and len(self._queue) > (self._max_held or _HELD_PER_REPLICA * count):
            refused = self._queue.to_refuse(ticket)
            # By then about half of what is held will have gone.
            seconds = sum(held.seconds for held in self._queue) / count / 2
            refused.retry_after = max(math.ceil(seconds), 1)
            self._release(refused)
            refused.on_decided()

    def finish(self, ticket: Ticket[R], answered: bool) -> None:
        """The request has ended, whether it was held, refused, cancelled or answered."""
        if ticket.held:
            self._release(ticket)
        elif not (ticket.replica and ticket.replica.remove(ticket.id, answered)):
            if answered and ticket.replica:
                self.policy.answer_seconds.add(self._clock() - ticket.sent_at)
            return
        self.advance()

    def advance(self) -> None:
        now, wake = self._clock(), None
        self._release_stranded()
        while self._queue and wake is None:
            wake = self._decide_one(now)
        if wake is None:
            wake, self._longest_fetch = math.inf, 0.0
        if wake != self.wake_at:
            self.wake_at = wake
            self.on_wake_change()

    def _decide_one(self, now: float) -> float | None:
        """Plan the held requests in order, and decide the first that can go. Else, when one may."""
        free, soonest = self._free_replicas(now)
        planned: dict[R, float] = {}
        budget = _ROUND_BUDGET
        for ticket in self._queue:
            if not free or budget <= 0:
                break
            if ticket.leader and ticket.leader[0].is_computing(ticket.leader[1], now):
                continue
            allowed = ticket.allowed
            options = [option for option in ticket.services if allowed(option[0])]
            budget -= len(options)
            choice = self.policy.choose(
                options, ticket.tokens, ticket.adapter, now, planned, hot=ticket.leader is not None
            )
            if choice is None:
                self._release(ticket)
                ticket.on_decided()
                return None
            replica, prediction = choice
            service = next(own for option, own in options if option is replica)
            if replica not in planned:
                if (early := self._too_early(ticket, replica, service, prediction, now)) > 0:
                    soonest = min(soonest, early)
                elif self._follows(ticket, replica, service, prediction, now):
                    continue
                else:
                    self._send(ticket, replica, service, prediction, now)
                    return None
            planned[replica] = planned.get(replica, 0.0) + service.load + service.prefill
            free.discard(replica)
        return now + soonest + _TICK_SECONDS

    def _free_replicas(self, now: float) -> tuple[set[R], float]:
        """Those that might take a request now, and the seconds until another might."""
        if len(self._queue) == 1:  # Planning one request costs no more than this shortcut.
            return set(self._wanted), _RETRY_SECONDS
        free, soonest, lead = set(), _RETRY_SECONDS, _LEAD_SECONDS + self._longest_fetch
        for replica in self._wanted:
            early = replica.backlog(now) - lead - _BATCH_OVERHEADS * replica.costs.overhead
            if replica.ready and (early <= 0 or replica.shortest_first):
                free.add(replica)
            elif 0 < early < soonest:
                soonest = early
        return free, soonest

    def _too_early(
        self, ticket: Ticket[R], replica: R, service: Service, prediction: Prediction, now: float
    ) -> float:
        """By how many seconds."""
        room = max(_BATCH_OVERHEADS * replica.costs.overhead - service.prefill, 0.0)
        gather = _GATHER_SHARE * ticket.seconds * min(self.policy.crowd.value, 1.0)
        gathering = ticket.arrived + gather - now if gather > _TICK_SECONDS else 0.0
        early = prediction.wait - _LEAD_SECONDS - service.fetch - room
        if early > 0:
            ticket.turn = None
        elif replica.has_other_routers:
            # All see a replica come free at once. The shortest request goes first, and the
            # others see it in a status before they are due.
            if not ticket.turn or ticket.turn[0] is not replica:
                work = max(service.prefill - AGEING * (now - ticket.arrived), 0.0)
                pause = _GIVE_WAY * math.sqrt(work) * min(self.policy.crowd.value, 1.0)
                ticket.turn = replica, now + pause
            early = ticket.turn[1] - now
        return max(early, gathering)

    def _follows(
        self, ticket: Ticket[R], chosen: R, service: Service, prediction: Prediction, now: float
    ) -> bool:
        """Wait for a request that is computing the same prefix, if it saves more than it costs."""
        keys, size, costs = ticket.sightings[chosen].keys, chosen.block_size, chosen.costs
        most = 0.0
        for replica in ticket.sightings:
            for work in replica.leaders:
                if not share_block(keys, work.keys, service.cached_tokens // size):
                    continue
                reachable = (chosen.can_fetch and replica.can_fetch) or ticket.allowed(replica)
                if reachable and replica.is_computing(work, now) and replica.sent.capacity:
                    shared = min(size * shared_blocks(keys, work.keys), ticket.tokens)
                    rest = costs.prefill(ticket.tokens, shared)
                    saved = service.prefill - rest - costs.overhead - _LEAD_SECONDS
                    delay = max(replica.backlog(now) + rest - prediction.ttft, 0.0)
                    if saved - delay > most:
                        ticket.leader, most = (replica, work), saved - delay
        return most > 0

    def _send(
        self, ticket: Ticket[R], replica: R, service: Service, prediction: Prediction, now: float
    ) -> None:
        self._release(ticket, service.prefill)
        ticket.replica, ticket.prediction, ticket.sent_at = replica, prediction, now
        keys, due = ticket.sightings[replica].keys, now + prediction.ttft
        work = Work(ticket.id, keys, ticket.tokens, ticket.adapter, service, now, due)
        if ticket.adapter and ticket.adapter not in replica.adapters:
            work.adapter_seconds = self.policy.adapter_seconds.value
        replica.add(work)
        if service.fetch:
            self._spread(replica, keys[: service.cached_tokens // replica.block_size])
        ticket.on_decided()

    def _price(self, ticket: Ticket[R]) -> None:
        ticket.price()
        self._longest_fetch = max(self._longest_fetch, ticket.longest_fetch)

    def _release(self, ticket: Ticket[R], served: float = 0.0) -> None:
        ticket.held = False
        self._queue.remove(ticket, served)
        if not self._queue:
            self._wanted.clear()
            return
        for replica in ticket.sightings:
            self._wanted[replica] -= 1
            if not self._wanted[replica]:
                self._wanted.pop(replica)

    def _release_stranded(self) -> None:
        """A round reaches only requests that a free replica might take."""
        down, before = {replica for replica in self._wanted if not replica.ready}, self._down
        self._down = down
        for ticket in list(self._queue) if down - before else ():
            if not any(map(ticket.allowed, ticket.sightings)):
                self._release(ticket)
                ticket.on_decided()

    def _on_status(self, replica: Outlook, started: list[Work]) -> None:
        for work in started:
            if work.adapter_seconds is not None:
                late = self._clock() - work.due
                self.policy.adapter_seconds.add(max(work.adapter_seconds + late, 0.0))
            self._spread(cast(R, replica), work.keys)
        self.advance()

    def _spread(self, replica: R, keys: Sequence[bytes]) -> None:
        """Held requests were looked up before this prefix came to the replica."""
        for ticket in list(self._queue):
            if not (seen := ticket.sightings.get(replica)):
                continue
            if share_block(seen.keys, keys, seen.known):
                if seen.stored is not None:
                    seen.stored = min(shared_blocks(seen.keys, keys), replica.store_blocks)
                self._queue.rerank(ticket, self._price)
