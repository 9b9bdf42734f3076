from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report beside the chosen token."""
    ignore_eos: bool = False


class Token(NamedTuple):
    id: int
    logprob: float | None
    alternatives: list[tuple[int, float]]


class Sampler:
    """One sequence's. It has its own generator, so a seed holds whatever else is in the batch."""

    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        self._random = torch.Generator(device)
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed % 2**64)

    def sample(self, logits: torch.Tensor) -> Token:
        logits = logits.float().nan_to_num()
        token = self._choose(self._adjusted(logits))
        self._counts[token] += 1
        if self._sampling.logprobs is None:
            return Token(token, None, [])
        # The model's own, before temperature and penalties.
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(self._sampling.logprobs, len(logprobs)))
        alternatives = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return Token(token, logprobs[token].item(), alternatives)

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                shifts[token] = shifts.get(token, 0.0) - penalty
        if not shifts:
            return logits
        tokens = torch.tensor(list(shifts), device=logits.device)
        return logits.index_add(0, tokens, logits.new_tensor(list(shifts.values())))

    def _choose(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        weights = ((logits - logits.max()) / sampling.temperature).softmax(-1)
        if sampling.top_p < 1 or sampling.top_k > 0:
            top_k = min(sampling.top_k, len(weights)) if sampling.top_k > 0 else len(weights)
            ranked, tokens = weights.topk(top_k)
            beyond = ranked.cumsum(-1) - ranked >= sampling.top_p * ranked.sum()
            beyond[0] = False
            weights = torch.zeros_like(weights).scatter_(0, tokens, ranked.masked_fill(beyond, 0))
        return int(torch.multinomial(weights, 1, generator=self._random))
