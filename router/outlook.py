"""A replica's load as a router sees it: its last status, and what was sent to it since."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from kvstore.cost import CostModel, Service
from kvstore.stubs.kvmesh_pb2 import Status
from router.sent import SentPrefixes

# A request that statuses still do not show this long after it was due is not in the engine's line.
_UNSEEN_SECONDS = 0.5
# A short answer can overtake the report of its first token by about this much.
_REPORT_SECONDS = 0.05
_MAX_UNCONFIRMED = 64
# A replica's checks of its own hits are not this router's requests either, but they are few.
_OTHERS_SHARE, _OTHERS_SMOOTHING = 0.25, 0.1
_RECENT_IDS = 256
_COSTS = [field.name for field in fields(CostModel)]


@dataclass(eq=False, slots=True)
class Work:
    """A request that this router has sent, and that has no token yet."""

    id: str
    keys: Sequence[bytes]
    tokens: int
    adapter: str
    service: Service
    sent_at: float
    due: float
    """When its first token is expected."""
    adapter_seconds: float | None = None
    """What `due` allows for loading its adapter, if that is not resident."""
    reported: bool = False
    answered_at: float = -math.inf


class Outlook:
    def __init__(
        self,
        status: Status,
        *,
        namespace: bytes,
        block_size: int,
        engine_blocks: int,
        shortest_first: bool,
        step_tokens: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.namespace, self.block_size = namespace, block_size
        self.shortest_first, self.step_tokens = shortest_first, step_tokens
        self.ready = False
        self._others_share = 0.0
        self._recent: deque[str] = deque(maxlen=_RECENT_IDS)
        """A request of several prompts or choices is reported once for each."""
        self.prefilling: dict[str, Work] = {}
        self._unconfirmed: dict[str, Work] = {}
        """No longer load. Only a report tells held requests that it was computed, not refused."""
        self.on_status: Callable[[Outlook, list[Work]], None] = lambda outlook, started: None
        """Called after each status, with this router's requests that now have a token."""
        self.store_blocks = max((t.free + t.cached + t.pinned for t in status.tiers), default=0)
        self.sent = SentPrefixes(self.store_blocks, engine_blocks)
        self._clock, self.status, self.costs = clock, Status(), CostModel()
        self.cost_row = (0.0,) * len(_COSTS)
        self.update(status)

    def update(self, status: Status) -> None:
        now = self._clock()
        if (costs := status.costs) != self.status.costs:
            self.cost_row = tuple(getattr(costs, name) for name in _COSTS)
            self.costs = CostModel(*self.cost_row)
        self.status, self._updated = status, now
        self.can_fetch = status.peers > 0 and not status.not_sharing
        self.kv_tokens, self.decoding = status.kv_tokens, status.decoding
        self.disk_read = status.disk_read
        self.adapters = set(status.resident_adapters[:])
        started = []
        for report in status.reports[:]:
            name = report.request
            if work := self.prefilling.pop(name, None) or self._unconfirmed.pop(name, None):
                started.append(work)
            else:
                self.sent.displace(report.prompt_tokens // self.block_size)
            is_others = not work and name not in self._recent
            self._others_share += _OTHERS_SMOOTHING * (is_others - self._others_share)
        queue = status.queue
        self._left = {request: queue[request] for request in queue}
        for work in list(self.prefilling.values()):
            work.reported = work.id in self._left
            if work.reported:
                self._left[work.id] = self._correct(work, self._left[work.id], now)
            elif now > work.due + _UNSEEN_SECONDS:
                self._set_aside(work)
        for work in started:
            self.sent.insert(work.keys)
            if not work.keys:
                self.sent.displace(work.tokens // self.block_size)
        self._recount()
        self.on_status(self, started)

    def add(self, work: Work) -> None:
        self.prefilling[work.id] = work
        self._recent.append(work.id)
        self._recount()

    def remove(self, request: str, answered: bool) -> bool:
        """Whether it was still waiting for its first token."""
        if work := self.prefilling.get(request):
            work.answered_at = self._clock() if answered else -math.inf
            if answered:  # The same client may be back before the report is.
                self.sent.insert(work.keys)
            self._set_aside(work)
            self._left.pop(request, None)
            self._recount()
        return work is not None

    def is_computing(self, work: Work, now: float) -> bool:
        if work.id in self._unconfirmed:
            return now < work.answered_at + _REPORT_SECONDS
        return self.ready and work.id in self.prefilling

    @property
    def has_other_routers(self) -> bool:
        return self._others_share > _OTHERS_SHARE

    def backlog(self, now: float) -> float:
        """Seconds of prefill to do. Unreported work never shrinks, so a stuck replica fills up."""
        left = self._busy_until - now
        return left + self._unreported if left > 0 else self._unreported

    def place_in_line(self, seconds: float, now: float) -> tuple[float, int]:
        """The backlog that a prefill of this length would wait for, and how many it would pass."""
        backlog = self.backlog(now)
        if not (self.shortest_first and backlog):
            return backlog, 0
        longer = [length for length in self._lengths if length > seconds]
        return max(backlog - sum(longer), 0.0), len(longer)

    def queue_seconds(self) -> float:
        return self.backlog(self._clock())

    def _set_aside(self, work: Work) -> None:
        self._unconfirmed[work.id] = self.prefilling.pop(work.id)
        if len(self._unconfirmed) > _MAX_UNCONFIRMED:
            del self._unconfirmed[next(iter(self._unconfirmed))]

    def _correct(self, work: Work, reported: float, now: float) -> float:
        """An engine counts a prompt in full until it has looked in its caches."""
        if reported < 0.999 * self.costs.prefill(work.tokens) or not work.service.cached_tokens:
            return reported
        fetch, load, prefill, _ = work.service
        return max(work.sent_at + fetch - now, 0.0) + load + prefill

    def _recount(self) -> None:
        self._lengths = list(self._left.values())
        self._busy_until = self._updated + sum(self._lengths)
        self._unreported, self.running_tokens = 0.0, self.status.running_tokens
        for work in self.prefilling.values():
            self.adapters.add(work.adapter)
            if not work.reported:
                self._lengths.append(sum(work.service[:3]))
                self._unreported += self._lengths[-1]
                self.running_tokens += work.tokens
        self.leaders = list(self.prefilling.values())
        """The work that `is_computing` may be true of."""
        if self._unconfirmed:
            since = self._clock() - _REPORT_SECONDS
            self.leaders += [w for w in self._unconfirmed.values() if w.answered_at > since]
        self.requests = self.decoding + len(self._lengths)
