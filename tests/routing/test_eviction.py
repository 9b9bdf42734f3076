import pytest

from kvmesh.simulate.caches import LruCache
from kvstore.pool import BlockPool
from testbed.workloads import conversations


def reuse(cache, chains):
    hits = 0
    for keys in chains:
        hits += cache.match(keys)
        cache.insert(keys)
    return hits / sum(map(len, chains))


@pytest.mark.parametrize(("capacity", "lead"), [(600, 1.3), (3000, 1.0), (12_000, 0.99)])
def test_learned_eviction_beats_lru_most_where_the_cache_is_small(capacity, lead):
    lines = conversations(1200, 400, document_share=0)
    chains = [[b"%d" % block for block in line["hash_ids"]] for line in lines]
    assert reuse(BlockPool(capacity), chains) >= lead * reuse(LruCache(capacity), chains)


def test_a_loop_larger_than_the_cache_still_hits():
    chains = [[b"%d/%d" % (number % 30, block) for block in range(10)] for number in range(1200)]
    assert (reuse(LruCache(200), chains), reuse(BlockPool(200), chains) > 0.4) == (0, True)


def test_what_was_popular_gives_way_to_what_is():
    pool = BlockPool(100)
    for era in (b"old", b"new"):
        chains = [[era + b"%d/%d" % (n % 9, block) for block in range(10)] for n in range(450)]
        assert reuse(pool, chains) > 0.9
