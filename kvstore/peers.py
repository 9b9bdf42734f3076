"""Fetching: look up, lease, read, check, release. Any failure ends in a shorter prefix."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

import grpc
import numpy as np

from kvstore.cost import CostModel, LinearFit, Meter
from kvstore.index import Index
from kvstore.leases import MAX_LEASE_SECONDS
from kvstore.pool import Checksums, Label
from kvstore.ranks import Ranks, Written, bind, slots_of, span
from kvstore.rpc import ReplicaCaller, reason_of
from kvstore.sketch import excess
from kvstore.stubs.kvmesh_pb2 import (
    Card,
    Empty,
    Grant,
    Job,
    LeaseRequest,
    Region,
    ReleaseRequest,
    Span,
)
from kvstore.tasks import Background
from kvstore.tiers import Reservation, Tiers

log = logging.getLogger(__name__)

_CALL_SECONDS = 1.0
_CONNECT_SECONDS = 5.0
_RETIME_SECONDS = 10.0
_TIMING_BYTES = 8 << 20
_MAX_ATTEMPTS = 3
_MAX_SET_ASIDE_SHARE = 0.5


class FetchError(Exception):
    pass


class Peer(ReplicaCaller):
    def __init__(self, card: Card, secret: str) -> None:
        super().__init__(card, secret)
        self.card = card
        self.link = LinearFit(2)
        self.measured_at = 0.0
        self.usable = False
        self.disagrees = False
        """Under the same identity it computes other KV, so its blocks are never read."""
        self.first_region = Region()
        self.connecting: asyncio.Task[None] | None = None
        self.reads: set[asyncio.Future[Written]] = set()


class Peers:
    def __init__(
        self,
        *,
        tiers: Tiers,
        ranks: Ranks,
        index: Index,
        meter: Meter,
        block_size: int,
        secret: str,
        background: Background,
        counters: Counter[str],
    ) -> None:
        self._tiers, self._ranks, self._index, self._meter = tiers, ranks, index, meter
        self._block_size, self._secret = block_size, secret
        self._background, self._counters = background, counters
        self._peers: dict[str, Peer] = {}
        self.set_aside = 0
        """Slots of reads that ran out of time, and may still be written to."""

    def __len__(self) -> int:
        return sum(peer.usable for peer in list(self._peers.values()))  # Other threads ask too.

    def outvoting(self) -> list[str]:
        """The peers that disagree with this replica, unless it is one of a majority."""
        against = sorted(peer.card.replica for peer in self._peers.values() if peer.disagrees)
        return against if 2 * len(against) > len(self._peers) else []

    def update(self, cards: Sequence[Card]) -> None:
        """Follow the membership. Connecting takes tens of milliseconds, so no request does it."""
        live = {card.incarnation: card for card in cards}
        for incarnation in self._peers.keys() - live.keys():
            if not self._peers[incarnation].reads:
                self._background.spawn(self._disconnect(self._peers.pop(incarnation)))
        for incarnation, card in live.items():
            if incarnation not in self._peers:
                self._peers[incarnation] = Peer(card, self._secret)
            if not ((peer := self._peers[incarnation]).usable or peer.disagrees):
                self._reconnect(peer)

    async def connected(self) -> None:
        if pending := [peer.connecting for peer in self._peers.values() if peer.connecting]:
            await asyncio.wait(pending)

    def typical_link(self) -> LinearFit | None:
        links = [peer.link for peer in self._peers.values() if peer.usable]
        links.sort(key=lambda link: link.coefficients()[0])
        return links[len(links) // 2] if links else None

    async def extend(self, keys: Sequence[bytes], label: Label, computed: int) -> str:
        """Fetch what is quicker fetched than computed, and name the replica that gave it.

        `computed` blocks are in the engine already.
        """
        usable = [peer for peer in self._peers.values() if peer.usable]
        if not usable:
            return ""
        keys = keys[: max(tier.pool.capacity for tier in self._tiers.all)]
        stored = self._tiers.match(keys)
        if max(stored, computed) >= len(keys):
            return ""
        held = await self._index.lookup(keys[stored:], [peer.card for peer in usable])
        offers = {
            peer: stored + blocks for peer in usable if (blocks := held.get(peer.card.incarnation))
        }
        source = ""
        for _ in range(_MAX_ATTEMPTS):
            if not (peer := self._best_offer(keys, computed, offers)):
                break
            if await self._fetch(peer, keys[: offers.pop(peer)], label):
                source = peer.card.replica
        return source

    async def close(self) -> None:
        await asyncio.gather(*(peer.channel.close() for peer in self._peers.values()))

    def _costs(self, peer: Peer) -> CostModel:
        return self._meter.costs(peer.link)

    def _best_offer(
        self, keys: Sequence[bytes], computed: int, offers: dict[Peer, int]
    ) -> Peer | None:
        if self.set_aside > _MAX_SET_ASIDE_SHARE * self._tiers.all[-1].pool.capacity:
            return None
        size, stored = self._block_size, self._tiers.match(keys)
        local = max(stored, computed)
        best, best_gain = None, 0.0
        for peer, blocks in offers.items():
            if blocks <= local or not peer.usable:
                continue
            gain = self._costs(peer).fetch_gain(local * size, blocks * size, stored * size)
            if gain > best_gain:
                best, best_gain = peer, gain
            elif gain <= 0:
                self._counters["fetches_declined"] += 1
                # A link that is never used would never be found to have recovered.
                if time.monotonic() - peer.measured_at > _RETIME_SECONDS:
                    self._reconnect(peer)
        return best

    async def _fetch(self, peer: Peer, keys: Sequence[bytes], label: Label) -> int:
        tier = self._tiers.target(keys)
        await self._tiers.replicate(tier, keys, label)
        fetched = await self._tiers.fill(
            tier, keys, label, partial(self._lease_and_read, peer, keys), from_peer=True
        )
        self._counters["blocks_fetched"] += fetched
        return fetched

    async def _lease_and_read(
        self, peer: Peer, keys: Sequence[bytes], target: Reservation
    ) -> Checksums:
        keys = keys[target.start :][: len(target.slots)]
        expected = self._costs(peer).transfer(len(keys) * self._block_size)
        seconds = min(_CALL_SECONDS + 4 * expected, MAX_LEASE_SECONDS)
        started = time.monotonic()
        release = ReleaseRequest()
        try:
            grant: Grant = await peer.stub.Lease(
                LeaseRequest(keys=b"".join(keys), seconds=seconds),
                metadata=peer.metadata,
                timeout=_CALL_SECONDS,
            )
            release.lease = grant.lease
            written = await self._read(peer, grant.spans, target, started + seconds)
        except (grpc.aio.AioRpcError, FetchError) as error:
            self._fail(peer, error)
            return target.tier.pool.checksums[:0]
        else:
            found = bind(written.checksums, keys)
            promised = np.frombuffer(grant.checksums, np.uint64).reshape(-1, len(self._ranks))
            if len(wrong := np.flatnonzero((found != promised[: len(found)]).any(axis=1))):
                self._counters["checksum_failures"] += 1
                log.warning("A block from %s failed its checksum", peer.card.replica)
                release.corrupt = keys[wrong[0]]
                return found[: wrong[0]]
            if written.error:
                self._fail(peer, FetchError(written.error))
            elif len(found):
                self._measured(peer, len(found), started)
            return found
        finally:
            if release.lease:
                self._background.spawn(self._release(peer, release))

    async def _read(
        self, peer: Peer, source: Sequence[Span], target: Reservation, deadline: float
    ) -> Written:
        blocks = sum(len(slots_of(part)) for part in source)
        read = Job.Read(
            peer=peer.card.incarnation,
            source=source,
            target=span(target.tier.name, target.slots[:blocks]),
            seconds=deadline - time.monotonic(),
        )
        target.busy = task = asyncio.ensure_future(self._ranks.run(Job(read=read)))
        peer.reads.add(task)
        task.add_done_callback(peer.reads.discard)
        try:
            await asyncio.wait([task], timeout=read.seconds)
        finally:
            if not task.done():
                self._count_set_aside(len(target.slots))
                task.add_done_callback(lambda _: self._count_set_aside(-len(target.slots)))
        # Past the deadline the owner may have reused the slots.
        if not task.done() or time.monotonic() > deadline:
            raise FetchError("the read outlasted its lease")
        return task.result()

    def _count_set_aside(self, slots: int) -> None:
        self.set_aside += slots

    async def _release(self, peer: Peer, request: ReleaseRequest) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):  # It will expire.
            await peer.stub.Release(request, metadata=peer.metadata, timeout=_CALL_SECONDS)

    def _measured(self, peer: Peer, blocks: int, started: float) -> None:
        peer.measured_at = time.monotonic()
        peer.link.observe((blocks * self._block_size, 1), peer.measured_at - started)

    def _fail(self, peer: Peer, error: Exception) -> None:
        """No request waits for this peer again until a trial read has reached it."""
        peer.usable = False
        self._counters["fetch_failures"] += 1
        log.warning("A fetch from %s failed: %s", peer.card.replica, reason_of(error))

    def _reconnect(self, peer: Peer) -> None:
        if not peer.reads and (peer.connecting is None or peer.connecting.done()):
            peer.connecting = self._background.spawn(self._connect(peer, peer.connecting is None))

    async def _connect(self, peer: Peer, first: bool) -> None:
        try:
            if not peer.usable:
                arenas = await peer.stub.Connect(
                    Empty(), metadata=peer.metadata, timeout=_CONNECT_SECONDS
                )
                own = self._ranks.arenas.probe
                if own and arenas.probe and excess(arenas.probe, own) > 1:
                    peer.disagrees = True
                    raise FetchError("it has this identity, but computes other KV for the probe")
                attach = Job.Attach(peer=peer.card.incarnation, arenas=arenas)
                if error := (await self._ranks.run(Job(attach=attach))).error:
                    raise FetchError(error)
                peer.first_region = arenas.ranks[0].regions[0]
            await self._time_link(peer)
            peer.usable = True
        except (grpc.aio.AioRpcError, FetchError) as error:
            peer.usable = False
            if first:
                log.warning("Cannot read from %s: %s", peer.card.replica, reason_of(error))

    async def _time_link(self, peer: Peer) -> None:
        """Time reads of whatever the peer's first slots hold. The bytes are thrown away."""
        region, tier = peer.first_region, self._tiers.all[0]
        wanted = min(_TIMING_BYTES // self._ranks.arenas.ranks[0].block_bytes + 1, region.slots)
        # It leaves room for requests, and evicts no more than the one slot that it must have.
        target = Reservation(tier, 0, max(min(wanted, tier.pool.counts().free // 16), 1), Label())
        try:
            if not len(target.slots):
                raise FetchError("every slot is in use")
            samples = LinearFit(2)
            # The first read also sets up the connection, so it does not count.
            for turn, blocks in enumerate((1, *(1, len(target.slots)) * 2)):
                started = time.monotonic()
                await peer.stub.Release(
                    ReleaseRequest(), metadata=peer.metadata, timeout=_CONNECT_SECONDS
                )
                source = [span(region.tier, range(blocks))]
                written = await self._read(peer, source, target, started + _CONNECT_SECONDS)
                if written.error:
                    raise FetchError(written.error)
                if turn:
                    samples.observe((blocks * self._block_size, 1), time.monotonic() - started)
            peer.link, peer.measured_at = samples, time.monotonic()
        finally:
            target.release()

    async def _disconnect(self, peer: Peer) -> None:
        peer.usable = False
        if peer.connecting:
            await asyncio.wait([peer.connecting])
        await peer.channel.close(_CALL_SECONDS)
        await self._ranks.run(Job(detach=peer.card.incarnation))
