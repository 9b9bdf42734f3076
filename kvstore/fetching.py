"""Fetching: look up, choose, lease, read, release. Any failure ends in a shorter prefix."""

import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import grpc
import numpy as np

from kvstore.cost import Meter
from kvstore.disk import Disk
from kvstore.handover import Handover
from kvstore.index import Index
from kvstore.leases import MAX_LEASE_SECONDS
from kvstore.links import is_surprise
from kvstore.peers import CALL_SECONDS, Peer, Peers
from kvstore.pool import Checksums, Label
from kvstore.prefix import Origin
from kvstore.ranks import DISK, HOST, bind, slots_of
from kvstore.reads import Reads
from kvstore.rpc import reason_of
from kvstore.stubs.kvmesh_pb2 import Job, LeaseRequest, ReleaseRequest
from kvstore.tasks import Background
from kvstore.tiers import Reservation, Tiers

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_MAX_SET_ASIDE_SHARE = 0.5
_PATIENCE = 4


@dataclasses.dataclass
class Want:
    """One request's prefix, and where its blocks came from."""

    keys: Sequence[bytes]
    label: Label
    computed: int
    """Blocks that are in the engine already."""
    handover: Handover
    origins: list[Origin]
    attempted: int = 0


class Offer(NamedTuple):
    peer: Peer | None
    """None for this replica's own disk."""
    held: dict[str, int]
    """The length of the prefix on each tier that would be read."""

    @property
    def blocks(self) -> int:
        return max(self.held.values())


