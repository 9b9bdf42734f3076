"""vLLM's KV tensors as the store's pages."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise
from typing import Any

import torch

from kvstore.copies import Pages
from kvstore.sketch import KVLayer

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def pages_of(layers: Iterable[torch.Tensor], block_size: int) -> Pages:
    """Each layer is `[kernel block, head, token, content]`, with the strides of its layout."""
    # Layers that read another's KV are given the same tensor.
    distinct = {layer.data_ptr(): layer for layer in layers}.values()
    paged = [_by_page(layer, block_size) for layer in distinct]
    views = [view for _, alike in groupby(paged, _form) for view in _stacked(list(alike))]
    return Pages(views)


def numbers_of(
    layers: Mapping[str, torch.Tensor],
    specs: Mapping[str, Any],
    cache_dtype: str,
    dtype: torch.dtype,
) -> list[KVLayer]:
    """The layers that verification can read. Formats that pack in their scales are left out."""
    readable = []
    for name, spec in specs.items():
        layer, depth = layers[name], re.search(r"\.(\d+)\.", name)
        if layer.dtype == torch.uint8 and spec.kv_quant_mode.name == "FP8_PER_TENSOR":
            layer = layer.view(_FP8.get(cache_dtype, torch.uint8))
        if depth and layer.is_floating_point() and spec.state_content_bytes is None:
            readable.append(KVLayer(int(depth[1]), _by_page(layer, spec.block_size), dtype))
    return readable


def _by_page(layer: torch.Tensor, block_size: int) -> torch.Tensor:
    """A kernel may see one page as several smaller blocks."""
    paged: torch.Tensor = layer.unflatten(0, (-1, block_size // layer.shape[2]))
    return paged


def _form(layer: torch.Tensor) -> tuple[object, ...]:
    return layer.untyped_storage().data_ptr(), layer.dtype, layer.shape, layer.stride()


def _stacked(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """One view of layers that lie evenly in one buffer, which then take one copy."""
    gaps = {after.storage_offset() - before.storage_offset() for before, after in pairwise(layers)}
    if len(gaps) != 1 or min(gaps) < 0:
        return layers
    (pages, *shape), (stride, *strides) = layers[0].shape, layers[0].stride()
    return [layers[0].as_strided((pages, len(layers), *shape), (stride, *gaps, *strides))]
