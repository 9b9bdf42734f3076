"""A replica's tiers: filling them, and copying blocks between them and the engine.

Each tier holds whole prefixes on its own, and what enters a faster one is copied down. So a
prefix is read as its head from the device tier and the rest from the host tier. Engines and
peers read only memory: what is on disk comes up to the host tier first.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from kvstore.pool import BlockPool, Checksums, Label, Slots, leading
from kvstore.ranks import DEVICE, DISK, ENGINE, HOST, Ranks, Written, bind, span
from kvstore.rules import Rules
from kvstore.stubs.kvmesh_pb2 import Job, Span
from kvstore.tasks import Background, run_to_end, wait_for

log = logging.getLogger(__name__)

_READERS_POLL_SECONDS = 0.01


class Fill(NamedTuple):
    done: asyncio.Event
    keys: Sequence[bytes]
    """Its chain, up to the last block that it adds."""
    is_fetch: bool


Prefill = Callable[[int, int], float]
"""The seconds that computing a chain from one block up to another would take."""


@dataclass
class Tier:
    name: str
    pool: BlockPool
    fills: dict[bytes, Fill] = field(default_factory=dict)
    """Writes under way, by the first key that each adds."""

    async def settle(self, keys: Sequence[bytes], prefill: Prefill | None = None) -> None:
        """Wait for writes that would lengthen this prefix, rather than repeat them.

        It waits for a fetch only if given `prefill`, and for one that is mostly of other
        blocks no longer than computing the shared ones would take.
        """
        while (held := self.pool.match(keys)) < len(keys):
            if not (fill := self.fills.get(keys[held])):
                return
            if fill.is_fetch:
                if not prefill:
                    return
                shared = leading(keys, set(fill.keys))
                mostly_other = 2 * (shared - held) < len(fill.keys) - held
                if mostly_other and not await wait_for(fill.done, prefill(held, shared)):
                    return
            await fill.done.wait()


class Run(NamedTuple):
    """Consecutive blocks of a chain, from block `start`, in one tier."""

    tier: Tier
    start: int
    slots: Slots

    def span(self) -> Span:
        return span(self.tier.name, self.slots)

    def checksums(self) -> Checksums:
        return self.tier.pool.checksums[self.slots]


class Pinned:
    """A prefix whose slots are not reused until `release`."""

    def __init__(self, tiers: Sequence[Tier], keys: Sequence[bytes]) -> None:
        self._held = [(tier, tier.pool.pin(keys)) for tier in tiers]
        self.blocks = max((len(slots) for _, slots in self._held), default=0)

    def runs(self, start: int = 0, end: int | None = None) -> list[Run]:
        """Blocks `start` to `end`, each from the fastest tier that has it."""
        runs = []
        for tier, slots in self._held:
            if len(part := slots[start:end]):
                runs.append(Run(tier, start, part))
                start += len(part)
        return runs

    def release(self) -> None:
        while self._held:
            tier, slots = self._held.pop()
            tier.pool.release(slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Reservation:
    """Slots being written with blocks from `start` on."""

    def __init__(self, tier: Tier, start: int, count: int, label: Label) -> None:
        self.tier, self.start = tier, start
        self.slots = tier.pool.reserve(count, label)

    def set_aside(self, first: int, write: asyncio.Future[Any]) -> int:
        """Keep the slots from `first` on until a write that cannot be cancelled has ended."""
        self.slots, aside = self.slots[:first], self.slots[first:]
        write.add_done_callback(lambda _: self.tier.pool.release(aside))
        return len(aside)

    def release(self) -> None:
        self.tier.pool.release(self.slots)


Writer = Callable[[Reservation], Awaitable[Checksums]]
"""Writes blocks, and returns the bound checksums of the leading ones that are sound."""


class Backing(Protocol):
    """The tier below memory."""

    tier: Tier

    def demote(self, keys: Sequence[bytes], label: Label) -> None: ...

    async def erase(self, doomed: Callable[[Label], bool]) -> None: ...


class Tiers:
    def __init__(
        self,
        ranks: Ranks,
        rules: Rules,
        prefill: Prefill,
        background: Background,
        counters: Counter[str],
    ) -> None:
        self.memory = [
            Tier(name, BlockPool(slots, len(ranks))) for name, slots in ranks.capacities().items()
        ]
        self.all = list(self.memory)
        self._backing: Backing | None = None
        self._ranks, self._rules = ranks, rules
        self.prefill, self._background = prefill, background
        self._erasures: list[Callable[[Label], bool]] = []
        self._counters = counters

    def back_with(self, backing: Backing) -> None:
        self._backing = backing
        self.all.append(backing.tier)

    def match(self, keys: Sequence[bytes]) -> int:
        return max((tier.pool.match(keys) for tier in self.all), default=0)

    def in_memory(self, keys: Sequence[bytes]) -> int:
        return max((tier.pool.match(keys) for tier in self.memory), default=0)

    def pin(self, keys: Sequence[bytes]) -> Pinned:
        return Pinned(self.memory, keys)

    def touch(self, keys: Sequence[bytes]) -> None:
        for tier in self.all:
            tier.pool.touch(keys)

    def lend(self, keys: Sequence[bytes]) -> None:
        for tier in self.all:
            tier.pool.lend(keys)

    def drop(self, keys: Sequence[bytes]) -> None:
        for tier in self.all:
            tier.pool.drop(keys)

    def label_of(self, key: bytes) -> Label | None:
        return next((label for tier in self.all if (label := tier.pool.label_of(key))), None)

    async def erase(self, doomed: Callable[[Label], bool]) -> None:
        """Forget these blocks now, and zero their slots once nobody is reading them."""
        self._erasures.append(doomed)
        dropped = [(tier, tier.pool.drop_where(doomed)) for tier in self.all]
        for tier, slots in dropped:
            while (tier.pool.references(slots) > 1).any():
                await asyncio.sleep(_READERS_POLL_SECONDS)
            if self._backing and tier is self._backing.tier:
                await self._backing.erase(doomed)
            await self._zero(tier, slots)
            tier.pool.release(slots)

    async def settle(self, keys: Sequence[bytes], prefill: Prefill | None = None) -> None:
        for tier in self.memory:
            if self.in_memory(keys) < len(keys):
                await tier.settle(keys, prefill)

    def target(self, keys: Sequence[bytes]) -> Tier:
        """The fastest tier with room for the whole chain, or else the host tier."""
        for tier in self.memory[:-1]:
            room = tier.pool.capacity - tier.pool.counts().pinned
            if len(keys) <= tier.pool.capacity and len(keys) - tier.pool.match(keys) <= room:
                return tier
        return self.memory[-1]

    async def save(self, keys: Sequence[bytes], label: Label, pages: Sequence[int]) -> None:
        """Copy whichever of these blocks are missing out of the engine's `pages`."""

        async def write(target: Reservation) -> Checksums:
            pool, end = target.tier.pool, target.start + len(target.slots)
            new = keys[target.start : end]
            # Listed already: a peer that asks for them early waits at the lease, and hits.
            if self._rules.shares(label):
                pool.on_change(new, True)
            source = span(ENGINE, pages[target.start : end])
            written = await self._copy(source, span(target.tier.name, target.slots))
            return bind(written.checksums, new)

        self._counters["blocks_saved"] += await self.add(keys, label, write)

    async def add(
        self, keys: Sequence[bytes], label: Label, write: Writer, is_fetch: bool = False
    ) -> int:
        """Fill the fastest tier with room, and go on in the host tier if that room falls short."""
        failed, added = False, 0

        async def attempt(target: Reservation) -> Checksums:
            nonlocal failed
            checksums = await write(target)
            failed = len(checksums) < len(target.slots)
            return checksums

        for tier in (self.target(keys), self.memory[-1]):
            if is_fetch:
                await self.replicate(tier, keys, label)
            added += await self.fill(tier, keys, label, attempt, is_fetch)
            if failed or tier.name == HOST or tier.pool.match(keys) == len(keys):
                break
        return added

    async def load(self, prefix: Pinned, pages: Sequence[int], start: int, end: int) -> bool:
        """Copy blocks `start` to `end` of a prefix into the same places of `pages`."""
        for run in prefix.runs(start, end):
            if not await self.hand_over(run, pages):
                return False
        return True

    async def hand_over(self, run: Run, pages: Sequence[int]) -> bool:
        target = span(ENGINE, pages[run.start : run.start + len(run.slots)])
        return not (await self._copy(run.span(), target)).error

    def promote(self, keys: Sequence[bytes], label: Label) -> None:
        """Copy a prefix that was just used up to the fastest tier with room, in the background."""
        if (tier := self.target(keys)).pool.match(keys) < len(keys):
            self._background.spawn(self.replicate(tier, keys, label))

    async def replicate(self, tier: Tier, keys: Sequence[bytes], label: Label) -> None:
        """Give a tier as much of this prefix as is in memory."""
        if tier.pool.match(keys) == self.in_memory(keys):
            return

        async def write(target: Reservation) -> Checksums:
            done = [tier.pool.checksums[:0]]
            for run in prefix.runs(target.start, target.start + len(target.slots)):
                slots = target.slots[run.start - target.start :][: len(run.slots)]
                if (await self._copy(run.span(), span(tier.name, slots))).error:
                    break
                done.append(run.checksums())
            return np.concatenate(done)

        await tier.settle(keys)  # Before the pin, or a purge meanwhile would go unnoticed.
        with self.pin(keys) as prefix:
            await self.fill(tier, keys[: prefix.blocks], label, write)

    async def fill(
        self,
        tier: Tier,
        keys: Sequence[bytes],
        label: Label,
        write: Writer,
        is_fetch: bool = False,
    ) -> int:
        """Lengthen a tier's prefix of `keys` as far as there is room. Returns the blocks added."""
        await tier.settle(keys, self.prefill if is_fetch else None)
        if self._rules.is_purged(label):
            return 0
        erasures = len(self._erasures)
        with Pinned([tier], keys) as held:
            start = held.blocks
            target = Reservation(tier, start, len(keys) - start, label)
            if not len(target.slots):
                return 0
            keys = keys[: start + len(target.slots)]
            fill = tier.fills[keys[start]] = Fill(asyncio.Event(), keys, is_fetch)
            try:
                checksums = await write(target)
                if any(
                    doomed(label) for doomed in (self._rules.is_purged, *self._erasures[erasures:])
                ):
                    await self._zero(tier, target.slots)
                    return 0
                tier.pool.commit(keys, start, target.slots[: len(checksums)], checksums, label)
            finally:
                target.release()
                # A save lists its blocks before it has them.
                if missing := keys[max(tier.pool.match(keys), start) :]:
                    tier.pool.on_change(missing, False)
                if tier.fills.get(keys[start]) is fill:
                    del tier.fills[keys[start]]
                fill.done.set()
        if is_fetch:
            tier.pool.warm(keys)
        self._copy_down(tier, keys, label, is_fetch)
        return len(checksums)

    @contextlib.asynccontextmanager
    async def scratch(self, tier: Tier, slots: int) -> AsyncIterator[Reservation]:
        """Slots for a trial read. They are zeroed, as no purge could find what it leaves."""
        target = Reservation(tier, 0, slots, Label())
        try:
            yield target
        finally:
            try:
                await self._zero(tier, target.slots)
            finally:
                target.release()

    def _copy_down(self, tier: Tier, keys: Sequence[bytes], label: Label, is_fetch: bool) -> None:
        def ended(_: object) -> None:
            kept.release()
            if is_fetch:
                self.memory[-1].pool.warm(keys)

        if tier.name == DEVICE:
            kept = Pinned([tier], keys)
            copy = self._background.spawn(self.replicate(self.memory[-1], keys, label))
            copy.add_done_callback(ended)
        elif tier.name == HOST and self._backing:
            self._backing.demote(keys, label)

    async def _zero(self, tier: Tier, slots: Slots) -> None:
        if tier.name != DISK and len(slots):
            await run_to_end(self._ranks.run(Job(erase=span(tier.name, slots))))

    async def _copy(self, source: Span, target: Span) -> Written:
        job = Job(copy=Job.Copy(source=source, target=target))
        written = await run_to_end(self._ranks.run(job))
        if written.error:
            self._counters["copy_failures"] += 1
            log.warning("Copy from %s to %s failed: %s", source.space, target.space, written.error)
        return written
