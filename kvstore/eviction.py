"""Whose slots are whose, and which of a pool's leaves goes next."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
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
_ABSENT = -1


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

    Blocks that were reused in the last five minutes are not taken for an owner who already has
    more slots than theirs, while there is anything else to take.
    """

    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.labels = [NO_LABEL] * capacity
        self.last_used = np.zeros(capacity)
        self._clock = clock
        self._model = ReuseModel(capacity)
        self.kinds = np.zeros(capacity, np.uint8)
        self._hot_until = np.full(capacity, -np.inf, np.float32)
        self._lent = np.zeros(capacity, np.bool_)
        self._retired: set[str] = set()
        self._owners: dict[str, _Owner] = {}
        self._leaves: list[int] = []
        self._place, self._own_place = (array("i", [_ABSENT]) * capacity for _ in range(2))
        self._retired_leaves: dict[int, None] = {}
        self._lent_leaves: dict[int, None] = {}
        self._random = np.random.default_rng(0)

    def usage(self) -> dict[str, int]:
        return {name: owner.slots for name, owner in self._owners.items()}

    def slots_of(self, owner: str) -> int:
        return self._owners[owner].slots if owner in self._owners else 0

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
        self._hot_until[held] = self._clock() + _HOT_SECONDS
        self._lent[held] = False

    def written(self, keys: Sequence[bytes], slots: Slots) -> None:
        self.kinds[slots] = self._model.recall(keys)
        self.last_used[slots] = self._model.now
        self._hot_until[slots] = -np.inf
        self._lent[slots] = False

    def lent(self, slots: Slots) -> None:
        self._lent[slots] = True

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
        if self._lent[slot]:
            self._lent_leaves[slot] = None

    def discard_leaf(self, slot: int) -> None:
        if self._place[slot] == _ABSENT:
            return
        for leaves, place in self._lists(self.labels[slot]):
            if (last := leaves.pop()) != slot:
                leaves[place[slot]], place[last] = last, place[slot]
            place[slot] = _ABSENT
        self._retired_leaves.pop(slot, None)
        self._lent_leaves.pop(slot, None)

    def victims(self, owner: str, own_only: bool) -> Iterator[int]:
        """Leaves to evict for `owner`. The caller discards each before taking the next."""
        while leaves := self._owners.get(owner) if own_only else self._leaves:
            if not own_only and (first := self._retired_leaves or self._lent_leaves):
                yield first.popitem()[0]
                continue
            for slot in self._least_worth(leaves, owner):
                if self._place[slot] != _ABSENT:
                    yield slot

    def _lists(self, label: Label) -> tuple[tuple[list[int], "array[int]"], ...]:
        return (self._leaves, self._place), (self._owners[label.owner], self._own_place)

    def _least_worth(self, leaves: list[int], owner: str) -> list[int]:
        sample = self._sample(leaves, _SAMPLE)
        if len(leaves) > _SAMPLE and len(self._owners) > 1:
            # An owner with a few long chains would otherwise seldom meet its own.
            sample += self._sample(self._owners.get(owner, []), _OWN_SAMPLE)
        slots = np.array(sample)
        worth = self._model.worth(self.kinds[slots], self.last_used[slots])
        if self._retired and leaves is not self._leaves:
            worth[[slot in self._retired_leaves for slot in sample]] = -np.inf
        ranked = slots[worth.argsort(kind="stable")].tolist()
        wanted, now, own = (
            int(len(ranked) * _VICTIMS_SHARE) + 1,
            self._clock(),
            self.slots_of(owner),
        )
        chosen: list[int] = []
        for slot in ranked:
            if self._hot_until[slot] < now or self.slots_of(self.labels[slot].owner) >= own:
                chosen.append(slot)
                if len(chosen) == wanted:
                    break
        return chosen or ranked[:1]

    def _sample(self, leaves: list[int], size: int) -> list[int]:
        if len(leaves) <= size:
            return list(leaves)
        return [leaves[place] for place in self._random.integers(len(leaves), size=size).tolist()]
