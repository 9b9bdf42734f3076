"""A simulated replica's host and disk tiers, with time in place of bytes."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.clock import Clock
from kvmesh.simulate.profile import Profile
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel
from kvstore.pool import BlockPool, Label

Cache = TypeVar("Cache", LruCache, BlockPool)
Done = Callable[[int], None]
"""Takes the number of blocks that came from a peer."""


class _Store(Generic[Cache]):
    def __init__(
        self, host: Cache, disk: Cache, block_size: int, profile: Profile, clock: Clock
    ) -> None:
        self.host: Cache = host
        self.disk: Cache = disk
        self.peers: Sequence[SharedStore] = ()
        self._block_size, self._profile, self._clock = block_size, profile, clock
        self._receiving_until = 0.0

    def match(self, keys: Sequence[bytes]) -> int:
        return max(self.host.match(keys), self.disk.match(keys))


class LocalStore(_Store[LruCache]):
    """LRU, and no peers: what the other routers have behind them."""

    def restore(self, request: Request, in_engine: int, costs: CostModel, done: Done) -> None:
        keys, size = request.keys[: self.host.capacity], self._block_size
        stored, on_disk = self.host.match(keys), self.disk.match(keys)
        self.host.insert(keys[:stored])
        self.disk.insert(keys[:on_disk])
        local = max(in_engine, stored)
        seconds = self._profile.disk_read * size * (on_disk - stored)
        if on_disk <= local or seconds >= costs.prefill(on_disk * size, local * size):
            return done(0)
        self._receiving_until = max(self._receiving_until, self._clock.now) + seconds
        self._clock.at(self._receiving_until, self.host.insert, keys[:on_disk])
        return self._clock.at(self._receiving_until, done, 0)

    def save(self, request: Request, blocks: int) -> None:
        for cache in (self.host, self.disk):
            if cache.capacity:
                cache.insert(request.keys[: min(blocks, cache.capacity)])


class SharedStore(_Store[BlockPool]):
    """kvmesh's own pools, used as `Directory.restore` and `Directory.save` use them."""

    def __init__(
        self, host: BlockPool, disk: BlockPool, block_size: int, profile: Profile, clock: Clock
    ) -> None:
        super().__init__(host, disk, block_size, profile, clock)
        self._pools = [pool for pool in (host, disk) if pool.capacity]
        self._sending_until = 0.0
        self._fetching: dict[bytes, float] = {}
        """When each fetch under way ends, by the first key that it adds."""

    def restore(self, request: Request, in_engine: int, costs: CostModel, done: Done) -> None:
        for pool in self._pools:
            pool.touch(request.keys)
        self._extend(request, in_engine, costs, done)

    def save(self, request: Request, blocks: int) -> None:
        for pool in self._pools:
            pool.write(request.keys[:blocks], Label(request.tenant, adapter=request.adapter))

    def _extend(self, request: Request, in_engine: int, costs: CostModel, done: Done) -> None:
        keys, size = request.keys[: self.host.capacity], self._block_size
        stored = self.host.match(keys)
        if (local := max(stored, in_engine)) >= len(keys):
            return done(0)
        if (ends := self._fetching.get(keys[stored])) is not None:
            return self._clock.at(ends, self._extend, request, in_engine, costs, done)
        best, most = None, 0.0
        for owner in (self, *self.peers):
            for blocks in [pool.match(keys) for pool in owner._pools if keys[local] in pool]:
                from_disk = max(blocks - max(owner.host.match(keys), stored), 0)
                seconds = self._seconds(owner, blocks - stored, from_disk)
                spent = seconds + costs.fetch_overhead + costs.load * size * (blocks - local)
                if (gain := costs.prefill(blocks * size, local * size) - spent) > most:
                    best, most = (owner, keys[:blocks], seconds), gain
        if best is None:
            return done(0)
        from_peer = 0 if best[0] is self else len(best[1]) - local
        return self._fetch(request, *best, lambda: done(from_peer))

    def _seconds(self, owner: "SharedStore", blocks: int, from_disk: int) -> float:
        profile = self._profile
        link = 0.0 if owner is self else profile.fetch
        return self._block_size * (link * blocks + profile.disk_read * from_disk)

    def _fetch(
        self,
        request: Request,
        owner: "SharedStore",
        keys: Sequence[bytes],
        seconds: float,
        then: Callable[[], None],
    ) -> None:
        if owner is not self:
            for pool in owner._pools:
                pool.lend(keys)
        leased, kept = owner.host.pin(keys), self.host.pin(keys)
        # Transfers take turns on the reader's link and on the owner's.
        end = max(self._clock.now, self._receiving_until, owner._sending_until) + seconds
        self._receiving_until = owner._sending_until = end
        self._fetching[keys[len(kept)]] = end = end + self._profile.fetch_overhead

        def arrive() -> None:
            del self._fetching[keys[len(kept)]]
            self.save(request, len(keys))
            self.host.warm(keys)
            owner.host.release(leased)
            self.host.release(kept)
            then()

        self._clock.at(end, arrive)
