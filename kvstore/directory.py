"""An engine's half of a store: keys, slots, leases and the index. Engines call only this."""

import asyncio
import contextlib
import dataclasses
import os
import time
import uuid
from collections import Counter
from collections.abc import Sequence

import msgspec

from kvstore.activity import Activity
from kvstore.cost import CostModel, Meter
from kvstore.identity import Identity
from kvstore.index import HEARTBEAT_SECONDS, Index, IndexUnavailableError
from kvstore.keys import BlockChain
from kvstore.leases import Leases
from kvstore.peers import Peers
from kvstore.publisher import Publisher
from kvstore.ranks import ArenaPort, Ranks
from kvstore.rpc import bind_server
from kvstore.service import ReplicaService
from kvstore.settings import StoreSettings
from kvstore.stubs.kvmesh_pb2 import Card, Costs, Description, Status
from kvstore.stubs.kvmesh_pb2_grpc import add_ReplicaServicer_to_server
from kvstore.tasks import Background, wait_for
from kvstore.tiers import Pinned, Tiers


@dataclasses.dataclass
class Prefix:
    """Verified blocks in this replica's own store. The caller releases `pinned`."""

    pinned: Pinned
    local_blocks: int
    source: str
    """The peer that the blocks after `local_blocks` came from."""

    @property
    def blocks(self) -> int:
        return self.pinned.blocks


class Directory:
    """Use it from one event loop, between `start` and `close`.

    `description` tells routers about the engine; the directory fills in its own fields.
    """

    def __init__(
        self,
        identity: Identity,
        arenas: Sequence[ArenaPort],
        settings: StoreSettings,
        description: Description | None = None,
    ) -> None:
        self.identity = identity
        self.settings = settings
        self.meter = Meter()
        self.activity = Activity()
        self.counters: Counter[str] = Counter()
        self.leases = Leases()
        self.ranks = Ranks(arenas)
        self.beat_now = asyncio.Event()
        self._background = Background()
        self._index = Index(settings.redis_url)
        self.tiers = Tiers(self.ranks, self._background, self.counters)
        self.peers = Peers(
            tiers=self.tiers,
            ranks=self.ranks,
            index=self._index,
            meter=self.meter,
            block_size=identity.block_size,
            secret=settings.secret,
            background=self._background,
            counters=self.counters,
        )
        self._server, address = bind_server(settings.host, settings.grpc_port)
        self._listed = self.tiers.all if settings.cache == "shared" else []
        self.card = Card(
            replica=settings.replica,
            incarnation=uuid.uuid4().hex,
            address=address,
            identity=identity.namespace(),
            tiers=[tier.name for tier in self._listed],
        )
        self.description = Description(
            pid=os.getpid(), identity=msgspec.json.encode(identity), cache=settings.cache
        )
        self.description.MergeFrom(description or Description())

    async def start(self) -> None:
        """Join the fleet. Without Redis the store works alone until Redis appears."""
        add_ReplicaServicer_to_server(ReplicaService(self, self.settings.secret), self._server)
        await self._server.start()
        await self._beat()
        await self.peers.connected()
        self._background.spawn(self._keep_beating())
        for tier in self._listed:
            self._background.spawn(Publisher(self._index, self.card, tier).run())

    async def close(self) -> None:
        await self._background.close()
        await self._index.withdraw(self.card)
        await self._server.stop(None)
        await self.peers.close()
        await self._index.close()

    async def restore(self, chain: BlockChain, computed_blocks: int = 0) -> Prefix:
        """Pin the longest prefix worth having, from this store or a peer's.

        `computed_blocks` are in the engine already. A failure only shortens the prefix.
        """
        keys = chain.reusable()
        await self.tiers.settle(keys)
        with self.tiers.pin(keys) as local:
            source = await self.peers.extend(keys, computed_blocks)
            return Prefix(self.tiers.pin(keys), local.blocks, source)

    async def load(
        self, prefix: Prefix, pages: Sequence[int], start: int = 0, end: int | None = None
    ) -> bool:
        """Copy a prefix's blocks `start` to `end` into the engine. Block i goes to `pages[i]`."""
        end = prefix.blocks if end is None else end
        started = time.monotonic()
        loaded = await self.tiers.load(prefix.pinned, pages, start, end)
        if loaded and end > start:
            tokens = (end - start) * self.identity.block_size
            self.meter.loads.observe((tokens,), time.monotonic() - started)
        return loaded

    async def save(self, chain: BlockChain, blocks: int, pages: Sequence[int]) -> None:
        """Store and publish a chain's first `blocks`. Keep their `pages` intact until this ends."""
        if self.tiers.all:
            await self.tiers.save(chain.keys[:blocks], pages)
            self.activity.changed.fire()

    def costs(self) -> CostModel:
        return self.meter.costs(self.peers.typical_link())

    def status(self) -> Status:
        costs = self.costs()
        return Status(
            tiers=[
                Status.Tier(name=tier.name, **tier.pool.counts()._asdict())
                for tier in self.tiers.all
            ],
            costs=Costs(**dataclasses.asdict(costs)),
            queue=self.activity.queue(costs),
            decoding=self.activity.decoding,
            kv_tokens=self.activity.kv_tokens,
            running_tokens=self.activity.running_tokens,
            resident_adapters=self.activity.resident_adapters,
            peers=len(self.peers),
            set_aside=self.peers.set_aside,
            counters=self.counters,
        )

    async def _keep_beating(self) -> None:
        while True:
            await wait_for(self.beat_now, HEARTBEAT_SECONDS)
            self.beat_now.clear()
            self.counters["leases_expired"] += self.leases.expire(time.monotonic())
            await self._beat()

    async def _beat(self) -> None:
        with contextlib.suppress(IndexUnavailableError):
            members = await self._index.members(heartbeat=self.card)
            self.peers.update([card for card in members if self._shares_with(card)])

    def _shares_with(self, card: Card) -> bool:
        own = self.card
        both_share = bool(own.tiers and card.tiers)
        return both_share and card.identity == own.identity and card.incarnation != own.incarnation
