"""The index and a worker's bookkeeping: lookups, growth to a million blocks, and Redis's load."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import random
import statistics

import psutil
import uvloop
from measure import report, timed_async
from redis import Redis

from kvmesh.private_redis import private_redis
from kvstore.index import Index
from kvstore.stubs.kvmesh_pb2 import Card
from testbed.stores import Node, chain_of, eventually

LOOKUP_TARGETS = {512: "<= 115", 8192: "<= 400"}
CHAIN_BLOCKS, TINY_BLOCK_BYTES = 512, 64
CALLS = 300


def micros(seconds):
    return 1e6 * statistics.median(seconds)


def redis_cpu(client):
    used = client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def card(number):
    return Card(incarnation=f"{number:032x}", address="unused", tiers=["host"])


async def lookups(index):
    """One holder has three quarters of the prompt, so the search runs to its full depth."""
    rows = []
    for blocks, target in LOOKUP_TARGETS.items():
        keys, held = chain_of(blocks).keys, blocks * 3 // 4 - 1
        await index.update(card(0), "host", 1, dict.fromkeys(keys[:held], True), fresh=True)
        cards = [card(0)]
        calls = [await timed_async(index.lookup(keys, cards)) for _ in range(2000)]
        assert calls[-1][1] == {card(0).incarnation: held}
        rows.append([f"lookup, {blocks:,} blocks", f"{micros(s for s, _ in calls):.0f} us", target])
    return rows


async def load_on_redis(index, client):
    """Every replica has the prompt's first eighth, and one has more."""
    keys, rows = chain_of(CHAIN_BLOCKS).keys, []

    async def cost(title, call):
        before = redis_cpu(client)
        for turn in range(CALLS):
            await call(turn)
        rows.append(
            [f"Redis CPU, {title}", f"{1e6 * (redis_cpu(client) - before) / CALLS:.0f} us", ""]
        )

    for replicas in (8, 64, 256):
        cards = [card(number) for number in range(replicas)]
        for number, each in enumerate(cards):
            held = keys[: 400 if number == 3 else CHAIN_BLOCKS // 8]
            await index.update(each, "host", 1, dict.fromkeys(held, True), fresh=True)
            await index.members(heartbeat=each)
        await cost(
            f"a lookup in {replicas} tiers", lambda _, cards=cards: index.lookup(keys, cards)
        )
        await cost(f"a heartbeat among {replicas}", lambda _: index.members(heartbeat=card(0)))
    for blocks in (1, CHAIN_BLOCKS):
        chains = [[random.randbytes(32) for _ in range(blocks)] for _ in range(CALLS + 1)]

        def replace(turn, chains=chains):
            changes = dict.fromkeys(chains[turn], False) | dict.fromkeys(chains[turn + 1], True)
            return index.update(card(0), "host", turn + 2, changes, fresh=False)

        await cost(f"{blocks} added and {blocks} evicted", replace)
    return rows


class FullStore:
    """A store of tiny blocks that is full, so that every save evicts."""

    def __init__(self, redis_url, blocks):
        self.blocks, self._seeds = blocks, itertools.count()
        self.node = Node(
            str(blocks),
            redis_url,
            host_blocks=blocks,
            block_bytes=TINY_BLOCK_BYTES,
            pages=CHAIN_BLOCKS,
        )

    async def fill(self, client):
        await self.node.store.start()
        for _ in range(self.blocks // CHAIN_BLOCKS + 1):
            await self.save(chain_of(CHAIN_BLOCKS, next(self._seeds)))
        listing = f"kvmesh:blocks:{self.node.store.card.incarnation}:host"
        await eventually(lambda: client.scard(listing) == self.blocks + 1)

    async def save(self, chain):
        await self.node.store.save(chain, CHAIN_BLOCKS, range(CHAIN_BLOCKS))

    async def times(self, index):
        store, chain = self.node.store, chain_of(CHAIN_BLOCKS, next(self._seeds))
        save, _ = await timed_async(self.save(chain))
        await asyncio.sleep(0.004)  # For the publisher.
        hit, prefix = await timed_async(store.restore(chain))
        prefix.pinned.release()
        assert prefix.blocks == CHAIN_BLOCKS
        lookup, _ = await timed_async(index.lookup(chain.keys, [store.card]))
        return {"save with eviction": save, "local hit": hit, "lookup": lookup}


async def growth(index, client, redis_url, sizes):
    def used():
        gc.collect()
        return psutil.Process().memory_info().rss, client.info("memory")["used_memory"]

    stores = []
    async with contextlib.AsyncExitStack() as stack:
        for blocks in sizes:
            before = used()
            stores.append(store := FullStore(redis_url, blocks))
            stack.push_async_callback(store.node.close)
            await store.fill(client)
        worker, redis = ((now - then) / blocks for now, then in zip(used(), before, strict=True))
        turns = [[await store.times(index) for store in stores] for _ in range(CALLS)]
    rows = [
        [
            f"{name}, {CHAIN_BLOCKS} blocks among {sizes[0]:,} / {sizes[1]:,}",
            " / ".join(f"{micros(turn[size][name] for turn in turns):.0f}" for size in (0, 1))
            + " us",
            "flat",
        ]
        for name in turns[0][0]
    ]
    return [
        *rows,
        ["bookkeeping in a worker", f"{worker - TINY_BLOCK_BYTES:.0f} bytes a block", "< 400"],
        ["bookkeeping in Redis", f"{redis:.0f} bytes a block", "< 150"],
    ]


async def measure(redis_url, blocks):
    index = Index(redis_url)
    with Redis.from_url(redis_url) as client:
        rows = await lookups(index) + await load_on_redis(index, client)
        client.flushall()
        rows += await growth(index, client, redis_url, (blocks // 10, blocks))
    await index.close()
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with private_redis() as server:
        report(uvloop.run(measure(server.url, arguments.blocks)), arguments.json)
