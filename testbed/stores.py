"""Stores over plain tensors in place of an engine. Redis, gRPC and NIXL are the real ones."""

import asyncio
import contextlib
import time

import torch

from kvstore.activity import Progress
from kvstore.arena import Arena
from kvstore.copies import Pages
from kvstore.directory import Directory
from kvstore.handover import Handover
from kvstore.identity import Identity
from kvstore.keys import BlockChain
from kvstore.settings import StoreSettings

BLOCK = 16
IDENTITY = Identity(
    model="model",
    weights="weights",
    dtype="float32",
    kv_dtype="float32",
    block_size=BLOCK,
    engine="tensors",
    engine_version="1",
    attention_backend="none",
    page_layout="layer,byte",
)


def chain_of(blocks, seed=0, identity=IDENTITY):
    """A prompt with this many reusable blocks. Prompts of one seed share a prefix."""
    return BlockChain(identity, [seed, *range(blocks * BLOCK)])


async def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        await asyncio.sleep(0.01)


class Node:
    """A store whose "KV" for a block is made from its key, so a wrong block always shows."""

    def __init__(
        self,
        name,
        redis_url,
        *,
        host_blocks=64,
        device_blocks=0,
        disk_blocks=0,
        ranks=1,
        device="cpu",
        block_bytes=4096,
        layers=2,
        pages=128,
        identity=IDENTITY,
        **settings,
    ):
        shape = (layers, pages, block_bytes // layers)
        self.kv = [
            torch.zeros(shape, dtype=torch.uint8, device=device).transpose(0, 1)
            for _ in range(ranks)
        ]
        self.arenas = [
            Arena(
                Pages([kv]),
                host_bytes=host_blocks * block_bytes,
                device_bytes=device_blocks * block_bytes,
                host=settings.get("host", "127.0.0.1"),
                rank=rank,
            )
            for rank, kv in enumerate(self.kv)
        ]
        if disk_blocks:
            settings["disk_bytes"] = disk_blocks * block_bytes * ranks
        settings = StoreSettings(redis_url=redis_url, replica=name, **settings)
        self.store = Directory(identity, self.arenas, settings)
        self.store._index._patience = 1  # On a busy machine, a slow lookup would be a miss.
        self.set_prefill_speed(1.0)
        self._closed = False

    def set_prefill_speed(self, seconds_per_token):
        self.store.meter.__init__()
        for tokens, pairs in ((1, 1), (100, 1), (100, 1000)):
            self.store.meter.observe_step(tokens, pairs, tokens * seconds_per_token, lasting=True)

    def slow_down_reads(self, seconds):
        run = self.arenas[0].run

        async def slowly(job):
            await asyncio.sleep(seconds if job.HasField("read") else 0)
            return await run(job)

        self.arenas[0].run = slowly

    def content(self, key, rank):
        random = torch.Generator().manual_seed(int.from_bytes(key[:7]) + rank)
        return torch.randint(256, self.kv[0].shape[1:], generator=random, dtype=torch.uint8)

    async def compute(self, chain):
        for rank, kv in enumerate(self.kv):
            for page, key in enumerate(chain.keys):
                kv[page] = self.content(key, rank)
        self._synchronize()
        await self.store.save(chain, len(chain.keys), range(len(chain.keys)))

    async def reuse(self, chain, early=False):
        """Restore and load a chain and check its bytes. Returns (local, peer) blocks.

        With `early`, the store knows the pages from the start.
        """
        pages = list(range(len(self.kv[0])))[::-1]
        for kv in self.kv:
            kv.zero_()
        self._synchronize()
        prefix = await self.store.restore(
            chain, 0, Handover(self.store.tiers, pages if early else None)
        )
        with prefix.pinned:
            assert await self.store.load(prefix, pages)
        for rank, kv in enumerate(self.kv):
            for page, key in zip(pages, chain.keys[: prefix.blocks], strict=False):
                assert torch.equal(kv[page].cpu(), self.content(key, rank))
        prefix.note_load(progress := Progress("", 0), 0, prefix.blocks, 1)
        return prefix.blocks - progress.peer_tokens, progress.peer_tokens

    def pinned(self):
        return sum(tier.pool.counts().pinned for tier in self.store.tiers.all)

    async def close(self):
        if not self._closed:
            self._closed = True
            await self.store.close()
            for arena in self.arenas:
                arena.close()

    def _synchronize(self):
        if self.kv[0].is_cuda:
            torch.cuda.synchronize()


class Mesh(contextlib.AsyncExitStack):
    def __init__(self, redis_url):
        super().__init__()
        self.redis_url = redis_url

    async def join(self, name, **options):
        node = Node(name, self.redis_url, **options)
        self.push_async_callback(node.close)
        await node.store.start()
        return node

    async def pair(self, **options):
        owner, reader = await self.join("owner", **options), await self.join("reader", **options)
        await eventually(lambda: len(owner.store.peers) and len(reader.store.peers))
        return owner, reader
