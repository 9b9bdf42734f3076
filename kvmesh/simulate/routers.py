"""kvmesh's own router, between a simulated client and simulated replicas."""

import math
from collections.abc import Sequence

from kvmesh.simulate.clock import Clock
from kvmesh.simulate.engine import Engine, Job
from kvmesh.simulate.profile import Profile
from kvmesh.simulate.reporter import HOP_SECONDS
from router.dispatch import Dispatcher
from router.outlook import Outlook
from router.ticket import Sighting, Ticket


class MeshRouter:
    """It sees the index as it was at its lookup, the statuses it is sent, and its own decisions."""

    def __init__(
        self, engines: Sequence[Engine], profile: Profile, block_size: int, clock: Clock, seed: int
    ) -> None:
        self._clock = clock
        self._dispatcher: Dispatcher[Outlook] = Dispatcher(clock.read, seed=seed)
        self._dispatcher.on_wake_change = self._set_alarm
        self._alarm = math.inf
        self._engines: dict[Outlook, Engine] = {}
        for engine in engines:
            outlook = Outlook(
                engine.reporter.status(),
                namespace=b"",
                block_size=block_size,
                engine_blocks=profile.engine_tokens // block_size if profile.engine_cache else 0,
                shortest_first=profile.shortest_first,
                step_tokens=profile.step_tokens,
                clock=clock.read,
            )
            outlook.ready = True
            engine.reporter.watchers.append(outlook.update)
            self._engines[outlook] = engine

    def route(self, job: Job) -> None:
        request, keys = job.request, job.request.keys
        sightings = {
            outlook: Sighting(
                keys,
                request.tokens,
                engine.store.host.match(keys),
                0,
                engine.store.disk.match(keys),
            )
            for outlook, engine in self._engines.items()
        }

        def decided() -> None:
            if ticket.replica:
                job.on_end = lambda: self._clock.after(
                    HOP_SECONDS, self._dispatcher.finish, ticket, True
                )
                self._clock.after(HOP_SECONDS, self._engines[ticket.replica].submit, job)

        name = job.progress.request
        ticket = Ticket(name, request.tenant, request.adapter, sightings, lambda _: True, decided)
        self._clock.after(2 * HOP_SECONDS, self._dispatcher.submit, ticket)

    def _set_alarm(self) -> None:
        if self._dispatcher.wake_at < self._alarm:
            self._alarm = self._dispatcher.wake_at
            self._clock.at(self._alarm, self._ring)

    def _ring(self) -> None:
        if self._clock.now >= self._alarm:
            self._alarm = math.inf
            if self._clock.now >= self._dispatcher.wake_at:
                self._dispatcher.advance()
            self._set_alarm()
