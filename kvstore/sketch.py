"""Comparing two computations of the same KV without keeping or moving either.

A sketch is a fixed random sample of each layer's values, after the relative error that is
honest noise for that layer.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvstore.pool import Slots

_SAMPLES = 1024
# A wrong key changes nearly every value. Rounding that tips a token to another expert, or
# lands on an outlier, changes a few by a lot, so the largest differences do not count.
_COUNTED = _SAMPLES * 4 // 5
# Set from benchmarks/verification.py, in units of the dtype's epsilon.
_FIRST_LAYER, _PER_ROOT_DEPTH = 0.25, 3.0
_LEAST_EPSILON = 2e-5
# Unrelated values differ by about 1.
_MOST_TOLERATED = 0.25


class KVLayer(NamedTuple):
    depth: int
    """How many decoder layers come before it."""
    pages: torch.Tensor
    """In the dtype that its values really have. The first dimension is the page."""
    compute_dtype: torch.dtype


def tolerance(layer: KVLayer) -> float:
    """Batching and chunking change the order of sums, and the rounding grows with depth."""
    computed = max(torch.finfo(layer.compute_dtype).eps, _LEAST_EPSILON)
    noise = computed * (_FIRST_LAYER + _PER_ROOT_DEPTH * math.sqrt(layer.depth))
    # Storing in a coarser type turns small differences into rare, whole steps.
    stored = torch.finfo(layer.pages.dtype).eps
    return min(
        max(noise, math.sqrt(noise * stored)) if stored > computed else noise, _MOST_TOLERATED
    )


def sketch(layers: Sequence[KVLayer], pages: Slots) -> bytes:
    if not (layers and len(pages)):
        return b""
    rows = []
    for layer in layers:
        page, *within = _sampled_places((len(pages), *layer.pages.shape[1:]))
        places = torch.from_numpy(np.stack((pages[page], *within))).to(layer.pages.device)
        values = layer.pages[tuple(places)].float()
        rows.append(torch.cat((values.new_tensor([tolerance(layer)]), values)))
    return torch.stack(rows).cpu().numpy().tobytes()


def errors(served: bytes, recomputed: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's relative error, and its tolerance."""
    one, other = (
        np.frombuffer(s, np.float32).reshape(-1, 1 + _SAMPLES) for s in (served, recomputed)
    )
    distance, size = _trimmed_norm(one[:, 1:] - other[:, 1:]), _trimmed_norm(other[:, 1:])
    return np.nan_to_num(distance / np.maximum(size, 1e-30), nan=np.inf), other[:, 0]


def excess(served: bytes, recomputed: bytes) -> float:
    """The worst layer's error as a multiple of its tolerance. Above 1, the two differ."""
    if served == recomputed:
        return 0.0
    if len(served) != len(recomputed):
        return math.inf
    relative, allowed = errors(served, recomputed)
    return float((relative / allowed).max())


def _trimmed_norm(rows: np.ndarray) -> np.ndarray:
    norms: np.ndarray = np.linalg.norm(np.sort(np.abs(rows, dtype=float))[:, :_COUNTED], axis=1)
    return norms


@functools.lru_cache(maxsize=8)
def _sampled_places(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    # The legacy generator, as its stream is the same in every version of NumPy.
    return np.unravel_index(
        np.random.RandomState(0).randint(math.prod(shape), size=_SAMPLES), shape
    )
