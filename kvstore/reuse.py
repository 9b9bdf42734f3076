"""Learning which blocks are worth their room: expected hits for each unit of time in the cache.

A history of bounded size remembers when blocks were last asked for, whether or not they are still
held. From it comes, for each kind of block, the rate of reuse at each age. Time is counted in
blocks seen, so the same code suits any rate of traffic.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Kinds = NDArray[np.uint8]

_HISTORY_PER_SLOT = 8
_MIN_HISTORY = 1 << 15
_CENSUS = 1 << 13
# A kind is how often the block was asked for, and how much was new in the last prompt that did.
_MAX_USES = 6
_NOVELTY = np.array([1 / 8, 1 / 2, 2])
_KINDS = (_MAX_USES + 1) * (len(_NOVELTY) + 1)
# Ages are in sixteenths of the capacity, on a logarithmic scale.
_UNITS_PER_CAPACITY = 16
_BUCKETS_PER_DOUBLING = 2
_BUCKETS = 26
_EDGES = 2 ** (np.arange(_BUCKETS + 1) / _BUCKETS_PER_DOUBLING) - 1
_WIDTHS = np.diff(_EDGES)
_REFIT_UNITS = 4
_MEMORY_UNITS = 2048
# Evidence, in prompts, that it takes to outweigh the assumption that older means colder.
_PRIOR_PROMPTS = 4
_PRIOR_FALL = 2 ** (-1.5 / _BUCKETS_PER_DOUBLING)
# What a kind does at one age says less of ages further off, and its first instant says nothing.
_NEARBY = 0.5 ** np.abs(np.subtract.outer(range(_BUCKETS), range(_BUCKETS)))
_NEARBY[0, 1:] = 0


class ReuseModel:
    def __init__(self, capacity: int) -> None:
        self.now = 0.0
        self._tick = _UNITS_PER_CAPACITY / max(capacity, 1)
        size = max(_HISTORY_PER_SLOT * capacity, _MIN_HISTORY)
        # One entry for each hash. A newcomer overwrites, and a check of zero means empty.
        self._check = np.zeros(size, np.uint16)
        self._kind = np.zeros(size, np.uint8)
        self._seen = np.zeros(size, np.uint32)
        self._hits = np.zeros((_KINDS, _BUCKETS))
        self._exposure = np.zeros((_KINDS, _BUCKETS))
        self._prompts = 0
        self._mean_blocks = 1.0
        self._fitted_at = 0.0
        self._density = self._fit()

    def ask(self, keys: Sequence[bytes]) -> Kinds:
        """Learn from a request for this chain. Returns the kind that each block now is."""
        self._prompts += 1
        self._mean_blocks += (len(keys) - self._mean_blocks) / min(self._prompts, 1000)
        places, checks, known = self._find(keys)
        before = self._kind[places]
        np.add.at(self._hits.reshape(-1), self._cells(places[known]), 1.0)
        # A block was used at least as often as its descendants, which mends overwritten entries.
        uses = np.maximum.accumulate((before % (_MAX_USES + 1) * known)[::-1])[::-1]
        novelty = int(
            _NOVELTY.searchsorted((len(keys) - np.count_nonzero(uses)) / self._mean_blocks)
        )
        kinds: Kinds = (np.minimum(uses + 1, _MAX_USES) + novelty * (_MAX_USES + 1)).astype(
            np.uint8
        )
        self._advance(len(keys))
        self._check[places], self._kind[places], self._seen[places] = checks, kinds, self.now
        return kinds

    def recall(self, keys: Sequence[bytes]) -> Kinds:
        """The kinds of blocks being written. Those that no prompt has held, answers, are kind 0."""
        places, checks, known = self._find(keys)
        if not known.all():
            new = places[~known]
            self._advance(len(new))
            self._check[new], self._kind[new], self._seen[new] = checks[~known], 0, self.now
        kinds: Kinds = self._kind[places]
        return kinds

    def remembered(self, keys: Sequence[bytes]) -> int:
        """Ancestors came first, so gaps in the history do not matter. A lone match is chance."""
        known = self._find(keys)[2]
        sure = np.flatnonzero(known & np.append(True, known[:-1]))
        return int(sure[-1]) + 1 if len(sure) else 0

    def worth(self, kinds: Kinds, last_used: NDArray[np.float64]) -> NDArray[np.float64]:
        """The hit density of blocks. The lowest is the one to evict."""
        age = self.now - last_used
        place = _BUCKETS_PER_DOUBLING * np.log2(1 + age)
        bucket = np.minimum(place, _BUCKETS - 2).astype(np.intp)
        younger, older = self._density[kinds, bucket], self._density[kinds, bucket + 1]
        worth: NDArray[np.float64] = younger + (older - younger) * (place - bucket)
        return worth

    def _find(
        self, keys: Sequence[bytes]
    ) -> tuple[NDArray[np.int64], NDArray[np.uint16], NDArray[np.bool_]]:
        hashes = np.fromiter(map(xxh3_64_intdigest, keys), np.uint64, len(keys)).view(np.int64)
        places, checks = (hashes >> 16) % len(self._check), (hashes | 1).astype(np.uint16)
        return places, checks, self._check[places] == checks

    def _cells(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        buckets = _EDGES[1:-1].searchsorted(int(self.now) - self._seen[places], "right")
        return self._kind[places].astype(np.int64) * _BUCKETS + buckets

    def _advance(self, blocks: int) -> None:
        self.now += blocks * self._tick
        if (elapsed := self.now - self._fitted_at) < _REFIT_UNITS:
            return
        # Places are hashes, so the first few are a fair sample of what waits to be reused.
        waiting = np.bincount(
            self._cells(np.flatnonzero(self._check[:_CENSUS])), minlength=self._hits.size
        )
        self._exposure += waiting.reshape(_KINDS, -1) * (elapsed * len(self._check) / _CENSUS)
        self._hits *= (fading := 0.5 ** (elapsed / _MEMORY_UNITS))
        self._exposure *= fading
        self._fitted_at, self._density = self.now, self._fit()

    def _fit(self) -> NDArray[np.float64]:
        """For each kind and age, the log of the best hits per time of keeping a block longer."""
        rate = self._rates()
        leaving = -np.expm1(-rate * _WIDTHS)
        hits, time = np.zeros((2, _KINDS, _BUCKETS))
        density = np.empty((_KINDS, _BUCKETS))
        for age in reversed(range(_BUCKETS)):
            # Column j is for a block of this age that is kept to the end of bucket j.
            leaves = leaving[:, age, None]
            hits[:, age:] = leaves + (1 - leaves) * hits[:, age:]
            time[:, age:] = leaves / rate[:, age, None] + (1 - leaves) * time[:, age:]
            density[:, age] = (hits[:, age:] / time[:, age:]).max(axis=1)
        return np.log(density)

    def _rates(self) -> NDArray[np.float64]:
        """Hits per unit of time. Where evidence is thin, a kind follows the trend of all."""
        prior = _PRIOR_PROMPTS * self._mean_blocks
        overall, expected = np.empty(_BUCKETS), 0.01
        totals = zip(self._hits.sum(0).tolist(), self._exposure.sum(0).tolist(), strict=True)
        for age, (hits, exposure) in enumerate(totals):
            overall[age] = (hits + prior) / (exposure + prior / expected)
            expected = overall[age] * _PRIOR_FALL
        usual = (self._exposure * overall) @ _NEARBY
        guess = overall * (self._hits @ _NEARBY + prior) / (usual + prior)
        rates: NDArray[np.float64] = (self._hits + prior) / (self._exposure + prior / guess)
        return rates
