"""Scheduling: each step decodes every running sequence and spends the rest on prefill."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.activity import Progress
from kvstore.directory import Directory
from kvstore.handover import Handover
from kvstore.keys import BlockChain
from kvstore.tasks import Background, Pulse, run_to_end
from kvstore.verifier import Sample
from worker.builtin.adapters import Adapter
from worker.builtin.attention import Segment
from worker.builtin.pages import BLOCK_SIZE, KVCache
from worker.builtin.runner import Runner, Step
from worker.builtin.sampling import Sampler, Sampling, Token

log = logging.getLogger(__name__)

# Few answers use all the tokens they may, so a sequence starts with room for this many.
_FIRST_HEADROOM = 1024


class EngineError(Exception):
    pass


class Output(NamedTuple):
    token: Token
    finish_reason: str | None
    cached_tokens: int


@dataclass(eq=False)
class _Sequence:
    tokens: list[int]
    chain: BlockChain
    sampling: Sampling
    sampler: Sampler
    progress: Progress
    model: str
    adapter: Adapter | None
    outputs: asyncio.Queue[Output | EngineError] = field(default_factory=asyncio.Queue)
    pages: range = range(0)
    saved_blocks: int = 0
    page_readers: list[asyncio.Task[None]] = field(default_factory=list)
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while the sequence is in no step and will join none."""
    finished: bool = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.progress.prompt_tokens

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.progress.computed


