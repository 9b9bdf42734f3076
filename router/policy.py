"""Choosing a replica: the least waiting in all, this request's and that of those it delays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kvstore.cost import Service
from router.outlook import Outlook

R = TypeVar("R", bound=Outlook)

# A pause in an answer that is already flowing counts for this much of a wait for a first token.
_PAUSE_WEIGHT = 0.02
_SMOOTHING = 0.05


class Prediction(NamedTuple):
    ttft: float
    wait: float
    """For the prefill of other requests."""
    cached_tokens: int


@dataclass
class Average:
    """Of about the last twenty values."""

    value: float = 0.0

    def add(self, value: float) -> None:
        self.value += _SMOOTHING * (value - self.value)


class Policy:
    def __init__(self) -> None:
        self.crowd = Average()
        """Requests without a token yet, for each replica, that a new request finds."""
        self.answer_seconds = Average()
        self.adapter_seconds = Average(0.1)
        """Loading an adapter. It is a guess until loads have been seen."""

    def choose(
        self,
        options: Iterable[tuple[R, Service]],
        tokens: int,
        adapter: str,
        now: float,
        planned: Mapping[R, float],
        hot: bool,
    ) -> tuple[R, Prediction] | None:
        """`planned` is the seconds of work that held requests ahead of this one would add.

        A `hot` prefix is wanted by others too, so copying it is no loss to them.
        """
        # Work delays the crowd that is waiting, and as many again who come before it has cleared.
        delayed = 2 * self.crowd.value
        best, least = None, math.inf
        for replica, (fetch, load, prefill, cached) in options:
            if adapter and adapter not in replica.adapters:
                prefill += self.adapter_seconds.value
            # Each running sequence adds a token to the step.
            costs, running = replica.costs, replica.requests
            own = load + prefill + costs.overhead + costs.a * running
            harm = (own - load if hot else own + fetch) * delayed
            harm += prefill * running * _PAUSE_WEIGHT
            if harm + own + fetch >= least:
                continue
            wait, passed = replica.place_in_line(prefill, now)
            wait += planned.get(replica, 0.0)
            # A fetch goes on while the request waits.
            ttft = own + (wait if wait > fetch else fetch)
            if passed:
                # It waits out the step under way, and then shares its own with a longer prompt.
                ttft += costs.overhead + costs.a * replica.step_tokens
                harm += prefill * passed
            if 0 < replica.kv_tokens < (needed := replica.running_tokens + tokens):
                # Memory comes back as answers end.
                ttft += self.answer_seconds.value * (1 - replica.kv_tokens / needed)
            if ttft + harm < least:
                best, least = (replica, ttft, wait, cached), ttft + harm
        return best and (best[0], Prediction(*best[1:]))
