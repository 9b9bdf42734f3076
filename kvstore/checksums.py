"""Checksums of blocks' bytes. They catch accidents; peers are trusted not to forge."""

import math
from collections.abc import Callable

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from kvstore.pool import Slots

Checksummer = Callable[[torch.Tensor, Slots], NDArray[np.uint64]]

_ROW_WORDS = 512
# The multipliers of SplitMix64, as signed words.
_MIX = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def checksummer(device: torch.device) -> Checksummer:
    """One for all of an arena's tiers, since a block keeps its checksum as it moves."""
    return xxh3 if device.type == "cpu" else grid_sums


def xxh3(tier: torch.Tensor, slots: Slots) -> NDArray[np.uint64]:
    rows = tier.numpy()
    return np.array([xxhash.xxh3_64_intdigest(rows[slot]) for slot in slots.tolist()], np.uint64)


def grid_sums(tier: torch.Tensor, slots: Slots) -> NDArray[np.uint64]:
    """Sums of the rows and of the columns of each block, mixed with their positions.

    A GPU computes these in a few launches. A word that changes or moves alters some sum.
    """
    words = tier.view(torch.int64)
    grid = words.unflatten(1, (-1, math.gcd(words.shape[1], _ROW_WORDS)))
    if (np.diff(slots) == 1).all():
        blocks = grid.narrow(0, slots.item(0), len(slots))
    else:
        blocks = grid[torch.tensor(slots, device=tier.device)]
    sums = torch.cat((blocks.sum(2), blocks.sum(1)), dim=1)
    sums += torch.arange(1, sums.shape[1] + 1, device=tier.device) * _MIX[1]
    for multiplier in _MIX:
        sums ^= (sums >> 32) & 0xFFFFFFFF
        sums *= multiplier
    sums ^= (sums >> 32) & 0xFFFFFFFF
    return sums.sum(1).cpu().numpy().view(np.uint64)