class Fetcher:
    def __init__(
        self,
        *,
        tiers: Tiers,
        peers: Peers,
        disk: Disk | None,
        reads: Reads,
        index: Index,
        meter: Meter,
        block_size: int,
        background: Background,
        counters: Counter[str],
    ) -> None:
        self._tiers, self._peers, self._disk, self._reads = tiers, peers, disk, reads
        self._index, self._meter, self._block_size = index, meter, block_size
        self._background, self._counters = background, counters

    async def extend(self, want: Want, from_peers: bool) -> None:
        """Bring into memory what is quicker read than computed, each time from the best source."""
        if not self._tiers.memory:
            return
        want.keys = want.keys[: max(tier.pool.capacity for tier in self._tiers.memory)]
        stored = self._tiers.in_memory(want.keys)
        if max(stored, want.computed) >= len(want.keys):
            return
        offers = await self._peers_offers(want.keys, stored) if from_peers else []
        if self._disk and self._disk.may_serve(want.label):
            offers.append(Offer(None, {DISK: self._disk.tier.pool.match(want.keys)}))
        want.handover.longest = max((offer.blocks for offer in offers), default=0)
        for _ in range(_MAX_ATTEMPTS):
            if not (offer := self._best(want, offers)):
                break
            offers.remove(offer)
            want.attempted = max(want.attempted, offer.blocks)
            await (self._fetch(want, offer, offer.peer) if offer.peer else self._promote(want))
            stored, name = self._tiers.in_memory(want.keys), offer.peer and offer.peer.card.replica
            for tier, blocks in offer.held.items():
                want.origins.append(Origin(min(blocks, stored), tier, name or ""))

    async def _peers_offers(self, keys: Sequence[bytes], stored: int) -> list[Offer]:
        peers = {peer.card.incarnation: peer for peer in self._peers.usable()}
        found = await self._index.lookup_tiers(keys[stored:], [p.card for p in peers.values()])
        offers = []
        for incarnation, lengths in found.items():
            held = {tier: stored + blocks for tier, blocks in lengths.items() if blocks}
            if in_memory := {tier: blocks for tier, blocks in held.items() if tier != DISK}:
                offers.append(Offer(peers[incarnation], in_memory))
            if held.get(DISK, 0) > max(in_memory.values(), default=0):
                offers.append(Offer(peers[incarnation], held))
        return offers

    def _best(self, want: Want, offers: list[Offer]) -> Offer | None:
        if self._reads.set_aside > _MAX_SET_ASIDE_SHARE * self._tiers.memory[-1].pool.capacity:
            return None
        size, stored = self._block_size, self._tiers.in_memory(want.keys)
        local = max(stored, want.computed)
        best, best_gain = None, 0.0
        for offer in offers:
            if offer.blocks <= local or (offer.peer and not offer.peer.usable):
                continue
            seconds = sum(self._seconds(offer, stored))
            costs = dataclasses.replace(self._meter.costs(), fetch_overhead=seconds)
            if (gain := costs.fetch_gain(local * size, offer.blocks * size)) > best_gain:
                best, best_gain = offer, gain
            elif gain <= 0:
                self._counters["fetches_declined"] += 1
                if not offer.peer and self._disk:
                    self._disk.retime(want.keys)
                elif offer.peer and offer.peer.link.is_stale():
                    self._peers.reconnect(offer.peer)
        return best

    def _seconds(self, offer: Offer, start: int) -> tuple[float, float]:
        """The time that blocks from `start` on would spend on a link, and on a disk."""
        if not (peer := offer.peer):
            assert self._disk
            return 0.0, self._disk.link.seconds([offer.blocks - start])
        blocks = {}
        for tier in (*(region.tier for region in peer.regions), DISK):
            blocks[tier] = max(offer.held.get(tier, 0) - start, 0)
            start += blocks[tier]
        from_disk = blocks.pop(DISK)
        blocks[HOST] += from_disk
        return peer.link.seconds([*blocks.values()]), from_disk * peer.disk_seconds_per_block

    def _disk_patience(self, start: int, end: int) -> float:
        """A disk's speed swings with the page cache, so it gets as long as computing would take."""
        return min(CALL_SECONDS + self._tiers.prefill(start, end), MAX_LEASE_SECONDS / 2)

    async def _promote(self, want: Want) -> None:
        assert self._disk
        before = self._tiers.in_memory(want.keys)
        seconds = self._disk_patience(before, self._disk.tier.pool.match(want.keys))
        await self._disk.promote(want.keys, want.label, seconds, want.handover)

    async def _fetch(self, want: Want, offer: Offer, peer: Peer) -> None:
        keys, write = want.keys[: offer.blocks], partial(self._share_link, want, offer, peer)
        if fetched := await self._tiers.add(keys, want.label, write, is_fetch=True):
            self._counters["blocks_fetched"] += fetched

    async def _share_link(
        self, want: Want, offer: Offer, peer: Peer, target: Reservation
    ) -> Checksums:
        peer.fetches[target], _ = self._seconds(offer, target.start)
        try:
            return await self._lease_and_read(want, offer, peer, target)
        finally:
            del peer.fetches[target]

    async def _lease_and_read(
        self, want: Want, offer: Offer, peer: Peer, target: Reservation
    ) -> Checksums:
        start, end = target.start, target.start + len(target.slots)
        request = LeaseRequest()
        if DISK in offer.held:
            request.skip, request.disk_seconds = start, self._disk_patience(start, end)
        request.keys = b"".join(want.keys[start - request.skip : end])
        granted_within = CALL_SECONDS + request.disk_seconds
        expected, alone = sum(peer.fetches.values()), len(peer.fetches) == 1
        request.seconds = min(granted_within + _PATIENCE * expected, MAX_LEASE_SECONDS)
        started = time.monotonic()
        try:
            grant = await peer.lease(request, granted_within)
        except grpc.aio.AioRpcError as error:
            self._fail(peer, reason_of(error))
            return target.tier.pool.checksums[:0]
        release = ReleaseRequest(lease=grant.lease)
        ranks = target.tier.pool.checksums.shape[1]
        promised = np.frombuffer(grant.checksums, np.uint64).reshape(-1, ranks)
        try:
            arrival = await self._reads.read(
                Job.Read(peer=peer.card.incarnation),
                grant.spans,
                target,
                started + request.seconds,
                bind(promised, want.keys[start:end]),
                want.handover,
            )
            if arrival.corrupt:
                self._counters["checksum_failures"] += 1
                log.warning("A block from %s failed its checksum", peer.card.replica)
                release.corrupt = want.keys[start + arrival.blocks]
            elif arrival.late and arrival.blocks and len(peer.fetches) > 1:
                self._counters["fetches_cut_short"] += 1
            elif arrival.error:
                self._fail(peer, arrival.error)
            elif arrival.blocks and alone and len(peer.fetches) == 1:
                read = {part.space: len(slots_of(part)) for part in grant.spans}
                self._measured(peer, read, time.monotonic() - started - grant.waited)
            return promised[: arrival.blocks]
        finally:
            if release.lease:
                self._background.spawn(self._release(peer, release))
            await want.handover.finish()

    async def _release(self, peer: Peer, request: ReleaseRequest) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):  # It will expire.
            await peer.stub.Release(request, metadata=peer.metadata, timeout=CALL_SECONDS)

    def _measured(self, peer: Peer, read: dict[str, int], seconds: float) -> None:
        blocks = [read.get(region.tier, 0) for region in peer.regions]
        if is_surprise(seconds, peer.link.seconds(blocks)):
            self._peers.reconnect(peer)
        peer.link.observe(blocks, seconds)

    def _fail(self, peer: Peer, reason: str) -> None:
        """No request waits for this peer again until a trial read has reached it."""
        peer.usable = False
        self._counters["fetch_failures"] += 1
        log.warning("A fetch from %s failed: %s", peer.card.replica, reason)
