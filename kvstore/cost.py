"""What computing and moving KV cost, in seconds, and the fits that keep the figures current."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np


def attention_pairs(tokens: int, cached: int = 0) -> int:
    """Query-key pairs left to compute. The suffix still attends to the cached prefix."""
    return (tokens * (tokens + 1) - cached * (cached + 1)) // 2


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
        return self.a * (tokens - cached) + self.b * attention_pairs(tokens, cached)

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

    def service(self, tokens: int, local: int, remote: int = 0) -> tuple[float, int]:
        """Time to the first token on an idle replica, and the tokens that it would reuse."""
        seconds = self.overhead + self.load * local + self.prefill(tokens, local)
        gain = self.fetch_gain(local, remote)
        return (seconds - gain, remote) if gain > 0 else (seconds, local)


class LinearFit:
    """Non-negative least squares of time on some sizes, in relative error, favouring the recent."""

    _DECAY = 0.98

    def __init__(self, terms: int) -> None:
        self._lasting = np.zeros((terms, terms + 1))
        self._recent = np.zeros((terms, terms + 1))
        self._solution: list[float] | None = None

    def observe(self, sizes: tuple[float, ...], seconds: float, lasting: bool = False) -> None:
        """A `lasting` sample never fades, which keeps the terms apart under uniform traffic."""
        row = np.array((*sizes, seconds)) / max(seconds, 1e-9)
        if lasting:
            self._lasting += np.outer(row[:-1], row)
        else:
            self._recent = self._DECAY * self._recent + np.outer(row[:-1], row)
        self._solution = None

    def coefficients(self) -> list[float]:
        if self._solution is None:
            self._solution = self._solve(self._lasting + self._recent)
        return self._solution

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
        self.requests += 1
        self.hits += reused > 0
        self.tokens += tokens
        self.reused_tokens += reused
        self.work += costs.prefill(tokens)
        self.saved_work += costs.prefill(reused)

    def rates(self) -> dict[str, float]:
        return {
            "request_hit_rate": self.hits / (self.requests or 1),
            "token_reuse": self.reused_tokens / (self.tokens or 1),
            "work_saved": self.saved_work / (self.work or 1),
        }
