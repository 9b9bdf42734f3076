"""Choosing a replica by predicted time to the first token."""

from collections.abc import Sequence
from typing import NamedTuple

from kvstore.cost import CostModel


class Candidate(NamedTuple):
    costs: CostModel
    queue: float
    """Seconds of prefill ahead of this request."""
    local_tokens: int = 0
    fetchable_tokens: int = 0
    decoding: int = 0


class Prediction(NamedTuple):
    ttft: float
    service: float
    """The part of `ttft` that is this request's own."""
    cached_tokens: int


def predict(candidate: Candidate, tokens: int) -> Prediction:
    costs = candidate.costs
    service, cached = costs.service(tokens, candidate.local_tokens, candidate.fetchable_tokens)
    # Each sequence that is decoding adds a token to the step.
    return Prediction(candidate.queue + service + costs.a * candidate.decoding, service, cached)


def choose(candidates: Sequence[Candidate], tokens: int) -> tuple[int, Prediction]:
    """The index of the best candidate. The delay to the sequences it is decoding counts too."""
    predictions = [predict(candidate, tokens) for candidate in candidates]
    harm = [p.ttft + c.decoding * p.service for c, p in zip(candidates, predictions, strict=True)]
    best = harm.index(min(harm))
    return best, predictions[best]
