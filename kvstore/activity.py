"""What an engine is working on, in the form that routers watch."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvstore.cost import CostModel
from kvstore.stubs.kvmesh_pb2 import Report
from kvstore.tasks import Pulse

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

    def report(self, now: float) -> Report:
        started = self.prefill_started or now
        return Report(
            request=self.request,
            prompt_tokens=self.prompt_tokens,
            local_tokens=self.local_tokens,
            peer_tokens=self.peer_tokens,
            source=self.source,
            queue_ms=1e3 * max(started - self.arrived - self.transfer_seconds, 0),
            transfer_ms=1e3 * self.transfer_seconds,
            prefill_ms=1e3 * (now - started),
        )


class Activity:
    def __init__(self) -> None:
        self.changed = Pulse()
        self.reported = 0
        self.kv_tokens = 0
        """How many tokens the engine's KV memory holds."""
        self.resident_adapters: list[str] = []
        self._prefilling: dict[Progress, None] = {}
        self._decoding: set[Progress] = set()
        self._reports: deque[Report] = deque(maxlen=_KEPT_REPORTS)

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
        new = min(self.reported - seen, len(self._reports))
        return (self._reports[index] for index in range(-new, 0))
