"""Comparing two computations of the same KV without keeping or moving either.

A sketch is a random projection of each layer's values, which preserves distances to within
about a tenth. Each row also carries the relative error that is honest noise for its layer.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvstore.pool import Slots

_WIDTH = 256
_PAGES_AT_ONCE = 64
# Set from benchmarks/verification.py, in units of the dtype's epsilon.
_FLOAT32_FLOOR = 2e-5
_FIRST_LAYER = 0.25
_PER_ROOT_DEPTH = 2.0


class KVLayer(NamedTuple):
    depth: int
    """How many decoder layers come before it."""
    pages: torch.Tensor
    """In the dtype that its values really have. The first dimension is the page."""
    compute_dtype: torch.dtype


def tolerance(layer: KVLayer) -> float:
    """Batching and chunking change the order of sums, and the rounding grows with depth."""
    computed = max(torch.finfo(layer.compute_dtype).eps, _FLOAT32_FLOOR)
    noise = computed * (_FIRST_LAYER + _PER_ROOT_DEPTH * math.sqrt(layer.depth))
    # Storing in a coarser type turns small differences into rare, whole steps.
    stored = torch.finfo(layer.pages.dtype).eps
    return max(noise, math.sqrt(noise * stored)) if stored > computed else noise


def sketch(layers: Sequence[KVLayer], pages: Slots) -> bytes:
    rows = []
    for layer in layers:
        device = layer.pages.device
        size = layer.pages[0].numel()
        within, across = _signs(size).to(device), _signs(len(pages)).to(device)
        total = torch.zeros(size, device=device)
        for first in range(0, len(pages), _PAGES_AT_ONCE):
            part = slice(first, first + _PAGES_AT_ONCE)
            values = layer.pages[torch.tensor(pages[part], device=device)].flatten(1).float()
            total += (values * across[part, None]).sum(0)
        padded = torch.nn.functional.pad(total * within, (0, -size % _WIDTH))
        folded = padded.view(-1, _WIDTH).sum(0)
        rows.append(torch.cat((folded.new_tensor([tolerance(layer)]), folded)))
    return torch.stack(rows).cpu().numpy().tobytes() if rows else b""


def errors(served: bytes, recomputed: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's relative error, and its tolerance."""
    one, other = (
        np.frombuffer(s, np.float32).reshape(-1, 1 + _WIDTH) for s in (served, recomputed)
    )
    distance = np.linalg.norm(one[:, 1:] - other[:, 1:], axis=1)
    relative = distance / np.maximum(np.linalg.norm(other[:, 1:], axis=1), 1e-30)
    return np.nan_to_num(relative, nan=np.inf), other[:, 0]


def excess(served: bytes, recomputed: bytes) -> float:
    """The worst layer's error as a multiple of its tolerance. Above 1, the two differ."""
    if served == recomputed:
        return 0.0
    if len(served) != len(recomputed):
        return math.inf
    relative, allowed = errors(served, recomputed)
    return float((relative / allowed).max())


@functools.lru_cache(maxsize=8)
def _signs(count: int) -> torch.Tensor:
    # The legacy generator, as its stream is the same in every version of NumPy.
    return torch.from_numpy(np.random.RandomState(count).choice([-1.0, 1.0], count)).float()
