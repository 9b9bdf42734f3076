"""The disk tier: what enters the host tier is written behind, and comes back up when wanted."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kvstore.disk_claims import sweep_unclaimed
from kvstore.disk_files import NO_PARENT, Folder, Record
from kvstore.handover import Handover
from kvstore.identity import GATEWAY
from kvstore.links import Link, is_surprise
from kvstore.pool import BlockPool, Checksums, Label, Slots
from kvstore.ranks import DISK, HOST, Ranks, bind, span
from kvstore.reads import Reads
from kvstore.stubs.kvmesh_pb2 import Job
from kvstore.tasks import Background, run_to_end, wait_for
from kvstore.tiers import Pinned, Reservation, Tier, Tiers

log = logging.getLogger(__name__)
T = TypeVar("T")

# A write pins its source, so a slow disk must not be given much at once.
_WRITE_BYTES = 128 << 20
_MAX_WAITING_CHAINS = 1024
_RETRY_SECONDS = 1.0
_FLUSH_SECONDS = 5.0
_POLICY_WAIT_SECONDS = 10.0
_TRIAL_BYTES, _TRIAL_SECONDS = 8 << 20, 5.0


class Disk:
    def __init__(
        self,
        folder: Folder,
        tiers: Tiers,
        ranks: Ranks,
        reads: Reads,
        background: Background,
        counters: Counter[str],
    ) -> None:
        self._folder, self._tiers, self._ranks, self._reads = folder, tiers, ranks, reads
        self._background, self._counters = background, counters
        self._host = tiers.memory[-1]
        self._origin = Job.Read(folder=str(folder.path))
        self.tier = Tier(DISK, BlockPool(folder.slots, len(ranks)))
        self.link = Link()
        self.fleet_epoch = folder.header.fleet_epoch
        """The last whose purges are known to be done, or 0 if no controller was ever heard."""
        self.confirmed = asyncio.Event()
        """Until this, a purge or a switch that came while the worker was down may be unheard."""
        self._waiting: dict[bytes, tuple[Sequence[bytes], Label]] = {}
        self._has_work, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._files = asyncio.Lock()
        self._overhead = 0.0
        self._failing = self._stuck = False
        self._trial: asyncio.Task[None] | None = None
        self._adopt()

    async def start(self) -> None:
        for _ in range(2):
            started = time.monotonic()
            await self._ranks.run(Job(read=self._origin))
            self._overhead = time.monotonic() - started
        self._forget_speed()
        self._background.spawn(self._keep_writing())
        if not self.fleet_epoch:
            self.confirmed.set()

    def expect_policy(self) -> None:
        """Call this once a controller can see the replica. There may no longer be one."""
        asyncio.get_running_loop().call_later(_POLICY_WAIT_SECONDS, self.confirmed.set)

    async def flush(self) -> None:
        await wait_for(self._idle, _FLUSH_SECONDS)

    def close(self) -> None:
        self._folder.close()

    def may_serve(self, label: Label) -> bool:
        """Only a gateway's keys hold no epoch, so only those could outlive an unheard purge."""
        self._stuck = self._stuck and self._reads.is_reading(self._origin.folder)
        return not self._stuck and (self.confirmed.is_set() or not label.owner.startswith(GATEWAY))

    async def promote(
        self, keys: Sequence[bytes], label: Label, seconds: float, handover: Handover | None = None
    ) -> None:
        """Bring this tier's prefix up to the host tier, or as much as `seconds` allow."""
        if self.tier.pool.match(keys) > self._tiers.in_memory(keys) and self.may_serve(label):
            deadline = time.monotonic() + seconds
            await self._tiers.replicate(self._host, keys, label)
            await self._host.settle(keys, self._tiers.prefill)
            with Pinned([self.tier], keys) as held:
                if not (keys := keys[: held.blocks]):
                    return
                read = partial(self._read, keys, held.runs()[0].slots, deadline, handover)
                count = await self._tiers.fill(self._host, keys, label, read, is_fetch=True)
            self._counters["blocks_from_disk"] += count

    def retime(self, keys: Sequence[bytes]) -> None:
        """Call this when these blocks were thought too slow to read."""
        if self.link.is_stale() and (self._trial is None or self._trial.done()):
            self._trial = self._background.spawn(self._time(keys))

    def demote(self, keys: Sequence[bytes], label: Label) -> None:
        """Nothing is pinned while it waits: what the host tier evicts meanwhile is not written."""
        if self.tier.pool.match(keys) < len(keys) and Folder.can_record(label):
            # A sequence that is decoding comes back with each block.
            self._waiting.pop(keys[-2] if len(keys) > 1 else NO_PARENT, None)
            self._waiting[keys[-1]] = keys, label
            if len(self._waiting) > _MAX_WAITING_CHAINS:
                del self._waiting[next(iter(self._waiting))]
                self._counters["disk_writes_skipped"] += 1
            self._idle.clear()
            self._has_work.set()

    async def erase(self, doomed: Callable[[Label], bool]) -> None:
        async with self._files:
            await self._on_files(self._folder.erase_where, doomed)
            await self._on_files(partial(sweep_unclaimed, self._folder.path.parent), doomed)

    async def confirm(self, fleet_epoch: int) -> None:
        """Call this when a policy's purges are done."""
        if fleet_epoch != self.fleet_epoch:
            self.fleet_epoch = fleet_epoch
            async with self._files:
                await self._on_files(self._folder.note_epoch, fleet_epoch)
        self.confirmed.set()

    def _adopt(self) -> None:
        """Take on the recorded blocks whose ancestors are all there, and erase everything else."""
        pool, children = self.tier.pool, dict[bytes, list[Record]]()
        with contextlib.suppress(OSError):
            for record in self._folder.records():
                children.setdefault(record.parent, []).append(record)
        everything, unused = pool.reserve(pool.capacity), np.ones(pool.capacity, np.bool_)
        heads = children.pop(NO_PARENT, [])
        while heads:
            if (run := [heads.pop()])[0].key in pool:
                continue
            while following := children.pop(run[-1].key, None):
                run.append(following.pop())
                heads += following
            above = [] if run[0].parent == NO_PARENT else [run[0].parent]
            slots = np.array([record.slot for record in run])
            checksums = np.frombuffer(b"".join(record.checksums for record in run), np.uint64)
            keys, label = above + [record.key for record in run], run[0].label
            pool.commit(keys, len(above), slots, checksums.reshape(len(run), -1), label)
            unused[slots] = False
        pool.release(everything)
        with contextlib.suppress(OSError):
            self._folder.erase(np.flatnonzero(unused))
        log.info("The disk tier in %s has %d blocks", self._folder.path, pool.counts().cached)

    async def _read(
        self,
        keys: Sequence[bytes],
        slots: Slots,
        deadline: float,
        handover: Handover | None,
        target: Reservation,
    ) -> Checksums:
        keys, slots = keys[target.start :], slots[target.start :][: len(target.slots)]
        promised, started = self.tier.pool.checksums[slots], time.monotonic()
        try:
            arrival = await self._reads.read(
                self._origin, [span(DISK, slots)], target, deadline, bind(promised, keys), handover
            )
            if arrival.corrupt or (arrival.error and not arrival.late):
                self._counters["disk_read_failures"] += 1
                log.warning("A block on disk is lost: %s", arrival.error or "its checksum is wrong")
                self.tier.pool.drop([keys[arrival.blocks]])
            else:
                self._stuck = arrival.late
                self._measured(max(arrival.blocks, 1), time.monotonic() - started)
            return promised[: arrival.blocks]
        finally:
            if handover:
                await handover.finish()

    def _measured(self, blocks: int, seconds: float) -> None:
        if is_surprise(seconds, self.link.seconds([blocks])):
            self._forget_speed()
        self.link.observe([blocks], seconds)

    def _forget_speed(self) -> None:
        self.link = Link()
        self.link.observe([0], self._overhead, lasting=True)

    async def _time(self, keys: Sequence[bytes]) -> None:
        keys = keys[: _TRIAL_BYTES // sum(self._ranks.part_bytes) + 1]
        with Pinned([self.tier], keys) as held:
            async with self._tiers.scratch(self._host, held.blocks) as target:
                if len(target.slots):
                    self._forget_speed()
                    deadline = time.monotonic() + _TRIAL_SECONDS
                    await self._read(keys, held.runs()[0].slots, deadline, None, target)

    async def _keep_writing(self) -> None:
        step = max(_WRITE_BYTES // sum(self._ranks.part_bytes), 1)
        while True:
            await self._has_work.wait()
            while self._waiting:
                keys, label = self._waiting.pop(next(iter(self._waiting)))
                while await self._write_some(keys[: self.tier.pool.match(keys) + step], label):
                    pass
                if self._failing:
                    self._waiting.clear()
                    self._idle.set()
                    await asyncio.sleep(_RETRY_SECONDS)
            self._has_work.clear()
            self._idle.set()

    async def _write_some(self, keys: Sequence[bytes], label: Label) -> int:
        async with self._files:
            with Pinned([self._host], keys) as held:
                keys = keys[: held.blocks]
                write = partial(self._write, keys, label, held)
                count = await self._tiers.fill(self.tier, keys, label, write)
        self._counters["blocks_to_disk"] += count
        return count

    async def _write(
        self, keys: Sequence[bytes], label: Label, held: Pinned, target: Reservation
    ) -> Checksums:
        """Records go last, so a block that was being written at a crash has none."""
        start, slots = target.start, target.slots
        (source,) = held.runs(start, start + len(slots))
        chain = [keys[start - 1] if start else NO_PARENT, *keys[start : start + len(slots)]]
        job = Job.Write(
            folder=self._origin.folder, source=span(HOST, source.slots), target=span(DISK, slots)
        )
        try:
            await run_to_end(asyncio.to_thread(self._folder.unrecord, slots))
            if error := (await run_to_end(self._ranks.run(Job(write=job)))).error:
                raise OSError(error)
            record = partial(self._folder.record, slots, chain, source.checksums(), label)
            await run_to_end(asyncio.to_thread(record))
        except OSError as error:
            self._report(error)
            await self._on_files(self._folder.erase, slots)
            return source.checksums()[:0]
        self._failing = False
        return source.checksums()

    async def _on_files(self, change: Callable[[T], None], argument: T) -> None:
        try:
            await run_to_end(asyncio.to_thread(change, argument))
        except OSError as error:
            self._report(error)

    def _report(self, error: OSError) -> None:
        self._counters["disk_write_failures"] += 1
        if not self._failing:
            log.warning("Cannot write to the disk tier in %s: %s", self._folder.path, error)
        self._failing = True
