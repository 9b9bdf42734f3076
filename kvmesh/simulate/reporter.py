"""What a simulated replica measures of itself, and the statuses that it sends, as late as live."""

import dataclasses
import math
import random
from collections.abc import Callable

from kvmesh.simulate.clock import Clock
from kvmesh.simulate.profile import Profile
from kvstore.activity import Activity
from kvstore.cost import CostModel, Meter, attention_pairs
from kvstore.stubs.kvmesh_pb2 import Costs, Status

HOP_SECONDS = 0.0005
"""From a router to a replica or to Redis, one way."""
_STATUS_DELAY_SECONDS = 0.005
_REFIT_SECONDS = 2.0


class Reporter:
    def __init__(
        self, profile: Profile, clock: Clock, store_blocks: int, error: float, seed: int
    ) -> None:
        """Routers are told each cost wrongly by `error`, up or down at random."""
        self.activity = Activity()
        self.activity.kv_tokens = profile.engine_tokens
        self.watchers: list[Callable[[Status], None]] = []
        self.peers = 0
        self._profile, self._clock, self._error = profile, clock, error
        self._tiers = [Status.Tier(name="host", cached=store_blocks)]
        self._random = random.Random(seed)
        self._meter = Meter()
        self._due = False
        self._seen = 0
        self._fitted_at = -math.inf
        # The three steps that a live replica times at its start.
        size = profile.step_tokens
        for end, tokens in ((2, 2), (size, size), (8 * size, size)):
            pairs = attention_pairs(end, end - tokens)
            self._meter.observe_step(tokens, pairs, profile.step(tokens, pairs, 0), lasting=True)
        self._refit()

    def observe_step(self, tokens: int, pairs: int, seconds: float) -> None:
        self._meter.observe_step(tokens, pairs, seconds)
        if self._clock.now - self._fitted_at > _REFIT_SECONDS:
            self._refit()

    def changed(self) -> None:
        if not self._due and self.watchers:
            self._due = True
            self._clock.after(_STATUS_DELAY_SECONDS, self._send)

    def status(self) -> Status:
        activity = self.activity
        return Status(
            tiers=self._tiers,
            costs=self._told_message,
            queue=activity.queue(self._told),
            decoding=activity.decoding,
            kv_tokens=activity.kv_tokens,
            running_tokens=activity.running_tokens,
            resident_adapters=activity.resident_adapters,
            peers=self.peers,
            disk_read=self._profile.disk_read,
            reports=activity.reports_since(self._seen),
        )

    def _send(self) -> None:
        status = self.status()
        self._due, self._seen = False, self.activity.reported
        for watcher in self.watchers:
            self._clock.after(HOP_SECONDS, watcher, status)

    def _refit(self) -> None:
        profile, self._fitted_at = self._profile, self._clock.now
        self.costs = dataclasses.replace(
            self._meter.costs(),
            load=profile.load,
            fetch=profile.fetch,
            fetch_overhead=profile.fetch_overhead,
        )
        told = {
            field.name: getattr(self.costs, field.name)
            * (1 + self._random.choice((-self._error, self._error)))
            for field in dataclasses.fields(CostModel)
        }
        self._told, self._told_message = CostModel(**told), Costs(**told)
