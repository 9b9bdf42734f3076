"""What an engine is working on, in the form that routers watch."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from kvstore.cost import CostModel
from kvstore.stubs.kvmesh_pb2 import Ending, Report
from kvstore.tasks import Pulse

T = TypeVar("T")

BYPASSED = "bypassed: "
"""Starts the name of the counter for each reason to bypass the store."""
_KEPT_REPORTS = 4096


@dataclass(eq=False)
class Progress:
    """One sequence's way to its first token. The engine fills it in."""

    request: str
    prompt_tokens: int
    computed: int = 0
    local_tokens: int = 0
    peer_tokens: int = 0
    source: str = ""
    transfer_seconds: float = 0.0
    arrived: float = field(default_factory=time.monotonic)
    prefill_started: float | None = None
    local_tiers: dict[str, int] = field(default_factory=dict)
    peer_tiers: dict[str, int] = field(default_factory=dict)
    attempted_tokens: int = 0
    """What it would have reused if every read and load had succeeded."""
    offered_tokens: int = 0
    bypass: str = ""
    repeat: bool = False
    """It is a second or later choice for its prompt."""
    generated: int = 0
    ended: float | None = None

    def report(self, now: float) -> Report:
        started, reused = self.prefill_started or now, self.local_tokens + self.peer_tokens
        waited = max(started - self.arrived, 0)
        transfer, attempted = min(self.transfer_seconds, waited), max(self.attempted_tokens, reused)
        return Report(
            request=self.request,
            prompt_tokens=self.prompt_tokens,
            local_tokens=self.local_tokens,
            peer_tokens=self.peer_tokens,
            source=self.source,
            queue_ms=1e3 * (waited - transfer),
            transfer_ms=1e3 * transfer,
            prefill_ms=1e3 * (now - started),
            local_tiers=self.local_tiers,
            peer_tiers=self.peer_tiers,
            recomputed_tokens=attempted - reused,
            declined_tokens=max(self.offered_tokens - attempted, 0),
            bypass=self.bypass,
            repeat=self.repeat,
        )

    def ending(self) -> Ending:
        total_ms = 1e3 * max((self.ended or self.arrived) - self.arrived, 0)
        return Ending(request=self.request, generated_tokens=self.generated, total_ms=total_ms)


class Activity:
    def __init__(self) -> None:
        self.changed = Pulse()
        self.reported = self.ended = 0
        self.kv_tokens = 0
        """How many tokens the engine's KV memory holds."""
        self.resident_adapters: list[str] = []
        self._prefilling: dict[Progress, None] = {}
        self._decoding: set[Progress] = set()
        self._reports: deque[Report] = deque(maxlen=_KEPT_REPORTS)
        self._endings: deque[Ending] = deque(maxlen=_KEPT_REPORTS)

    @property
    def decoding(self) -> int:
        return len(self._decoding)

    @property
    def running_tokens(self) -> int:
        tokens = 0
        for progress in (*self._prefilling, *self._decoding):
            prompt = progress.prompt_tokens
            tokens += progress.computed if progress.computed > prompt else prompt
        return tokens

    def arrive(self, progress: Progress) -> None:
        self._prefilling[progress] = None
        self.changed.fire()

    def first_token(self, progress: Progress, now: float) -> None:
        self._prefilling.pop(progress, None)
        self._decoding.add(progress)
        self._reports.append(progress.report(now))
        self.reported += 1
        self.changed.fire()

    def leave(self, progress: Progress) -> None:
        self._prefilling.pop(progress, None)
        self._decoding.discard(progress)
        self._endings.append(progress.ending())
        self.ended += 1
        self.changed.fire()

    def queue(self, costs: CostModel) -> dict[str, float]:
        """Seconds of prefill left for each request. Requests share a step, so not its overhead."""
        queue: dict[str, float] = {}
        for progress in self._prefilling:
            tokens = progress.prompt_tokens
            left = costs.prefill(tokens, min(progress.computed, tokens))
            queue[progress.request] = queue.get(progress.request, 0.0) + left
        return queue

    def reports_since(self, seen: int) -> Iterator[Report]:
        """The reports made since `reported` was `seen`."""
        return _last(self._reports, self.reported - seen)

    def endings_since(self, seen: int) -> Iterator[Ending]:
        return _last(self._endings, self.ended - seen)


def _last(kept: deque[T], count: int) -> Iterator[T]:
    return (kept[index] for index in range(-min(count, len(kept)), 0))
