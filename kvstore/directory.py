"""An engine's half of a store: keys, slots, leases and the index. Engines call only this."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any

import msgspec

from kvstore.activity import Activity, Progress
from kvstore.adapter_host import AdapterHost
from kvstore.audit_log import AuditLog
from kvstore.cost import CostModel, Meter
from kvstore.disk import Disk
from kvstore.disk_claims import claim_folder
from kvstore.engine_client import EngineClient, EngineRefusedError
from kvstore.fetching import Fetcher, Want
from kvstore.handover import Handover
from kvstore.identity import GATEWAY, Identity, cache_mode
from kvstore.index import HEARTBEAT_SECONDS, Index, IndexUnavailableError
from kvstore.keys import BlockChain
from kvstore.leases import Leases
from kvstore.line_log import LineLog
from kvstore.peers import Peers
from kvstore.pool import Label
from kvstore.prefix import Origin, Prefix
from kvstore.publisher import Publisher
from kvstore.ranks import ArenaPort, Ranks
from kvstore.reads import Reads
from kvstore.rpc import bind_server
from kvstore.rules import Rules, label_of, revision
from kvstore.service import ReplicaService
from kvstore.settings import StoreSettings
from kvstore.stubs.kvmesh_pb2 import Card, Costs, Description, Policy, Status
from kvstore.stubs.kvmesh_pb2_grpc import add_ReplicaServicer_to_server
from kvstore.tasks import Background, wait_for
from kvstore.tiers import Pinned, Tiers
from kvstore.verifier import Sample, Verifier

log = logging.getLogger(__name__)

_PROBE_SECONDS = 300.0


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
        lines = settings.audit_log and LineLog(settings.audit_log, self.counters)
        self.leases = Leases()
        self.ranks = Ranks(arenas)
        self.beat_now = asyncio.Event()
        self._background = Background()
        self._index = Index(settings.redis_url)
        self.rules = Rules()
        self.joined = asyncio.Event()
        self.tiers = Tiers(self.ranks, self.rules, self._prefill, self._background, self.counters)
        self._erasing: asyncio.Task[None] | None = None
        self._reads = Reads(self.ranks)
        self.disk = self._open_disk() if arenas and settings.disk_dir else None
        self.audit = AuditLog(lines, settings.replica, identity, self.tiers.all) if lines else None
        self.peers = Peers(self.tiers, self.ranks, self._reads, settings.secret, self._background)
        self._fetcher = Fetcher(
            tiers=self.tiers,
            peers=self.peers,
            disk=self.disk,
            reads=self._reads,
            index=self._index,
            meter=self.meter,
            block_size=identity.block_size,
            background=self._background,
            counters=self.counters,
        )
        self._server, address = bind_server(settings.host, settings.grpc_port)
        listed = self.tiers.all if settings.cache == "shared" else []
        self.card = Card(
            replica=settings.replica,
            incarnation=uuid.uuid4().hex,
            address=address,
            identity=identity.namespace(),
            tiers=[tier.name for tier in listed],
        )
        self._publishers = [Publisher(self._index, self.card, tier, self.rules) for tier in listed]
        self.description = Description(
            pid=os.getpid(), identity=msgspec.json.encode(identity), cache=settings.cache
        )
        self.description.MergeFrom(description or Description())
        engine = EngineClient(self.description.url, settings.secret)
        self.adapters = AdapterHost(engine)
        self.verifier = self._make_verifier(engine) if arenas and self.description.url else None

    async def start(self) -> None:
        """Join the fleet. Without Redis the store works alone until Redis appears.

        A store that can call its engine first has it compute the probe. That waits for the
        engine's server, so it goes on in the background and sets `joined`.
        """
        add_ReplicaServicer_to_server(ReplicaService(self, self.settings.secret), self._server)
        await self._server.start()
        if self.disk:
            await self.disk.start()
        joining = self._background.spawn(self._join())
        if not self.verifier:
            await joining

    async def close(self) -> None:
        if self.disk:
            await self.disk.flush()
        await self._background.close()
        await self._index.withdraw(self.card)
        await self._server.stop(None)
        await self.peers.close()
        await self._index.close()
        self.adapters.close()
        if self.disk:
            self.disk.close()
        if self.audit:
            self.audit.close()

    async def restore(
        self, chain: BlockChain, computed_blocks: int = 0, handover: Handover | None = None
    ) -> Prefix:
        """Pin the longest prefix worth having, from this store's memory, its disk or a peer.

        `computed_blocks` are in the engine already. A failure only shortens the prefix.
        A `handover` fills the pages that `load` will get while later blocks still travel.
        """
        keys, label = chain.reusable(), label_of(chain.identity)
        if (mode := cache_mode(chain.identity.salt)) == "off":
            return Prefix(self.tiers.pin([]), keys, label)
        self.tiers.touch(keys)
        await self.tiers.settle(
            keys, lambda first, end: self._prefill(max(first, computed_blocks), end)
        )
        handover = handover or Handover(self.tiers)
        with self.tiers.pin(keys) as local:
            want = Want(keys, label, computed_blocks, handover, _origins(local))
            await self._fetcher.extend(want, mode == "shared" and self.rules.shares(label))
            pinned = self.tiers.pin(keys)
        origins = want.origins + _origins(pinned)  # Another request may have added to it.
        return Prefix(pinned, keys, label, origins, handover.done, want.attempted, handover.longest)

    async def load(
        self, prefix: Prefix, pages: Sequence[int], start: int = 0, end: int | None = None
    ) -> bool:
        """Copy a prefix's blocks `start` to `end` into the engine. Block i goes to `pages[i]`."""
        end, done = prefix.blocks if end is None else end, prefix.handed_over
        for first, last in ((start, min(done.start, end)), (max(done.stop, start), end)):
            if first < last:
                started, tokens = time.monotonic(), (last - first) * self.identity.block_size
                if not await self.tiers.load(prefix.pinned, pages, first, last):
                    return False
                self.meter.loads.observe((tokens,), time.monotonic() - started)
        if end > start:
            self.tiers.promote(prefix.keys[:end], prefix.label)
        return True

    async def save(self, chain: BlockChain, blocks: int, pages: Sequence[int]) -> None:
        """Store and publish a chain's first `blocks`. Keep their `pages` intact until this ends."""
        if self.tiers.all and cache_mode(chain.identity.salt) != "off":
            await self.tiers.save(chain.keys[:blocks], label_of(chain.identity), pages)
            self.activity.changed.fire()

    def first_token(self, progress: Progress, chain: BlockChain | None, now: float) -> None:
        self.activity.first_token(progress, now)
        if self.audit and chain is not None:
            self.audit.hit(progress, chain)

    def inspect(
        self, progress: Progress, prompt: Sample, pages: Sequence[int]
    ) -> Coroutine[Any, Any, None] | None:
        """Call this when a text prompt's prefill has ended. It is how hits are verified.

        If it returns work, keep the prompt's `pages` intact until that has run.
        """
        return self.verifier.inspect(progress, prompt, pages) if self.verifier else None

    def configure(self, policy: Policy) -> asyncio.Task[None]:
        """Obey from now on. The task ends when what the policy purges has been erased."""
        held = self.rules.policy
        if policy.lineage == held.lineage and policy.version < held.version:
            policy = held  # It was overtaken on the way.
        # A gateway's salts carry no epoch, so their blocks go when the fleet's changes.
        epoch = held.fleet_epoch or (self.disk.fleet_epoch if self.disk else 0)
        everything = 0 < epoch != policy.fleet_epoch
        self.rules.follow(policy)
        block_bytes = sum(self.ranks.part_bytes)
        for tier in self.tiers.all:
            tier.pool.quotas = {owner: size // block_bytes for owner, size in policy.quotas.items()}
            tier.pool.retire(set(policy.retired_adapters))
        for publisher in self._publishers:
            publisher.wake()
        if self.verifier:
            self.verifier.forget_purged()
        self.activity.changed.fire()

        def doomed(label: Label) -> bool:
            return self.rules.is_purged(label) or (everything and label.owner.startswith(GATEWAY))

        async def erase(earlier: asyncio.Task[None] | None) -> None:
            await self.tiers.erase(doomed)
            if earlier:
                await asyncio.wait([earlier])
            if self.disk:
                await self.disk.confirm(policy.fleet_epoch)

        # Looking for doomed blocks takes time in proportion to all of them.
        if not self._erasing or _epochs(held) != _epochs(policy):
            self._erasing = self._background.spawn(erase(self._erasing))
        return self._erasing

    def costs(self) -> CostModel:
        per_block, overhead = self.peers.typical_speed()
        fetch = per_block / self.identity.block_size
        return dataclasses.replace(self.meter.costs(), fetch=fetch, fetch_overhead=overhead)

    def status(self) -> Status:
        costs = self.costs()
        return Status(
            tiers=[
                Status.Tier(name=t.name, evicted=t.pool.evicted, **t.pool.counts()._asdict())
                for t in self.tiers.all
            ],
            block_bytes=sum(self.ranks.part_bytes),
            costs=Costs(**dataclasses.asdict(costs)),
            queue=self.activity.queue(costs),
            decoding=self.activity.decoding,
            kv_tokens=self.activity.kv_tokens,
            running_tokens=self.activity.running_tokens,
            resident_adapters=self.activity.resident_adapters,
            peers=len(self.peers),
            transports=self.peers.transports(),
            links=self.peers.links(),
            slow_transport=self.peers.slow_transport(),
            disk_read=self.disk.link.rates()[0] / self.identity.block_size if self.disk else 0,
            set_aside=self._reads.set_aside,
            counters=self.counters,
            adapters=self.adapters.loaded,
            policy=revision(self.rules.policy.lineage, self.rules.policy.version),
            not_sharing=self.rules.not_sharing,
            mismatches=self.verifier.unanswered() if self.verifier else [],
        )

    def _prefill(self, first: int, end: int) -> float:
        size = self.identity.block_size
        return self.meter.costs().prefill(max(first, end) * size, first * size)

    def _open_disk(self) -> Disk | None:
        if not (folder := claim_folder(self.settings, self.identity, self.ranks.part_bytes)):
            return None
        disk = Disk(folder, self.tiers, self.ranks, self._reads, self._background, self.counters)
        self.tiers.back_with(disk)
        return disk

    async def _publish(self, publisher: Publisher) -> None:
        if self.disk and publisher.tier is self.disk.tier:
            await self.disk.confirmed.wait()
        await publisher.run()

    def _make_verifier(self, engine: EngineClient) -> Verifier:
        return Verifier(
            engine=engine,
            ranks=self.ranks,
            rules=self.rules,
            meter=self.meter,
            activity=self.activity,
            counters=self.counters,
            background=self._background,
            base=Sample([], self.description.model, self.identity),
            replica=self.card.replica,
            share=self.settings.verify_share,
        )

    async def _join(self) -> None:
        if self.verifier:
            try:
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self.verifier.compute_probe()
            except (EngineRefusedError, TimeoutError) as error:
                log.warning("Joining unverified, as the engine computed no probe: %r", error)
        await self._beat()
        await self.peers.connected()
        self._count_votes()
        self._background.spawn(self._keep_beating())
        for publisher in self._publishers:
            self._background.spawn(self._publish(publisher))
        if self.disk:
            self.disk.expect_policy()
        self.joined.set()

    def _count_votes(self) -> None:
        against = ", ".join(self.peers.outvoting())
        self.rules.outvoted = against and f"its probe disagrees with {against}"

    async def _keep_beating(self) -> None:
        while True:
            await wait_for(self.beat_now, HEARTBEAT_SECONDS)
            self.beat_now.clear()
            self.counters["leases_expired"] += self.leases.expire(time.monotonic())
            await self._beat()
            self._count_votes()

    async def _beat(self) -> None:
        with contextlib.suppress(IndexUnavailableError):
            members = await self._index.members(heartbeat=self.card)
            self.peers.update([card for card in members if self._shares_with(card)])

    def _shares_with(self, card: Card) -> bool:
        own = self.card
        both_share = bool(own.tiers and card.tiers)
        return both_share and card.identity == own.identity and card.incarnation != own.incarnation


def _origins(pinned: Pinned) -> list[Origin]:
    return [Origin(run.start + len(run.slots), run.tier.name) for run in pinned.runs()]


def _epochs(policy: Policy) -> tuple[str, int, dict[str, int]]:
    return policy.lineage, policy.fleet_epoch, dict(policy.tenant_epochs)
