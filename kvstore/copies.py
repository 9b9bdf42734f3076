"""Moving blocks between an engine's pages and a tier's slots, as opaque bytes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from kvstore.pool import Slots

# Bounds the temporary that an indexed copy makes on a GPU.
_STAGING_BYTES = 64 << 20


class Pages:
    """An engine's KV memory: tensors whose first dimension is the page, with any strides.

    A block is its page of each tensor, end to end. Fewer tensors mean fewer copies, so an
    engine gives all its layers as one view where it can.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.parts = [_as_words(tensor) for tensor in tensors]
        self.device, self.dtype = tensors[0].device, tensors[0].dtype
        self._sizes = [part[0].nbytes for part in self.parts]
        # Checksums read a slot as 64-bit words.
        self.block_bytes = -(-sum(self._sizes) // 8) * 8

    def like_parts(self, tier: torch.Tensor) -> list[torch.Tensor]:
        """Views of a tier's `[slots, block_bytes]` memory, one shaped like each part."""
        columns = tier[:, : sum(self._sizes)].split(self._sizes, dim=1)
        return [
            column.view(part.dtype).unflatten(1, part.shape[1:])
            for column, part in zip(columns, self.parts, strict=True)
        ]


def copy_rows(source: torch.Tensor, rows: Slots, target: torch.Tensor, places: Slots) -> None:
    """`target[places] = source[rows]`. On a GPU this is queued on the current stream."""
    if source.is_cuda or target.is_cuda:
        copy_staged(source, rows, target, places)
    else:
        _copy_on_cpu(source, rows, target, places)


def _copy_on_cpu(source: torch.Tensor, rows: Slots, target: torch.Tensor, places: Slots) -> None:
    """NumPy moves each unbroken stretch with memmove, at twice the speed of torch's loop."""
    taken, put = source.numpy(), target.numpy()
    for start, end in adjacent_runs(rows, places):
        first, place, count = rows[start], places[start], end - start
        put[place : place + count] = taken[first : first + count]


def copy_staged(source: torch.Tensor, rows: Slots, target: torch.Tensor, places: Slots) -> None:
    """Gather, then scatter: a launch or two for many blocks, and host memory moved by DMA."""
    device = source.device if source.is_cuda else target.device
    step = max(_STAGING_BYTES // source[0].nbytes, 1)
    for first in range(0, len(rows), step):
        taken, put = rows[first : first + step], places[first : first + step]
        if source.device == device:
            staged = source[torch.tensor(taken, device=device)]
        else:
            staged = source.new_empty((len(taken), *source.shape[1:]), device=device)
            for start, end in adjacent_runs(taken):
                staged[start:end].copy_(_run(source, taken, start, end), non_blocking=True)
        if target.device == device:
            target[torch.tensor(put, device=device)] = staged
        else:
            for start, end in adjacent_runs(put):
                _run(target, put, start, end).copy_(staged[start:end], non_blocking=True)


def run_starts(*indices: Slots) -> Slots:
    """Where each stretch begins over which all of these count up by one."""
    starts = np.zeros(len(indices[0]), np.bool_)
    starts[:1] = True
    for index in indices:
        starts[1:] |= index[1:] - index[:-1] != 1
    return starts.nonzero()[0]


def adjacent_runs(*indices: Slots) -> Iterator[tuple[int, int]]:
    return pairwise([*run_starts(*indices).tolist(), len(indices[0])])


def _run(tensor: torch.Tensor, index: Slots, start: int, end: int) -> torch.Tensor:
    return tensor.narrow(0, index.item(start), end - start)


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in the widest integers that fit, with dimensions in memory order."""
    inner = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    raw = tensor.permute(0, *inner).view(torch.uint8)
    aligned = all(n % 8 == 0 for n in (raw.shape[-1], raw.storage_offset(), *raw.stride()[:-1]))
    return raw.view(torch.int64) if aligned else raw
