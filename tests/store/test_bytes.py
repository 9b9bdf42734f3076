"""Copies and checksums, on a CPU and on a GPU."""

import numpy as np
import pytest
import torch

from kvstore.checksums import grid_sums, xxh3
from kvstore.copies import Pages, copy_rows, copy_staged

PAGES, SLOTS = np.array([7, 2, 3, 4, 9]), np.array([0, 1, 2, 5, 6])


@pytest.mark.parametrize("copy", [copy_rows, copy_staged])
@pytest.mark.parametrize("tier_on_host", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_pages_survive_a_round_trip_through_a_tier(device, copy, tier_on_host, dtype):
    layers_first = (torch.rand(3, 10, 4, 16) * 200).to(device, dtype).transpose(0, 1)
    heads_swapped = (torch.rand(10, 4, 2, 8) * 200).to(device, dtype).transpose(1, 2)
    tensors = [layers_first, heads_swapped]
    originals, pages = [tensor.clone() for tensor in tensors], Pages(tensors)
    tier = torch.zeros(8, pages.block_bytes, dtype=torch.uint8)
    tier = tier if tier_on_host else tier.to(device)
    for part, place in zip(pages.parts, pages.like_parts(tier), strict=True):
        copy(part, PAGES, place, SLOTS)
        part.zero_()
        copy(place, SLOTS, part, PAGES[::-1].copy())
    for tensor, original in zip(tensors, originals, strict=True):
        assert torch.equal(tensor[PAGES[::-1].copy()], original[PAGES])
        assert not tensor[[0, 1, 5, 6, 8]].any()


@pytest.mark.parametrize("checksum", [xxh3, grid_sums])
def test_a_checksum_sees_flipped_moved_and_cancelling_changes(checksum):
    words = torch.randint(2**62, (2048,), generator=torch.Generator().manual_seed(0)).repeat(6, 1)
    words[1, 700] ^= 1
    words[2, [3, 4]] = words[2, [4, 3]]
    words[3] = words[3].roll(512)
    words[4, [3, 4]] ^= -(2**63)
    sums = checksum(words.view(torch.uint8), np.array([0, 1, 2, 3, 4]))
    assert len(set(sums)) == 5
    assert list(checksum(words.view(torch.uint8), np.array([5, 1]))) == [sums[0], sums[1]]


@pytest.mark.cuda
def test_a_block_has_one_checksum_in_device_and_host_memory():
    tier = torch.randint(256, (8, 360 << 10), dtype=torch.uint8)
    assert list(grid_sums(tier.cuda(), SLOTS)) == list(grid_sums(tier, SLOTS))
