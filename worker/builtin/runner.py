"""Forward passes. Everything here blocks, and runs on the engine's one compute thread."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from kvstore.cost import attention_pairs
from worker.builtin.adapters import applied
from worker.builtin.attention import Batch, Segment
from worker.builtin.model import Model
from worker.builtin.pages import KVCache
from worker.builtin.sampling import Sampler, Token

_TOUCHED_TOKENS = 8192


class Step(NamedTuple):
    sampled: list[Token | None]
    tokens: int
    pairs: int
    seconds: float


class Runner:
    def __init__(self, model: Model, cache: KVCache) -> None:
        self._network, self._cache = model.network, cache
        self.device: torch.device = model.network.device
        # Enough to keep the device busy, and no more, since decoding waits for each step.
        self.step_tokens = 2048 if self.device.type == "cuda" else 512

    @torch.inference_mode()
    def step(self, segments: list[Segment], samplers: Sequence[Sampler | None]) -> Step:
        """Compute the segments' KV, and the next token of each that has a sampler.

        The device has finished by the time this returns, so the KV can be saved.
        """
        started = time.monotonic()
        tokens = [token for segment in segments for token in segment.tokens]
        positions = [at for segment in segments for at in range(segment.start, segment.end)]
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        last = [end - 1 for end, sampler in zip(ends, samplers, strict=True) if sampler]
        adapted = [
            (segment.lora, slice(end - len(segment.tokens), end))
            for segment, end in zip(segments, ends, strict=True)
            if segment.lora
        ]
        with applied(self._network, adapted, len(tokens)):
            logits = self._network(
                input_ids=torch.tensor([tokens], device=self.device),
                position_ids=torch.tensor([positions], device=self.device),
                logits_to_keep=torch.tensor(last, dtype=torch.long, device=self.device),
                use_cache=False,
                kvmesh_attend=Batch(segments, self._cache.keys, self._cache.values).attend,
            ).logits[0]
        rows = iter(logits if len(logits) == len(last) else logits[last])
        sampled = [sampler.sample(next(rows)) if sampler else None for sampler in samplers]
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        pairs = sum(attention_pairs(segment.end, segment.start) for segment in segments)
        return Step(sampled, len(tokens), pairs, time.monotonic() - started)

    def calibrate(self, max_length: int) -> Iterator[Step]:
        """Steps that tell the fixed, per-token and attention costs apart. They warm up, too."""
        large = self.step_tokens if self.device.type == "cuda" else self.step_tokens // 4
        count = min(large, max_length // 2)
        far = min(8 * self.step_tokens, max_length) - count
        self._cache.touch(min(_TOUCHED_TOKENS, max_length))
        self.step([Segment(0, 0, [0] * 2)], [None])
        for start, length in ((0, 2), (0, count), (far, count)):
            segments = [Segment(0, start, [0] * length)]
            if self.device.type == "cuda":
                self.step(segments, [None])  # The first use of a shape loads its kernels.
            yield self.step(segments, [None])
