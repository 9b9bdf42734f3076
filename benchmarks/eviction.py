"""Token reuse of one pool beside LRU's, and the pool's time and memory as it grows."""

import argparse
import hashlib
import itertools
import time
import tracemalloc
from pathlib import Path

from measure import report

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace
from kvstore.pool import BlockPool, Label

CHAIN_BLOCKS = 32
TIMED_CHAINS = 3000


def reuse(cache, requests, block_size):
    reused = 0
    for request in requests:
        reused += min(cache.match(request.keys) * block_size, request.tokens)
        cache.insert(request.keys)
    return reused / sum(request.tokens for request in requests)


def measure_reuse(path):
    trace = read_trace(path, None, tokeniser(None))
    requests, size = trace.requests(), trace.block_size
    for millions in (1, 3, 10, 30):
        blocks = millions * 10**6 // size
        ours, lru = (reuse(kind(blocks), requests, size) for kind in (BlockPool, LruCache))
        yield [f"{path.stem}, reuse at {millions}M tokens", f"{ours:.2%}", f">= {lru:.2%} (LRU)"]


def measure_growth(capacity):
    """Every chain has a new owner, as behind a gateway that salts each request."""
    numbers = itertools.count()

    def flood(chains):
        for _ in range(chains):
            keys = [hashlib.sha256(b"%d" % next(numbers)).digest() for _ in range(CHAIN_BLOCKS)]
            pool.insert(keys, Label(keys[0][:16].hex()))

    tracemalloc.start()
    pool = BlockPool(capacity)
    flood(3 * capacity // 2 // CHAIN_BLOCKS)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    started = time.perf_counter()
    flood(TIMED_CHAINS)
    micros = 1e6 * (time.perf_counter() - started) / (TIMED_CHAINS * CHAIN_BLOCKS)
    yield [f"pool of {capacity:,} blocks, memory", f"{memory / capacity:.0f} B a block", "<= 400"]
    yield [f"pool of {capacity:,} blocks, insert and evict", f"{micros:.1f} us a block", "flat"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", metavar="TRACE", type=Path, nargs="*")
    parser.add_argument("--blocks", type=int, nargs="*", default=[10_000, 1_000_000])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    parts = [*map(measure_reuse, arguments.traces), *map(measure_growth, arguments.blocks)]
    report(list(itertools.chain(*parts)), arguments.json)
