"""What computing and moving KV cost, in seconds, and the fits that keep the figures current."""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np


def attention_pairs(tokens: int, cached: int = 0) -> int:
    """Query-key pairs left to compute. The suffix still attends to the cached prefix."""
    return (tokens * (tokens + 1) - cached * (cached + 1)) // 2


class Service(NamedTuple):
    """The seconds of each stage on the way to a first token."""

    fetch: float
    load: float
    prefill: float
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class CostModel:
    a: float = 0.0
    """Prefill, for each token."""
    b: float = 0.0
    """Prefill, for each query-key pair."""
    overhead: float = 0.0
    """A forward pass, however short."""
    load: float = 0.0
    """Handing a token from the store to the engine."""
    fetch: float = 0.0
    """Reading a token from a peer."""
    fetch_overhead: float = 0.0

    def prefill(self, tokens: int, cached: int = 0) -> float:
        """`C(tokens) - C(cached)`."""
        return (tokens - cached) * (self.a + self.b * (tokens + cached + 1) / 2)

    def transfer(self, tokens: int) -> float:
        return self.fetch_overhead + self.fetch * tokens if tokens > 0 else 0.0

    def fetch_gain(self, local: int, remote: int, stored: int | None = None) -> float:
        """Time saved by extending a prefix of `local` tokens to a peer's `remote`.

        A store needs a block's ancestors, so where the engine holds more than the store
        does, the transfer starts at the `stored` tokens.
        """
        if remote <= local:
            return 0.0
        moved = remote - (local if stored is None else stored)
        return self.prefill(remote, local) - self.transfer(moved) - self.load * (remote - local)

    def service(self, tokens: int, in_engine: int = 0, stored: int = 0, remote: int = 0) -> Service:
        """A prompt's cost on an idle replica, given how much of it is in each place."""
        cached = stored if stored > in_engine else in_engine
        fetch = 0.0
        if remote > cached and self.fetch_gain(cached, remote, stored) > 0:
            cached, fetch = remote, self.transfer(remote - stored)
        if cached >= tokens > 0:  # The last token is always computed.
            cached, in_engine = tokens - 1, min(in_engine, tokens - 1)
        return Service(
            fetch, self.load * (cached - in_engine), self.prefill(tokens, cached), cached
        )


class LinearFit:
    """Non-negative least squares of time on some sizes, in relative error, favouring the recent."""

    _DECAY = 0.98
    _BATCH = 256

    def __init__(self, terms: int) -> None:
        self._lasting = np.zeros((terms, terms + 1))
        self._recent = np.zeros((terms, terms + 1))
        self._new: list[tuple[float, ...]] = []
        self._solution: list[float] | None = None

    def observe(self, sizes: tuple[float, ...], seconds: float, lasting: bool = False) -> None:
        """A `lasting` sample never fades, which keeps the terms apart under uniform traffic."""
        if lasting:
            self._lasting += self._equations([(*sizes, seconds)], 1.0)
        else:
            self._new.append((*sizes, seconds))
            if len(self._new) >= self._BATCH:
                self._absorb()
        self._solution = None

    def coefficients(self) -> list[float]:
        if self._solution is None:
            self._absorb()
            self._solution = self._solve(self._lasting + self._recent)
        return self._solution

    def _absorb(self) -> None:
        new, self._new = self._new, []
        if new:
            faded = self._DECAY ** len(new) * self._recent
            self._recent = faded + self._equations(new, self._DECAY)

    @staticmethod
    def _equations(samples: list[tuple[float, ...]], decay: float) -> np.ndarray:
        rows = np.array(samples, float)
        rows /= np.maximum(rows[:, -1:], 1e-9)
        weights = decay ** np.arange(len(rows))[::-1]
        equations: np.ndarray = (rows[:, :-1].T * weights) @ rows
        return equations

    @staticmethod
    def _solve(equations: np.ndarray) -> list[float]:
        terms = len(equations)
        scale = np.sqrt(equations.diagonal()) + 1e-30
        gram = equations[:, :-1] / np.outer(scale, scale) + 1e-9 * np.eye(terms)
        target = equations[:, -1] / scale
        best = np.zeros(terms)
        # With so few terms, trying each set of non-zero ones is exact and quick.
        for size in range(terms, 0, -1):
            for used in map(list, combinations(range(terms), size)):
                trial = np.zeros(terms)
                trial[used] = np.linalg.solve(gram[used][:, used], target[used])
                if trial.min() >= 0 and trial @ target > best @ target:
                    best = trial
            if best.all():
                break
        return [float(value) for value in best / scale]


class Meter:
    """A replica's own measurements."""

    def __init__(self) -> None:
        self._steps = LinearFit(3)
        self.loads = LinearFit(1)

    def observe_step(self, tokens: int, pairs: int, seconds: float, lasting: bool = False) -> None:
        self._steps.observe((tokens, pairs, 1), seconds, lasting)

    def costs(self, link: LinearFit | None = None) -> CostModel:
        """`link` is a fit of fetch time on (tokens, 1)."""
        fetch = link.coefficients() if link else ()
        return CostModel(*self._steps.coefficients(), *self.loads.coefficients(), *fetch)


@dataclass(slots=True)
class Savings:
    """Three rates that can differ a hundredfold on the same traffic."""

    requests: int = 0
    hits: int = 0
    tokens: int = 0
    reused_tokens: int = 0
    work: float = 0.0
    saved_work: float = 0.0

    def add(self, costs: CostModel, tokens: int, reused: int) -> None:
        self.add_priced(tokens, reused, costs.prefill(tokens), costs.prefill(reused))

    def add_priced(self, tokens: int, reused: int, work: float, saved_work: float) -> None:
        self.requests += 1
        self.hits += reused > 0
        self.tokens += tokens
        self.reused_tokens += reused
        self.work += work
        self.saved_work += saved_work

    def rates(self) -> dict[str, float]:
        return {
            "request_hit_rate": self.hits / (self.requests or 1),
            "token_reuse": self.reused_tokens / (self.tokens or 1),
            "work_saved": self.saved_work / (self.work or 1),
        }
