"""Whose slots are whose, and which of a pool's leaves goes next."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.reuse import ReuseModel

Slots = NDArray[np.int64]

# Ranking a sample keeps the time flat however many leaves there are.
_SAMPLE = 256
_OWN_SAMPLE = 32
_VICTIMS_SHARE = 1 / 32
_HOT_SECONDS = 300.0
# Worth is a logarithm, so this puts lent blocks below all others and keeps their order.
_LENT_DISCOUNT = 1000.0
_ABSENT = -1
_NO_LIMIT = 1 << 62


class Label(NamedTuple):
    """Whose a block is. It is the same along a chain."""

    owner: str = ""
    fleet_epoch: int = 0
    tenant_epoch: int = 0
    adapter: str = ""


NO_LABEL = Label()


class _Owner(list[int]):
    """An owner's evictable leaves. It exists only while the owner has slots."""

    __slots__ = ("slots",)

    def __init__(self) -> None:
        self.slots = 0


class Evictor:
    """Retired adapters' blocks go first, then those that a peer took over, then the least worth.

    A block is hot for five minutes after it is reused, here or by a peer. Another owner may take
    hot blocks only until it has as many slots as theirs does.
    """

    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.labels = [NO_LABEL] * capacity
        self.last_used = np.zeros(capacity)
        self._clock = clock
        self._model = ReuseModel(capacity)
        self.kinds = np.zeros(capacity, np.uint8)
        self.hot_until = np.full(capacity, -np.inf, np.float32)
        self._lent = np.zeros(capacity, np.bool_)
        self._retired: set[str] = set()
        self._owners: dict[str, _Owner] = {}
        self._leaves: list[int] = []
        self._place, self._own_place = (array("i", [_ABSENT]) * capacity for _ in range(2))
        self._retired_leaves: dict[int, None] = {}
        self._random = np.random.default_rng(0)

    def usage(self) -> dict[str, int]:
        return {name: owner.slots for name, owner in self._owners.items()}

    def slots_of(self, owner: str) -> int:
        return self._owners[owner].slots if owner in self._owners else 0

    def remembered(self, keys: Sequence[bytes]) -> int:
        return self._model.remembered(keys)

    def leaves(self) -> Sequence[int]:
        return self._leaves

    def charge(self, slots: list[int], label: Label) -> None:
        if slots:
            self._owners.setdefault(label.owner, _Owner()).slots += len(slots)
        for slot in slots:
            self.labels[slot] = label

    def refund(self, slots: list[int]) -> None:
        labels, owners = self.labels, self._owners
        for slot in slots:
            name, labels[slot] = labels[slot].owner, NO_LABEL
            owner = owners[name]
            owner.slots -= 1
            if not owner.slots:
                del owners[name]

    def asked(self, keys: Sequence[bytes], held: Slots) -> None:
        self.kinds[held] = self._model.ask(keys)[: len(held)]
        self.last_used[held] = self._model.now
        self.warm(held)
        self._lent[held] = False

    def written(self, keys: Sequence[bytes], slots: Slots) -> None:
        self.kinds[slots] = self._model.recall(keys)
        self.last_used[slots] = self._model.now
        self.hot_until[slots] = -np.inf
        self._lent[slots] = False

    def lent(self, slots: Slots) -> None:
        self.warm(slots)
        self._lent[slots] = True

    def warm(self, slots: Slots) -> None:
        self.hot_until[slots] = self._clock() + _HOT_SECONDS

    def retire(self, adapters: set[str]) -> None:
        self._retired = set(adapters)
        self._retired_leaves = {
            slot: None for slot in self._leaves if self.labels[slot].adapter in adapters
        }

    def add_leaf(self, slot: int) -> None:
        label = self.labels[slot]
        for leaves, place in self._lists(label):
            place[slot] = len(leaves)
            leaves.append(slot)
        if label.adapter in self._retired:
            self._retired_leaves[slot] = None

    def discard_leaf(self, slot: int) -> None:
        if self._place[slot] == _ABSENT:
            return
        for leaves, place in self._lists(self.labels[slot]):
            if (last := leaves.pop()) != slot:
                leaves[place[slot]], place[last] = last, place[slot]
            place[slot] = _ABSENT
        self._retired_leaves.pop(slot, None)

    def victims(self, owner: str, own_only: bool, free: Sized) -> Iterator[tuple[int, int]]:
        """Leaves to evict for `owner`, each with the most blocks to take from there up.

        The caller discards each before taking the next. The `free` slots are about to be its own.
        """
        while leaves := self._owners.get(owner) if own_only else self._leaves:
            if self._retired_leaves and not own_only:
                yield self._retired_leaves.popitem()[0], _NO_LIMIT
                continue
            ranked, taken = self._rank(leaves, owner), 0
            for slot in ranked:
                if self._place[slot] != _ABSENT and (most := self._may_take(slot, owner, free)):
                    yield slot, most
                    if (taken := taken + 1) > len(ranked) * _VICTIMS_SHARE:
                        break
            if not taken:
                return

    def _lists(self, label: Label) -> tuple[tuple[list[int], "array[int]"], ...]:
        return (self._leaves, self._place), (self._owners[label.owner], self._own_place)

    def _may_take(self, slot: int, owner: str, free: Sized) -> int:
        holder = self.labels[slot].owner
        if holder == owner or self.hot_until[slot] < self._clock():
            return _NO_LIMIT
        return max(self.slots_of(holder) - self.slots_of(owner) - len(free) + 1, 0) // 2

    def _rank(self, leaves: list[int], owner: str) -> list[int]:
        """Some of these leaves, the least worth first."""
        sample = self._sample(leaves, _SAMPLE)
        if len(leaves) > _SAMPLE and len(self._owners) > 1:
            # An owner with a few long chains would otherwise seldom meet its own.
            sample += self._sample(self._owners.get(owner, []), _OWN_SAMPLE)
        slots = np.array(sample)
        worth = self._model.worth(self.kinds[slots], self.last_used[slots])
        worth -= _LENT_DISCOUNT * self._lent[slots]
        if self._retired_leaves:
            worth[[slot in self._retired_leaves for slot in sample]] = -np.inf
        ranked: list[int] = slots[worth.argsort(kind="stable")].tolist()
        return ranked

    def _sample(self, leaves: list[int], size: int) -> list[int]:
        if len(leaves) <= size:
            return list(leaves)
        return [leaves[place] for place in self._random.integers(len(leaves), size=size).tolist()]
