"""A simulated replica: continuous batching with chunked prefill, as vLLM schedules it."""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.clock import Clock
from kvmesh.simulate.profile import Profile
from kvmesh.simulate.reporter import Reporter
from kvmesh.simulate.store import LocalStore, SharedStore
from kvmesh.simulate.trace import Request
from kvstore.activity import Progress
from kvstore.cost import attention_pairs

_MAX_RUNNING = 256


@dataclass(eq=False, slots=True)
class Job:
    """One request's life. Times are None until they come."""

    request: Request
    progress: Progress
    on_first_token: Callable[[], None] = field(default=lambda: None)
    on_end: Callable[[], None] = field(default=lambda: None)
    submitted: float = 0.0
    started: float = 0.0
    """When its first chunk was scheduled."""
    transfer_seconds: float = 0.0
    held_blocks: int = 0
    """The most that any replica had of it when it arrived, if that was asked for."""
    engine: "Engine | None" = None
    first_token: float | None = None
    ended: float | None = None
    restored: bool = False
    fetched_blocks: int = 0
    blocks: int = 0
    """Of the engine's memory. Zero until it is admitted."""
    named_blocks: int = 0
    loading: bool = False


class Engine:
    def __init__(
        self,
        profile: Profile,
        block_size: int,
        store: LocalStore | SharedStore,
        reporter: Reporter,
        clock: Clock,
    ) -> None:
        self.store, self.reporter = store, reporter
        self.pages = LruCache(profile.engine_tokens // block_size, profile.engine_cache)
        self._profile, self._block_size, self._clock = profile, block_size, clock
        self._waiting: list[Job] = []
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []
        """A heap, by the step that ends each."""
        self._order = count()
        self._steps = 0
        self._context = 0
        self._adapter_users: Counter[str] = Counter()
        self._loading_until = 0.0
        self._busy = False
        self._stretch: _Stretch | None = None

    def cached_blocks(self, request: Request) -> int:
        return max(self.pages.match(request.keys), self.store.match(request.keys))

    def submit(self, job: Job) -> None:
        job.engine, job.submitted = self, self._clock.now
        self._waiting.append(job)
        self.reporter.activity.arrive(job.progress)
        self.reporter.changed()

        def restored(fetched_blocks: int) -> None:
            job.restored, job.fetched_blocks = True, fetched_blocks
            job.transfer_seconds = self._clock.now - job.submitted
            self._wake()

        in_engine = self.pages.match(job.request.keys)
        self.store.restore(job.request, in_engine, self.reporter.costs, restored)

    def _wake(self) -> None:
        if not self._busy:
            self._start_step()
        elif stretch := self._stretch:
            steps = math.floor((self._clock.now - stretch.start) / stretch.step_seconds) + 1
            if steps < stretch.steps:
                self._decode(stretch.start, stretch.step_seconds, steps)

    def _start_step(self) -> None:
        profile, decoding = self._profile, len(self._decoding)
        chunks, stall = self._schedule(max(profile.step_tokens - decoding, 1))
        self._busy = bool(chunks or decoding)
        if chunks:
            tokens = decoding + sum(end - job.progress.computed for job, end in chunks)
            pairs = sum(attention_pairs(end, job.progress.computed) for job, end in chunks)
            seconds = profile.step(tokens, pairs, self._context)
            self.reporter.observe_step(tokens, pairs + self._context, seconds)
            self._clock.after(seconds + stall, self._end_step, 1, chunks)
        elif decoding:
            # Steps that only decode are all alike, so a stretch of them is one event.
            steps = min(self._decoding[0][0] - self._steps, _Stretch.MAX_STEPS)
            context = self._context + decoding * steps / 2
            self._decode(self._clock.now, profile.step(decoding, 0, context), steps)

    def _decode(self, start: float, step_seconds: float, steps: int) -> None:
        self._stretch = stretch = _Stretch(start, step_seconds, steps)
        self._clock.at(start + steps * step_seconds, self._end_stretch, stretch)

    def _end_stretch(self, stretch: "_Stretch") -> None:
        if stretch is self._stretch:
            self._stretch = None
            self._end_step(stretch.steps, [])

    def _schedule(self, budget: int) -> tuple[list[tuple[Job, int]], float]:
        """Which prompts the next step takes and how far, and its time for loading adapters."""
        jobs = self._prefilling + self._waiting
        if self._profile.shortest_first:
            jobs = [job for job in jobs if job.blocks or (job.restored and self._admit(job))]
            jobs.sort(key=lambda job: job.request.tokens - job.progress.computed)
        chunks, stall, full = [], 0.0, False
        for job in jobs:
            if budget <= 0:
                break
            if not job.blocks:
                if full or not job.restored or not self._has_adapter_slot(job):
                    continue
                if full := not self._admit(job):
                    continue
            if job.loading:
                continue
            if job in self._waiting:
                self._waiting.remove(job)
                self._prefilling.append(job)
                job.started = self._clock.now
                stall += self._use_adapter(job.request.adapter)
            end = min(job.progress.computed + budget, job.request.tokens)
            budget -= end - job.progress.computed
            chunks.append((job, end))
            # vLLM lets a later request of the same step hit these blocks.
            new = job.request.keys[job.named_blocks : self._blocks_in(job.request, end)]
            job.named_blocks += self.pages.name(new)
        return chunks, stall

    def _blocks_in(self, request: Request, tokens: int) -> int:
        return len(request.keys) if tokens == request.tokens else tokens // self._block_size

    def _admit(self, job: Job) -> bool:
        """Take its pages, the answer's too, and start loading what the store has of it."""
        request, size, progress = job.request, self._block_size, job.progress
        in_engine = self.pages.match(request.keys)
        blocks = -(-(request.tokens + request.answer_tokens) // size)
        if len(self._decoding) + len(self._prefilling) >= _MAX_RUNNING:
            return False
        if not self.pages.acquire(request.keys[:in_engine], blocks - in_engine):
            return False
        job.blocks, job.named_blocks = blocks, in_engine
        self._adapter_users[request.adapter] += 1
        cached = max(self.store.host.match(request.keys), in_engine)
        progress.computed = min(cached * size, request.tokens - 1)
        progress.peer_tokens = min(min(job.fetched_blocks, cached) * size, progress.computed)
        progress.local_tokens = progress.computed - progress.peer_tokens
        if cached > in_engine:
            start = max(self._clock.now, self._loading_until)
            self._loading_until = start + self._profile.load * (cached - in_engine) * size
            job.loading = True
            job.transfer_seconds += self._loading_until - self._clock.now
            self._clock.at(self._loading_until, self._loaded, job)
        return True

    def _loaded(self, job: Job) -> None:
        job.loading = False
        self._wake()

    def _has_adapter_slot(self, job: Job) -> bool:
        adapter, users = job.request.adapter, self._adapter_users
        if not adapter or users[adapter]:
            return True
        return sum(1 for name, jobs in users.items() if name and jobs) < self._profile.adapter_slots

    def _use_adapter(self, adapter: str) -> float:
        if not adapter:
            return 0.0
        resident = self.reporter.activity.resident_adapters
        if loaded := adapter in resident:
            resident.remove(adapter)
        resident.append(adapter)
        idle = [name for name in resident if not self._adapter_users[name]]
        if idle and len(resident) > self._profile.adapter_slots:
            resident.remove(idle[0])
        return 0.0 if loaded else self._profile.adapter_load

    def _end_step(self, steps: int, chunks: list[tuple[Job, int]]) -> None:
        now, activity = self._clock.now, self.reporter.activity
        self._steps += steps
        self._context += steps * len(self._decoding)
        for job, end in chunks:
            job.progress.computed = end
            self.store.save(job.request, self._blocks_in(job.request, end))
            if end == job.request.tokens:
                self._first_token(job)
        changed = bool(chunks)
        while self._decoding and self._decoding[0][0] <= self._steps:
            job, changed = heapq.heappop(self._decoding)[2], True
            request, job.ended = job.request, now
            self._context -= request.tokens + request.answer_tokens
            self._adapter_users[request.adapter] -= 1
            self.pages.release(request.keys[: job.named_blocks], job.blocks - job.named_blocks)
            activity.leave(job.progress)
            job.on_end()
        if changed:
            self.reporter.changed()
        self._start_step()

    def _first_token(self, job: Job) -> None:
        request, job.first_token = job.request, self._clock.now
        self._prefilling.remove(job)
        last_step = self._steps + request.answer_tokens - 1
        heapq.heappush(self._decoding, (last_step, next(self._order), job))
        self._context += request.tokens + 1
        self.reporter.activity.first_token(job.progress, self._clock.now)
        job.on_first_token()


@dataclass(eq=False, slots=True)
class _Stretch:
    MAX_STEPS = 256

    start: float
    step_seconds: float
    steps: int
