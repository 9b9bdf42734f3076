"""Gather and scatter on the pages of vLLM's CUDA backends, laid out by vLLM's own code."""

import numpy as np
import pytest
import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvstore import copies
from kvstore.vllm.pages import numbers_of, pages_of

LAYERS, PAGES = 3, 9
HEADS = {"block_size": 16, "num_kv_heads": 2, "head_size": 128}
LATENT = {"block_size": 64, "num_kv_heads": 1, "head_size": 576}
FP8 = {"dtype": torch.uint8, "kv_quant_mode": specs.get_kv_quant_mode("fp8")}
SPECS = {
    "FlashAttention, FlashInfer and Triton": specs.AttentionSpec(**HEADS, dtype=torch.bfloat16),
    "FP8": specs.AttentionSpec(**HEADS, **FP8),
    "FP8 as float8": specs.AttentionSpec(**HEADS, dtype=torch.float8_e4m3fn),
    "Triton's FP8 with inline scales": specs.AttentionSpec(**HEADS, **FP8, state_content_bytes=264),
    "values narrower than keys": specs.AttentionSpec(**HEADS, head_size_v=64, dtype=torch.float16),
    "MLA": specs.MLAAttentionSpec(**LATENT, dtype=torch.bfloat16),
    "FP8 MLA": specs.MLAAttentionSpec(**LATENT, **FP8),
    "FlashMLA's packed FP8": specs.MLAAttentionSpec(**LATENT, **FP8, state_content_bytes=656),
    "sparse MLA's indexer": specs.MLAAttentionSpec(
        **LATENT | {"head_size": 132}, dtype=torch.uint8
    ),
}


def random_layers(spec, layout, seed, kernel_block=None):
    size = LAYERS * PAGES * spec.page_size_bytes
    chance = torch.Generator().manual_seed(seed)
    raw = torch.randint(-128, 128, (size,), dtype=torch.int8, generator=chance)
    layer_stride, block_stride, *_ = specs.compute_layout_strides(spec, PAGES, LAYERS, layout)
    tensor = specs.KVCacheTensor(size, list("abc"), layer_stride, block_stride)
    return specs.create_kv_cache_views(raw, spec, PAGES, layout, tensor, kernel_block)


def page_bytes(layers):
    return torch.cat([layer.view(torch.uint8).reshape(PAGES, -1) for layer in layers], dim=1)


def check_round_trip(source, target, block_size, copy):
    taken, slots, put = np.array([7, 1, 2, 4]), np.array([0, 1, 2, 5]), np.array([3, 4, 8, 0])
    expected = page_bytes(target)
    expected[put] = page_bytes(source)[taken]
    saved, loaded = pages_of(source, block_size), pages_of(target, block_size)
    tier = torch.zeros(6, saved.block_bytes, dtype=torch.uint8)
    for part, place in zip(saved.parts, saved.like_parts(tier), strict=True):
        copy(part, taken, place, slots)
    for place, part in zip(loaded.like_parts(tier), loaded.parts, strict=True):
        copy(place, slots, part, put)
    assert torch.equal(page_bytes(target), expected)
    return saved


both_copies = pytest.mark.parametrize("copy", [copies.copy_rows, copies.copy_staged])


@both_copies
@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
@pytest.mark.parametrize("kind", SPECS)
def test_pages_move_whole_in_one_copy_and_touch_no_others(kind, layout, copy):
    spec = SPECS[kind]
    source, target = (random_layers(spec, layout, seed) for seed in range(2))
    pages = check_round_trip(source, target, spec.block_size, copy)
    assert len(pages.parts) == 1
    assert pages.block_bytes == LAYERS * spec.page_size_bytes


@both_copies
def test_a_page_that_the_kernel_splits_moves_whole(copy):
    spec = specs.MLAAttentionSpec(**LATENT | {"block_size": 256}, dtype=torch.bfloat16)
    source, target = (random_layers(spec, KVCacheLayout.LBNHC, seed, 64) for seed in range(2))
    assert len(source[0]) == 4 * PAGES
    check_round_trip(source, target, 256, copy)


@both_copies
def test_layers_of_two_shapes_move_together_and_a_shared_layer_once(copy):
    def layers(seed):
        kinds = (SPECS["FlashMLA's packed FP8"], SPECS["sparse MLA's indexer"])
        found = [
            layer for spec in kinds for layer in random_layers(spec, KVCacheLayout.LBHNC, seed)
        ]
        return [*found, found[0]]

    pages = check_round_trip(layers(0), layers(1), 64, copy)
    assert len(pages.parts) == 2
    assert pages.block_bytes == page_bytes(layers(0)[: 2 * LAYERS]).shape[1]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("MLA", torch.bfloat16),
        ("FP8", torch.float8_e4m3fn),
        ("FlashMLA's packed FP8", None),
        ("sparse MLA's indexer", None),
    ],
)
def test_verification_reads_only_pages_of_plain_numbers(kind, dtype):
    names = [f"model.layers.{depth}.attn" for depth in (7, 8, 9)]
    layers = dict(zip(names, random_layers(SPECS[kind], KVCacheLayout.LBNHC, 0), strict=True))
    found = numbers_of(layers, dict.fromkeys(names, SPECS[kind]), "fp8", torch.bfloat16)
    wanted = [(depth, dtype, PAGES) for depth in (7, 8, 9) if dtype]
    assert [(layer.depth, layer.pages.dtype, len(layer.pages)) for layer in found] == wanted
