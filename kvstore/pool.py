"""Which block is in which slot of one tier. No I/O, no clock and no KV bytes."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
Checksums = NDArray[np.uint64]
"""One row for each block, one column for each rank."""

_NO_SLOT = -1


class BlockCounts(NamedTuple):
    free: int
    cached: int
    pinned: int


class BlockPool:
    """Reference-counted slots that hold a forest of chains.

    A block is held only with all its ancestors, so a prefix is found by binary search and
    eviction takes leaves, least recently used first. `pin` and `reserve` return slots that
    are not reused until the caller passes them to `release`.
    """

    def __init__(self, capacity: int, ranks: int = 1) -> None:
        self.capacity = capacity
        self.checksums: Checksums = np.zeros((capacity, ranks), np.uint64)
        self.on_change: Callable[[Sequence[bytes], bool], None] = lambda keys, held: None
        self._slot_of: dict[bytes, int] = {}
        self._key_at: list[bytes | None] = [None] * capacity
        self._parent = np.full(capacity, _NO_SLOT, np.int32)
        self._children = np.zeros(capacity, np.int32)
        self._references = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)
        self._holds_block = np.zeros(capacity, np.bool_)
        self._free = list(range(capacity - 1, -1, -1))
        self._pinned = 0
        self._tick = 0
        # Candidates for eviction, at most one entry a slot. They are checked when popped.
        self._leaves: list[tuple[int, int]] = []
        self._in_leaves = bytearray(capacity)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def held_keys(self) -> Iterable[bytes]:
        return self._slot_of.keys()

    def counts(self) -> BlockCounts:
        free = len(self._free)
        return BlockCounts(free, self.capacity - free - self._pinned, self._pinned)

    def match(self, keys: Sequence[bytes]) -> int:
        """How many of these consecutive keys are held. Changes nothing."""
        held = self._slot_of
        return bisect_left(keys, True, key=lambda key: key not in held)

    def pin(self, keys: Sequence[bytes]) -> Slots:
        """The slots of the leading keys that are held. This counts as a use."""
        count = self.match(keys)
        slots = np.fromiter(map(self._slot_of.__getitem__, keys), np.int64, count)
        self._pinned += count - int(np.count_nonzero(self._references[slots]))
        self._references[slots] += 1
        self._tick += 1
        self._last_used[slots] = self._tick
        return slots

    def reserve(self, count: int) -> Slots:
        """Up to `count` empty slots to write into, in order so that copies can merge."""
        self._evict(count - len(self._free))
        keep = max(len(self._free) - count, 0)
        slots = np.sort(np.array(self._free[keep:], np.int64))
        del self._free[keep:]
        self._references[slots] = 1
        self._pinned += len(slots)
        return slots

    def commit(
        self, keys: Sequence[bytes], start: int, slots: Slots, checksums: Checksums | None = None
    ) -> None:
        """Make written slots the holders of `keys[start:]`. They stay pinned.

        A slot is left empty if its block arrived by another way meanwhile, or if its
        ancestors were dropped.
        """
        end = start + len(slots)
        first = self.match(keys[:end])
        if not start <= first < end:
            return
        new_keys, slots = keys[first:end], slots[first - start :]
        parent = self._slot_of[keys[first - 1]] if first else _NO_SLOT
        for key, slot in zip(new_keys, slots.tolist(), strict=True):
            self._slot_of[key] = slot
            self._key_at[slot] = key
        if parent != _NO_SLOT:
            self._children[parent] += 1
        self._parent[slots[0]], self._parent[slots[1:]] = parent, slots[:-1]
        self._children[slots[:-1]], self._children[slots[-1]] = 1, 0
        self._holds_block[slots] = True
        self._tick += 1
        self._last_used[slots] = self._tick
        if checksums is not None:
            self.checksums[slots] = checksums[first - start :]
        self.on_change(new_keys, True)

    def release(self, slots: Slots) -> None:
        self._references[slots] -= 1
        idle = slots[self._references[slots] == 0]
        self._pinned -= len(idle)
        full = self._holds_block[idle]
        self._free += idle[~full][::-1].tolist()
        for slot in idle[full & (self._children[idle] == 0)].tolist():
            self._offer_leaf(slot)

    def insert(self, keys: Sequence[bytes]) -> None:
        """Record a use of a chain, for a pool that only mirrors or models a cache."""
        held = self.pin(keys)
        new = self.reserve(len(keys) - len(held))
        self.commit(keys, len(held), new)
        self.release(np.concatenate((held, new)))

    def drop(self, keys: Iterable[bytes]) -> None:
        """Forget these blocks and their descendants. Pinned slots come back when released."""
        # The spare last entry stands for "no parent", which is index -1.
        doomed = np.zeros(self.capacity + 1, np.bool_)
        doomed[[self._slot_of[key] for key in keys if key in self._slot_of]] = True
        ancestor = np.append(np.where(self._holds_block, self._parent, _NO_SLOT), _NO_SLOT)
        while (ancestor != _NO_SLOT).any():
            doomed |= doomed[ancestor]
            ancestor = ancestor[ancestor]
        self.on_change([self._forget(slot) for slot in np.flatnonzero(doomed).tolist()], False)

    def check(self) -> None:
        """Raise AssertionError unless the invariants hold. Slow: for tests."""
        pinned, full = self._references > 0, self._holds_block
        assert (self._references >= 0).all()
        assert sorted(self._free) == np.flatnonzero(~pinned & ~full).tolist()
        assert self.counts() == ((~pinned & ~full).sum(), (~pinned & full).sum(), pinned.sum())
        assert sorted(self._slot_of.values()) == np.flatnonzero(full).tolist()
        assert all(self._key_at[slot] == key for key, slot in self._slot_of.items())
        parents = self._parent[full & (self._parent != _NO_SLOT)]
        assert full[parents].all()
        assert (np.bincount(parents, minlength=self.capacity) == self._children)[full].all()
        evictable = np.flatnonzero(full & ~pinned & (self._children == 0))
        assert set(evictable.tolist()) <= {slot for _, slot in self._leaves}

    def _evict(self, count: int) -> None:
        evicted: list[bytes] = []
        while len(evicted) < count and self._leaves:
            last_used, slot = heapq.heappop(self._leaves)
            self._in_leaves[slot] = False
            if self._key_at[slot] is None or self._references[slot] or self._children[slot]:
                continue
            if last_used == self._last_used.item(slot):
                evicted.append(self._forget(slot))
            else:
                self._offer_leaf(slot)
        if evicted:
            self.on_change(evicted, False)

    def _forget(self, slot: int) -> bytes:
        key, self._key_at[slot] = self._key_at[slot], None
        assert key is not None
        del self._slot_of[key]
        self._holds_block[slot] = False
        if not self._references[slot]:
            self._free.append(slot)
        if (parent := self._parent.item(slot)) != _NO_SLOT:
            self._children[parent] -= 1
            if not self._children[parent]:
                self._offer_leaf(parent)
        return key

    def _offer_leaf(self, slot: int) -> None:
        if not self._in_leaves[slot]:
            self._in_leaves[slot] = True
            heapq.heappush(self._leaves, (self._last_used.item(slot), slot))
