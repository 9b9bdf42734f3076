"""A store that holds one long prefix in slots and pages of which no two are adjacent."""

import random

import msgspec
import torch
from measure import timed, timed_async

from kvstore.handover import Handover
from kvstore.memory import host_memory
from kvstore.peers import _TRIAL_EVICTIONS
from testbed.stores import IDENTITY, Node, chain_of, eventually

BLOCK_SIZES = {"360 KiB": 360 << 10, "2 MiB": 2 << 20}
LAYERS = 32


class Scattered(Node):
    def __init__(self, name, redis_url, size, block_bytes, device_tier=False, **options):
        blocks = size // block_bytes
        slots = 2 * (blocks + _TRIAL_EVICTIONS)  # Every other one is a spacer.
        identity = msgspec.structs.replace(IDENTITY, page_layout=f"{blocks} of {block_bytes}")
        super().__init__(
            name,
            redis_url,
            identity=identity,
            block_bytes=block_bytes,
            layers=LAYERS,
            pages=blocks,
            host_blocks=slots,
            device_blocks=slots * device_tier,
            **options,
        )
        self.size, self.chain = blocks * block_bytes, chain_of(blocks, identity=identity)
        self.pages = random.Random(0).sample(range(blocks), blocks)
        self.kv[0].copy_(torch.arange(blocks, dtype=torch.int32).to(torch.uint8)[:, None, None])
        self._synchronize()
        for tier in self.store.tiers.memory:
            tier.pool.release(tier.pool.reserve(slots)[::2])
        self._spacers = self.pinned()

    async def idle(self):
        await eventually(lambda: self.pinned() == self._spacers)

    async def forget(self):
        await self.idle()
        for tier in self.store.tiers.memory:
            tier.pool.drop(self.chain.keys[:1])

    async def timed_save(self):
        await self.forget()
        seconds, _ = await timed_async(self.store.save(self.chain, len(self.pages), self.pages))
        assert self.store.tiers.in_memory(self.chain.keys) == len(self.pages)
        return seconds

    async def timed_hit(self, overlapped=False):
        """Seconds until the blocks stand verified in this store, and then to hand them over."""
        self.kv[0].zero_()
        self._synchronize()
        handover = Handover(self.store.tiers, self.pages if overlapped else None)
        restoring = self.store.restore(self.chain, 0, handover)
        restore, prefix = await timed_async(restoring)
        with prefix.pinned:
            load, loaded = await timed_async(self.store.load(prefix, self.pages))
        assert loaded and prefix.blocks == len(self.pages), f"only {prefix.blocks} blocks came"
        assert self.kv[0][:, -1, -1].tolist() == [page % 256 for page in range(len(self.pages))]
        return restore, load


def plain_copy(size, source="cpu", target="cpu"):
    """A function that times one unbroken copy, on one thread."""
    on_gpu = "cuda" in (source, target)
    origin, goal = (_buffer(size, place, on_gpu) for place in (source, target))

    def copy():
        if on_gpu:
            goal.copy_(origin, non_blocking=True)
            torch.cuda.synchronize()
        else:
            goal.numpy()[:] = origin.numpy()

    copy()
    return lambda: timed(copy)


def _buffer(size, place, pinned):
    if place == "cpu" and not pinned:
        return host_memory(size, pinned=False)  # In huge pages, like a tier.
    return torch.ones(size, dtype=torch.uint8, device=place, pin_memory=place == "cpu")