class Engine:
    """All its state belongs to the event loop. Only `Runner.step` runs elsewhere."""

    def __init__(
        self,
        runner: Runner,
        compute: ThreadPoolExecutor,
        cache: KVCache,
        store: Directory,
        end_tokens: frozenset[int],
    ) -> None:
        self._runner, self._compute, self._cache = runner, compute, cache
        self._store, self._end_tokens = store, end_tokens
        self._sequences: list[_Sequence] = []
        self._running: list[_Sequence] = []
        self._work = asyncio.Event()
        self._advanced = Pulse()
        self._background = Background()
        self._background.spawn(self._keep_stepping())

    async def close(self) -> None:
        await self._background.close()

    @contextlib.asynccontextmanager
    async def generate(
        self,
        request: str,
        prompt: list[int],
        sampling: Sampling,
        salt: str,
        model: str,
        adapter: Adapter | None = None,
        repeat: bool = False,
    ) -> AsyncIterator[AsyncIterator[Output]]:
        """A prompt's tokens as they come. Leaving the block stops the generation."""
        sequence = _Sequence(
            list(prompt),
            BlockChain(
                self._store.identity.for_request(salt, adapter.version if adapter else ""), prompt
            ),
            sampling,
            Sampler(sampling, self._runner.device),
            Progress(request, len(prompt), repeat=repeat),
            model,
            adapter,
        )
        life = self._background.spawn(self._see_through(sequence))
        try:
            yield _outputs(sequence)
        finally:
            if not sequence.finished:
                sequence.finished = True
                life.cancel()

    async def _see_through(self, sequence: _Sequence) -> None:
        earlier = list(self._sequences)
        self._sequences.append(sequence)
        self._store.activity.arrive(sequence.progress)
        try:
            await self._wait_for_shared_prefix(sequence, earlier)
            # One that outgrows its pages starts again in more, from what it has saved.
            while not sequence.finished:
                left = sequence.sampling.max_tokens - sequence.generated
                headroom = min(left, max(_FIRST_HEADROOM, sequence.generated))
                async with self._cache.reserve(len(sequence.tokens) + headroom) as sequence.pages:
                    await self._restore(sequence)
                    await run_to_end(self._run(sequence))
        finally:
            if not sequence.finished:
                self._fail(sequence, "The engine stopped.")
            self._sequences.remove(sequence)
            self._store.activity.leave(sequence.progress)
            self._advanced.fire()

    async def _wait_for_shared_prefix(self, sequence: _Sequence, earlier: list[_Sequence]) -> None:
        """What an earlier request is about to compute need not be computed twice."""
        tiers = self._store.tiers
        if not (earlier and tiers.all):
            return
        leader = max(earlier, key=lambda other: sequence.chain.shared_blocks(other.chain))
        shared = sequence.chain.keys[: sequence.chain.shared_blocks(leader.chain)]
        sequence.progress.computed = len(shared) * BLOCK_SIZE
        while not leader.finished and max(leader.saved_blocks, tiers.match(shared)) < len(shared):
            await self._advanced.next.wait()

    async def _restore(self, sequence: _Sequence) -> None:
        progress, started = sequence.progress, time.monotonic()
        handover = Handover(self._store.tiers, sequence.pages)
        prefix = await self._store.restore(sequence.chain, handover=handover)
        with prefix.pinned:
            blocks = prefix.blocks if await self._store.load(prefix, sequence.pages) else 0
        sequence.saved_blocks, progress.computed = blocks, blocks * BLOCK_SIZE
        if not sequence.generated:
            prefix.note_search(progress, BLOCK_SIZE)
            prefix.note_load(progress, 0, blocks, BLOCK_SIZE)
            progress.local_tokens = progress.computed - progress.peer_tokens
            progress.transfer_seconds = time.monotonic() - started
        self._advanced.fire()

    async def _run(self, sequence: _Sequence) -> None:
        """Returns once neither a step nor the store is using the sequence's pages."""
        sequence.stopped.clear()
        self._running.append(sequence)
        self._work.set()
        await sequence.stopped.wait()
        if sequence.page_readers:
            await asyncio.wait(sequence.page_readers)
            sequence.page_readers.clear()

    async def _keep_stepping(self) -> None:
        try:
            while True:
                await self._work.wait()
                if batch := self._schedule():
                    await self._step(batch)
                else:
                    self._work.clear()
        finally:
            for sequence in self._sequences:
                sequence.stopped.set()

    def _schedule(self) -> dict[_Sequence, Segment]:
        """Shortest first, so that neither a hit nor a decode waits behind a long prefill."""
        batch, budget = {}, self._runner.step_tokens
        for sequence in sorted(self._running, key=lambda sequence: sequence.pending):
            if sequence.finished or len(sequence.tokens) > len(sequence.pages) * BLOCK_SIZE:
                self._running.remove(sequence)
                sequence.stopped.set()
            elif budget > 0:
                progress, base = sequence.progress, sequence.pages.start * BLOCK_SIZE
                tokens = sequence.tokens[progress.computed : progress.computed + budget]
                batch[sequence] = Segment(
                    base, progress.computed, tokens, sequence.adapter and sequence.adapter.lora
                )
                budget -= len(tokens)
                progress.prefill_started = progress.prefill_started or time.monotonic()
        return batch

    async def _step(self, batch: dict[_Sequence, Segment]) -> None:
        samplers = [
            s.sampler if len(part.tokens) == s.pending else None for s, part in batch.items()
        ]
        try:
            step: Step = await asyncio.get_running_loop().run_in_executor(
                self._compute, self._runner.step, list(batch.values()), samplers
            )
        except Exception as error:  # One failed step, out of memory say, must not end the engine.
            log.exception("A step failed")
            for sequence in batch:
                self._fail(sequence, f"The model failed: {error}")
            return
        if step.tokens > len(batch):
            self._store.meter.observe_step(step.tokens, step.pairs, step.seconds)
        for (sequence, segment), token in zip(batch.items(), step.sampled, strict=True):
            sequence.progress.computed = segment.end
            if token:
                self._emit(sequence, token)
            self._save(sequence)
        self._advanced.fire()

    def _emit(self, sequence: _Sequence, token: Token) -> None:
        progress, sampling = sequence.progress, sequence.sampling
        if not sequence.generated:
            self._store.first_token(progress, sequence.chain, time.monotonic())
            prompt = Sample(list(sequence.tokens), sequence.model, sequence.chain.identity)
            if inspection := self._store.inspect(progress, prompt, sequence.pages):
                sequence.page_readers.append(self._background.spawn(inspection))
        sequence.tokens.append(token.id)
        sequence.chain.extend([token.id])
        progress.generated, progress.ended = sequence.generated, time.monotonic()
        reason = None
        if token.id in self._end_tokens and not sampling.ignore_eos:
            reason = "stop"
        elif sequence.generated >= sampling.max_tokens:
            reason = "length"
        sequence.finished |= reason is not None
        cached = progress.local_tokens + progress.peer_tokens
        sequence.outputs.put_nowait(Output(token, reason, cached))

    def _save(self, sequence: _Sequence) -> None:
        blocks = sequence.progress.computed // BLOCK_SIZE
        if blocks > sequence.saved_blocks:
            sequence.saved_blocks = blocks
            save = self._store.save(sequence.chain, blocks, sequence.pages)
            sequence.page_readers.append(self._background.spawn(save))
        if sequence.generated <= 1:
            self._store.activity.changed.fire()

    def _fail(self, sequence: _Sequence, message: str) -> None:
        sequence.finished = True
        sequence.outputs.put_nowait(EngineError(message))


async def _outputs(sequence: _Sequence) -> AsyncIterator[Output]:
    while True:
        output = await sequence.outputs.get()
        if isinstance(output, EngineError):
            raise output
        yield output
        if output.finish_reason:
            return
