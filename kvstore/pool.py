"""Which block is in which slot of one tier. No I/O and no KV bytes."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.eviction import NO_LABEL, Evictor, Label, Slots

__all__ = ["BlockCounts", "BlockPool", "Checksums", "Label", "Slots", "leading"]

Checksums = NDArray[np.uint64]
"""One row for each block, one column for each rank."""

_NO_SLOT = -1


class BlockCounts(NamedTuple):
    free: int
    cached: int
    pinned: int


def leading(keys: Sequence[bytes], held: Container[bytes]) -> int:
    """How many of a chain's keys are in a set that holds a block only with its ancestors."""
    if not keys or keys[0] not in held:
        return 0
    return bisect_left(keys, True, key=lambda key: key not in held)


class BlockPool:
    """Reference-counted slots that hold a forest of chains.

    A block is held only with all its ancestors, so a prefix is found by binary search and
    eviction takes leaves. `pin`, `reserve` and `drop_where` return slots that are not reused
    until the caller passes them to `release`.
    """

    def __init__(
        self, capacity: int, ranks: int = 1, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.capacity = capacity
        self.checksums: Checksums = np.zeros((capacity, ranks), np.uint64)
        self.on_change: Callable[[Sequence[bytes], bool], None] = lambda keys, held: None
        self.on_loss: Callable[[str, Sequence[bytes], Label], None] | None = None
        """Told of blocks that are "evicted" to make room, or "dropped" as purged or unsound."""
        self.evicted = 0
        self.quotas: dict[str, int] = {}
        """The most slots that each of these owners may have."""
        self._slot_of: dict[bytes, int] = {}
        self._key_at = [b""] * capacity
        self._parent = np.full(capacity, _NO_SLOT, np.int32)
        self._children = np.zeros(capacity, np.int32)
        self._references = np.zeros(capacity, np.int32)
        self._holds_block = np.zeros(capacity, np.bool_)
        self._free = list(range(capacity - 1, -1, -1))
        self._pinned = 0
        self._evictor = Evictor(capacity, clock)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def held_keys(self) -> Iterable[bytes]:
        return self._slot_of.keys()

    def counts(self) -> BlockCounts:
        free = len(self._free)
        return BlockCounts(free, self.capacity - free - self._pinned, self._pinned)

    def usage(self) -> dict[str, int]:
        """Slots by owner, with those being written and those dropped but not yet released."""
        return self._evictor.usage()

    def label_of(self, key: bytes) -> Label | None:
        return self._evictor.labels[self._slot_of[key]] if key in self._slot_of else None

    def references(self, slots: Slots) -> NDArray[np.int32]:
        return self._references[slots]

    def match(self, keys: Sequence[bytes]) -> int:
        """How many of these consecutive keys are held. Changes nothing."""
        return leading(keys, self._slot_of)

    def remembered(self, keys: Sequence[bytes]) -> int:
        """About how many of these keys were asked for or written lately, held or not."""
        return self._evictor.remembered(keys)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Tell eviction that a request asks for this chain, held or not. Once for each request."""
        if keys:
            held = self.pin(keys)
            self._evictor.asked(keys, held)
            self.release(held)

    def lend(self, keys: Sequence[bytes]) -> None:
        """A peer has taken a copy. This one goes first, unless it is asked for here again."""
        held = self.pin(keys)
        self._evictor.lent(held)
        self.release(held)

    def warm(self, keys: Sequence[bytes]) -> None:
        """These came from a peer, so they have been reused, though not here."""
        held = self.pin(keys)
        self._evictor.warm(held)
        self.release(held)

    def pin(self, keys: Sequence[bytes]) -> Slots:
        """The slots of the leading keys that are held."""
        count = self.match(keys)
        slots = np.fromiter(map(self._slot_of.__getitem__, keys), np.int64, count)
        if count:
            self._evictor.discard_leaf(slots.item(-1))
            self._reference(slots)
        return slots

    def reserve(self, count: int, label: Label = NO_LABEL) -> Slots:
        """Up to `count` empty slots to write into, in order so that copies can merge."""
        if count > 0 and (quota := self.quotas.get(label.owner)) is not None:
            count = min(count, quota)
            self._evict(self._evictor.slots_of(label.owner) + count - quota, label.owner, True)
            count = min(count, quota - self._evictor.slots_of(label.owner))
        self._evict(count - len(self._free), label.owner, False)
        keep = max(len(self._free) - count, 0)
        taken = sorted(self._free[keep:])
        del self._free[keep:]
        self._evictor.charge(taken, label)
        slots = np.array(taken, np.int64)
        self._references[slots] = 1
        self._pinned += len(slots)
        return slots

    def commit(
        self,
        keys: Sequence[bytes],
        start: int,
        slots: Slots,
        checksums: Checksums | None = None,
        label: Label = NO_LABEL,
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
        numbers = slots.tolist()
        for key, slot in zip(new_keys, numbers, strict=True):
            self._slot_of[key] = slot
            self._key_at[slot] = key
        if self._evictor.labels[numbers[0]] != label:
            self._evictor.refund(numbers)
            self._evictor.charge(numbers, label)
        if (parent := self._slot_of[keys[first - 1]] if first else _NO_SLOT) != _NO_SLOT:
            self._children[parent] += 1
            self._evictor.discard_leaf(parent)
        self._parent[slots[0]], self._parent[slots[1:]] = parent, slots[:-1]
        self._children[slots[:-1]], self._children[slots[-1]] = 1, 0
        self._holds_block[slots] = True
        self._evictor.written(new_keys, slots)
        if checksums is not None:
            self.checksums[slots] = checksums[first - start :]
        self.on_change(new_keys, True)

    def release(self, slots: Slots) -> None:
        if not len(slots):
            return
        self._references[slots] = left = self._references[slots] - 1
        idle = slots[left == 0]
        self._pinned -= len(idle)
        full = self._holds_block[idle]
        self._give_back(idle[~full][::-1].tolist())
        for slot in idle[full & (self._children[idle] == 0)].tolist():
            self._evictor.add_leaf(slot)

    def write(self, keys: Sequence[bytes], label: Label = NO_LABEL) -> None:
        """Hold as much of a chain as fits, for a pool that only models a cache."""
        if self.match(keys) < len(keys):
            held = self.pin(keys)
            new = self.reserve(len(keys) - len(held), label)
            self.commit(keys, len(held), new, label=label)
            self.release(np.concatenate((held, new)))

    def insert(self, keys: Sequence[bytes], label: Label = NO_LABEL) -> None:
        """A request's whole effect on such a pool."""
        self.touch(keys)
        self.write(keys, label)

    def retire(self, adapters: set[str]) -> None:
        """Evict these adapters' blocks before any others. This replaces the last set."""
        self._evictor.retire(adapters)

    def drop(self, keys: Iterable[bytes]) -> None:
        """Forget these blocks and their descendants. Pinned slots come back when released."""
        self.release(self._drop([self._slot_of[key] for key in keys if key in self._slot_of]))

    def drop_where(self, doomed: Callable[[Label], bool]) -> Slots:
        """Forget the blocks with such labels. Their slots are pinned once more, to be zeroed."""
        labels = self._evictor.labels
        chosen = set(filter(doomed, {labels[slot] for slot in self._slot_of.values()}))
        return self._drop([slot for slot in self._slot_of.values() if labels[slot] in chosen])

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
        assert evictable.tolist() == sorted(self._evictor.leaves())
        owners = [self._evictor.labels[slot].owner for slot in np.flatnonzero(pinned | full)]
        assert self.usage() == Counter(owners)

    def _reference(self, slots: Slots) -> None:
        before = self._references[slots]
        self._pinned += len(slots) - int(np.count_nonzero(before))
        self._references[slots] = before + 1

    def _give_back(self, slots: list[int]) -> None:
        self._evictor.refund(slots)
        self._free += slots

    def _drop(self, roots: list[int]) -> Slots:
        if not roots:
            return np.empty(0, np.int64)
        # The spare last entry stands for "no parent", which is index -1.
        doomed = np.zeros(self.capacity + 1, np.bool_)
        doomed[roots] = True
        ancestor = np.append(np.where(self._holds_block, self._parent, _NO_SLOT), _NO_SLOT)
        while (ancestor != _NO_SLOT).any():
            doomed |= doomed[ancestor]
            ancestor = ancestor[ancestor]
        slots = np.flatnonzero(doomed)
        self._reference(slots)
        for slot in slots[self._children[slots] == 0].tolist():
            self._evictor.discard_leaf(slot)
        for parent in self._parent[slots[~doomed[self._parent[slots]]]].tolist():
            self._lose_child(parent)
        self._tell_of_loss("dropped", slots.tolist())
        self.on_change(self._forget(slots.tolist()), False)
        return slots

    def _evict(self, count: int, owner: str, own_only: bool) -> None:
        if count <= 0:
            return
        evicted: list[bytes] = []
        for leaf, most in self._evictor.victims(owner, own_only, self._free):
            self._evictor.discard_leaf(leaf)
            run = self._run_above(leaf, min(most, count - len(evicted)))
            self._tell_of_loss("evicted", run[::-1])
            evicted += self._forget(run)
            self._give_back(run)
            self._lose_child(self._parent.item(run[-1]))
            if len(evicted) >= count:
                break
        if evicted:
            self.evicted += len(evicted)
            self.on_change(evicted, False)

    def _tell_of_loss(self, cause: str, slots: list[int]) -> None:
        if self.on_loss:
            for label, run in groupby(slots, self._evictor.labels.__getitem__):
                self.on_loss(cause, [self._key_at[slot] for slot in run], label)

    def _run_above(self, leaf: int, most: int) -> list[int]:
        """A leaf and the ancestors that are worth no more: of its kind, and not used since."""
        parents, children = self._parent.data, self._children.data
        references, used = self._references.data, self._evictor.last_used.data
        kinds, hot_until = self._evictor.kinds.data, self._evictor.hot_until.data
        run, slot, limit = [leaf], parents[leaf], used[leaf]
        while len(run) < most and slot != _NO_SLOT:
            if children[slot] > 1 or references[slot] or hot_until[slot] > hot_until[leaf]:
                break
            if used[slot] > limit or kinds[slot] != kinds[leaf]:
                break
            run.append(slot)
            slot = parents[slot]
        return run

    def _forget(self, slots: list[int]) -> list[bytes]:
        keys = [self._key_at[slot] for slot in slots]
        for slot, key in zip(slots, keys, strict=True):
            del self._slot_of[key]
            self._key_at[slot] = b""
        self._holds_block[slots] = False
        return keys

    def _lose_child(self, parent: int) -> None:
        if parent != _NO_SLOT:
            self._children[parent] -= 1
            if not (self._children[parent] or self._references[parent]):
                self._evictor.add_leaf(parent)
