"""vLLM's KV tensors as the store's pages."""

from collections.abc import Iterable
from itertools import groupby, pairwise

import torch

from kvstore.copies import Pages


def pages_of(layers: Iterable[torch.Tensor], block_size: int) -> Pages:
    """Each layer is `[kernel block, head, token, content]`, with the strides of its layout."""
    # Layers that read another's KV are given the same tensor.
    distinct = {layer.data_ptr(): layer for layer in layers}.values()
    paged = [layer.unflatten(0, (-1, block_size // layer.shape[2])) for layer in distinct]
    views = [view for _, alike in groupby(paged, _form) for view in _stacked(list(alike))]
    return Pages(views, layers=len(paged))


def _form(layer: torch.Tensor) -> tuple[object, ...]:
    return layer.untyped_storage().data_ptr(), layer.dtype, layer.shape, layer.stride()


def _stacked(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """One view of layers that lie evenly in one buffer, which then take one copy."""
    gaps = {after.storage_offset() - before.storage_offset() for before, after in pairwise(layers)}
    if len(gaps) != 1 or min(gaps) < 0:
        return layers
    (pages, *shape), (stride, *strides) = layers[0].shape, layers[0].stride()
    return [layers[0].as_strided((pages, len(layers), *shape), (stride, *gaps, *strides))]
