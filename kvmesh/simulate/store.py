"""A simulated replica's host tier: kvmesh's own pool, or a plain local cache."""

from collections.abc import Callable, Sequence

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.clock import Clock
from kvmesh.simulate.profile import Profile
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel
from kvstore.pool import BlockPool, Label


class LocalStore:
    """LRU, and no peers: what the other routers have behind them."""

    def __init__(self, capacity: int) -> None:
        self._cache = LruCache(capacity)
        self.peers: Sequence[SharedStore] = ()

    def match(self, keys: Sequence[bytes]) -> int:
        return self._cache.match(keys)

    def restore(
        self, request: Request, in_engine: int, costs: CostModel, done: Callable[[int], None]
    ) -> None:
        self._cache.insert(request.keys[: self.match(request.keys)])
        done(0)

    def save(self, request: Request, blocks: int) -> None:
        self._cache.insert(request.keys[:blocks])


class SharedStore:
    """Does what `Directory.restore` and `Directory.save` do, with time in place of bytes."""

    def __init__(self, capacity: int, block_size: int, profile: Profile, clock: Clock) -> None:
        self.pool = BlockPool(capacity, clock=clock.read)
        self.peers: Sequence[SharedStore] = ()
        self._block_size, self._profile, self._clock = block_size, profile, clock
        self._receiving_until = self._sending_until = 0.0
        self._fetching: dict[bytes, float] = {}
        """When each fetch under way ends, by the first key that it adds."""

    def match(self, keys: Sequence[bytes]) -> int:
        return self.pool.match(keys)

    def restore(
        self, request: Request, in_engine: int, costs: CostModel, done: Callable[[int], None]
    ) -> None:
        """Fetch if that pays, and then call `done` with the number of blocks fetched."""
        self.pool.touch(request.keys)
        self._extend(request, in_engine, costs, done)

    def save(self, request: Request, blocks: int) -> None:
        self.pool.write(request.keys[:blocks], Label(request.tenant, adapter=request.adapter))

    def _extend(
        self, request: Request, in_engine: int, costs: CostModel, done: Callable[[int], None]
    ) -> None:
        keys, size, clock = request.keys[: self.pool.capacity], self._block_size, self._clock
        stored = self.match(keys)
        local = max(stored, in_engine)
        if local >= len(keys) or not self.peers:
            return done(0)
        if keys[stored] in self._fetching:
            when = self._fetching[keys[stored]]
            return clock.at(when, self._extend, request, in_engine, costs, done)
        holders = [peer for peer in self.peers if keys[local] in peer.pool]
        if not holders:
            return done(0)
        owner = max(holders, key=lambda peer: peer.match(keys))
        keys = keys[: owner.match(keys)]
        if costs.fetch_gain(local * size, len(keys) * size, stored * size) <= 0:
            return done(0)
        owner.pool.lend(keys)
        leased, kept = owner.pool.pin(keys), self.pool.pin(keys)
        # Transfers take turns on the reader's link and on the owner's.
        start = max(clock.now, self._receiving_until, owner._sending_until)
        end = start + self._profile.fetch * size * (len(keys) - stored)
        self._receiving_until = owner._sending_until = end
        self._fetching[keys[stored]] = end = end + self._profile.fetch_overhead

        def arrive() -> None:
            del self._fetching[keys[stored]]
            self.save(request, len(keys))
            self.pool.warm(keys)
            owner.pool.release(leased)
            self.pool.release(kept)
            done(max(self.match(keys) - local, 0))

        return clock.at(end, arrive)
