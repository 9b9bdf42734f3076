"""Attention over the engine's pages, for many sequences packed into one row of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kvstore.lora import Lora

NAME = "kvmesh"

Attend = Callable[..., torch.Tensor]


@dataclass
class Segment:
    """One sequence's share of a step. Its KV lies in one piece, from token `base` of the cache."""

    base: int
    start: int
    tokens: list[int]
    lora: Lora | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """`keys` and `values` are `[layer, token, head, dimension]`."""

    def __init__(self, segments: list[Segment], keys: torch.Tensor, values: torch.Tensor) -> None:
        self._segments, self._keys, self._values = segments, keys, values
        places = [s.base + position for s in segments for position in range(s.start, s.end)]
        self._places = torch.tensor(places, device=keys.device)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None = None,
        **_: object,
    ) -> torch.Tensor:
        keys, values = self._keys[layer], self._values[layer]
        keys[self._places] = key[0].transpose(0, 1).to(keys.dtype)
        values[self._places] = value[0].transpose(0, 1).to(values.dtype)
        queries = query.split([len(segment.tokens) for segment in self._segments], dim=2)
        outputs = []
        for segment, mask, own in zip(self._segments, self._masks, queries, strict=True):
            seen = slice(segment.base, segment.base + segment.end)
            output = scaled_dot_product_attention(
                own,
                keys[None, seen].transpose(1, 2),
                values[None, seen].transpose(1, 2),
                attn_mask=mask,
                is_causal=segment.start == 0,
                scale=scaling,
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    @cached_property
    def _masks(self) -> list[torch.Tensor | None]:
        return [self._mask(segment) for segment in self._segments]

    def _mask(self, segment: Segment) -> torch.Tensor | None:
        count = len(segment.tokens)
        if count == 1 or segment.start == 0:
            return None
        if self._keys.is_cuda:
            return causal_lower_right(count, segment.end)  # Lets flash attention run.
        return self._keys.new_full((count, segment.end), -torch.inf).triu_(segment.start + 1)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    kvmesh_attend: Attend,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    options.setdefault("is_causal", getattr(module, "is_causal", True))
    return kvmesh_attend(module.layer_idx, query, key, value, mask=attention_mask, **options), None


AttentionInterface.register(NAME, _attention)
