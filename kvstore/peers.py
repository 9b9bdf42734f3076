"""The replicas that this one can read from: connecting to them, and timing their links."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import grpc

from kvstore.links import RDMA, SHARED_MEMORY, TCP, Link
from kvstore.machine import has_rdma
from kvstore.ranks import Ranks, span
from kvstore.reads import Reads
from kvstore.rpc import ReplicaCaller, reason_of
from kvstore.sketch import excess
from kvstore.stubs.kvmesh_pb2 import Card, Empty, Grant, Job, LeaseRequest, Region, Status
from kvstore.tasks import Background
from kvstore.tiers import Reservation, Tiers

log = logging.getLogger(__name__)

CALL_SECONDS = 1.0
_CONNECT_SECONDS = 5.0
# A trial read stays within both, so that it does not fill a slow link.
_TRIAL_BYTES, _TRIAL_SECONDS = 8 << 20, 0.1
_TRIAL_EVICTIONS = 16


class PeerError(Exception):
    pass


class Peer(ReplicaCaller):
    def __init__(self, card: Card, secret: str) -> None:
        super().__init__(card, secret)
        self.card = card
        self.regions: Sequence[Region] = ()
        """Its tiers of memory, which are the terms of `link`."""
        self.link = Link()
        self.disk_seconds_per_block = 0.0
        self.fetches: dict[object, float] = {}
        """Those under way, which share the link, and the seconds that each would take alone."""
        self.same_machine = False
        self.transport = ""
        self.usable = False
        self.error = ""
        """Why the last attempt to connect failed."""
        self.disagrees = False
        """Under the same identity it computes other KV, so its blocks are never read."""
        self.connecting: asyncio.Task[None] | None = None

    async def lease(self, request: LeaseRequest, timeout: float) -> Grant:
        grant: Grant = await self.stub.Lease(request, metadata=self.metadata, timeout=timeout)
        self.disk_seconds_per_block = grant.disk_seconds_per_block
        return grant


class Peers:
    def __init__(
        self, tiers: Tiers, ranks: Ranks, reads: Reads, secret: str, background: Background
    ) -> None:
        self._tiers, self._ranks, self._reads = tiers, ranks, reads
        self._secret, self._background = secret, background
        self._peers: dict[str, Peer] = {}
        self._has_rdma = has_rdma()
        # Trials of several links at once would distort each other.
        self._trial_turn = asyncio.Lock()

    def __len__(self) -> int:
        return len(self.usable())

    def usable(self) -> list[Peer]:
        return [peer for peer in list(self._peers.values()) if peer.usable]  # Other threads ask.

    def outvoting(self) -> list[str]:
        """The peers that disagree with this replica, unless it is one of a majority."""
        against = sorted(peer.card.replica for peer in self._peers.values() if peer.disagrees)
        return against if 2 * len(against) > len(self._peers) else []

    def typical_speed(self) -> tuple[float, float]:
        """The median peer's seconds for a block of its fastest tier, and for a fetch."""
        rates = sorted(peer.link.rates() for peer in self.usable()) or [[0.0]]
        median = rates[len(rates) // 2]
        return median[0], median[-1]

    def transports(self) -> Counter[str]:
        return Counter(peer.transport for peer in self.usable())

    def links(self) -> Iterator[Status.Link]:
        block_bytes = sum(self._ranks.part_bytes)
        for peer in list(self._peers.values()):
            per_block, *_, overhead = peer.link.rates()
            yield Status.Link(
                replica=peer.card.replica,
                transport=peer.transport,
                bytes_per_second=block_bytes / per_block if per_block else 0,
                overhead=overhead,
                error="" if peer.usable else peer.error or "it is not connected yet",
            )

    def slow_transport(self) -> str:
        for peer in self.usable():
            if peer.transport == TCP and (peer.same_machine or self._has_rdma):
                better = "they are on one machine" if peer.same_machine else "it has an RDMA device"
                return f"it reads from {peer.card.replica} by TCP, though {better}"
        return ""

    def update(self, cards: Sequence[Card]) -> None:
        """Follow the membership. Connecting takes tens of milliseconds, so no request does it."""
        live = {card.incarnation: card for card in cards}
        for incarnation in self._peers.keys() - live.keys():
            if not self._reads.is_reading(incarnation):
                self._background.spawn(self._disconnect(self._peers.pop(incarnation)))
        for incarnation, card in live.items():
            if incarnation not in self._peers:
                self._peers[incarnation] = Peer(card, self._secret)
            if not ((peer := self._peers[incarnation]).usable or peer.disagrees):
                self.reconnect(peer)

    def reconnect(self, peer: Peer) -> None:
        """In the background. For a peer that is usable, this only times its link anew."""
        idle = peer.connecting is None or peer.connecting.done()
        if idle and not self._reads.is_reading(peer.card.incarnation):
            peer.connecting = self._background.spawn(self._connect(peer, peer.connecting is None))

    async def connected(self) -> None:
        if pending := [peer.connecting for peer in self._peers.values() if peer.connecting]:
            await asyncio.wait(pending)

    async def close(self) -> None:
        await asyncio.gather(*(peer.channel.close() for peer in self._peers.values()))

    async def _connect(self, peer: Peer, first: bool) -> None:
        try:
            if not peer.usable:
                await self._attach(peer)
            async with self._trial_turn:
                await self._time_link(peer)
            peer.usable, peer.error = True, ""
        except (grpc.aio.AioRpcError, PeerError) as error:
            peer.usable, peer.error = False, reason_of(error)
            if first:
                log.warning("Cannot read from %s: %s", peer.card.replica, peer.error)

    async def _attach(self, peer: Peer) -> None:
        own = self._ranks.arenas
        arenas = await peer.stub.Connect(Empty(), metadata=peer.metadata, timeout=_CONNECT_SECONDS)
        if own.probe and arenas.probe and excess(arenas.probe, own.probe) > 1:
            peer.disagrees = True
            raise PeerError("it has this identity, but computes other KV for the probe")
        attach = Job.Attach(peer=peer.card.incarnation, arenas=arenas)
        if error := (await self._ranks.run(Job(attach=attach))).error:
            raise PeerError(error)
        peer.regions = list(arenas.ranks[0].regions)
        peer.same_machine = arenas.ranks[0].machine == own.ranks[0].machine

    async def _time_link(self, peer: Peer) -> None:
        """Time reads of whatever the first slots of each tier hold. The bytes are thrown away."""
        tier, link = self._tiers.memory[0], Link(len(peer.regions))
        wanted = _TRIAL_BYTES // self._ranks.part_bytes[0] + 1
        # It leaves room for requests. A full tier gives up a few blocks, since reads of one block
        # alone cannot tell a link's speed from its latency.
        least = min(_TRIAL_EVICTIONS, tier.pool.capacity // 8)
        slots = max(min(wanted, max(tier.pool.counts().free // 16, least)), 1)
        async with self._tiers.scratch(tier, slots) as target:
            if not len(target.slots):
                if peer.usable:
                    return
                raise PeerError("every slot is in use")
            # The first read also sets up the connection, so it does not count.
            await self._trial(peer, peer.regions[0], 1, target)
            for region in peer.regions:
                blocks, most = 1, min(len(target.slots), region.slots)
                for growth in (1, 8, 64, 1, 1):
                    seconds, _ = await self._trial(peer, region, blocks, target)
                    link.observe([blocks * (other is region) for other in peer.regions], seconds)
                    in_time = max(int(blocks * _TRIAL_SECONDS / seconds), 1)
                    blocks = min(blocks * growth, in_time, most)
                if region is peer.regions[0]:
                    _, by_tcp = await self._trial(peer, region, blocks, target, trace=True)
                    peer.transport = TCP if by_tcp else SHARED_MEMORY if peer.same_machine else RDMA
            peer.link = link

    async def _trial(
        self, peer: Peer, region: Region, blocks: int, target: Reservation, trace: bool = False
    ) -> tuple[float, bool]:
        started = time.monotonic()
        await peer.lease(LeaseRequest(seconds=CALL_SECONDS), _CONNECT_SECONDS)
        arrival = await self._reads.read(
            Job.Read(peer=peer.card.incarnation, trace=trace),
            [span(region.tier, range(blocks))],
            target,
            started + _CONNECT_SECONDS,
        )
        if arrival.error:
            raise PeerError(arrival.error)
        return time.monotonic() - started, arrival.by_tcp

    async def _disconnect(self, peer: Peer) -> None:
        peer.usable = False
        if peer.connecting:
            await asyncio.wait([peer.connecting])
        await peer.channel.close(CALL_SECONDS)
        await self._ranks.run(Job(detach=peer.card.incarnation))
