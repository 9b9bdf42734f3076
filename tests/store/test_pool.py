import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvstore.pool import BlockPool, Label


def chain(path):
    return [path[: end + 1].encode() for end in range(len(path))]


def test_a_prefix_that_must_give_up_one_block_loses_its_last():
    pool = BlockPool(3)
    pool.insert(chain("abc"))
    pool.insert(chain("x"))
    assert (pool.match(chain("abc")), pool.match(chain("x"))) == (2, 1)


def test_the_least_recently_used_prefix_goes_first():
    pool = BlockPool(4)
    for path in ("ab", "cd", "ab", "ef"):
        pool.insert(chain(path))
    assert [pool.match(chain(path)) for path in ("ab", "cd", "ef")] == [2, 0, 2]


def test_a_chain_longer_than_the_pool_keeps_its_head():
    pool = BlockPool(3)
    pool.insert(chain("abcdef"))
    assert pool.match(chain("abcdef")) == 3


def test_a_dropped_block_takes_its_descendants_and_frees_them_on_release():
    pool = BlockPool(8)
    pool.insert(chain("abcd"))
    pool.insert(chain("abx"))
    held = pool.pin(chain("abc"))
    pool.drop([b"ab"])
    assert (list(pool.held_keys()), pool.counts()) == ([b"a"], (5, 0, 3))
    pool.release(held)
    assert pool.counts() == (7, 1, 0)


def unique(number, blocks):
    return [f"{number}/{block}".encode() for block in range(blocks)]


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("blocks", [1, 40])
def test_one_owners_flood_leaves_anothers_hot_prefixes(repeats, blocks):
    pool = BlockPool(1000)
    hot = [unique(f"hot {number}", 1 + number % 2) for number in range(300)]
    for keys in hot * 2:
        pool.insert(keys, Label("quiet"))
    for number in range(4000 // blocks):
        for _ in range(repeats):
            pool.insert(unique(number, blocks), Label("loud"))
    assert all(pool.match(keys) == len(keys) for keys in hot)
    assert pool.usage() == {"quiet": 450, "loud": 550}


@pytest.mark.parametrize("reuse", ["touch", "lend", "warm"])
@pytest.mark.parametrize("blocks", [16, 1024, 5000])
def test_a_prefix_reused_here_or_by_a_peer_outlasts_prompts_of_any_size(reuse, blocks):
    pool, hot = BlockPool(1024), unique("hot", 64)
    pool.insert(hot, Label("quiet"))
    getattr(pool, reuse)(hot)
    for number in range(10_000 // blocks):
        pool.insert(unique(number, blocks), Label("loud"))
    assert pool.usage() == {"quiet": 64, "loud": 960}


def test_a_newcomer_gets_an_equal_share_of_a_pool_that_is_all_hot():
    pool = BlockPool(100)
    for _ in range(2):
        pool.insert(unique("hot", 100), Label("first"))
    pool.insert(unique("new", 100), Label("second"))
    assert pool.usage() == {"first": 50, "second": 50}


def test_an_owner_who_has_left_does_not_keep_its_room():
    now = 0.0
    pool = BlockPool(8, clock=lambda: now)
    for _ in range(2):
        pool.insert(chain("ab"), Label("gone"))
    now = 3600.0
    for number in range(200):
        pool.insert(unique(number, 2), Label("here"))
    assert pool.usage() == {"here": 8}


def test_an_owner_at_its_quota_evicts_only_its_own():
    pool = BlockPool(8)
    pool.quotas["capped"] = 3
    pool.insert(chain("wxyz"), Label("other"))
    for path in ("ab", "cd", "efghi"):
        pool.insert(chain(path), Label("capped"))
    assert (pool.usage(), pool.match(chain("efghi"))) == ({"other": 4, "capped": 3}, 3)
    writing = pool.reserve(2, Label("capped"))
    assert (len(writing), len(pool.reserve(2, Label("capped")))) == (2, 1)


@pytest.mark.parametrize(("retired", "left"), [({"v2"}, [2, 0]), (set(), [0, 2])])
def test_a_retired_adapters_blocks_go_first_until_it_is_rolled_back(retired, left):
    pool = BlockPool(4)
    pool.insert(chain("ab"), Label(adapter="v1"))
    pool.insert(chain("cd"), Label(adapter="v2"))
    pool.retire({"v2"})
    pool.retire(retired)
    pool.insert(chain("ef"))
    assert [pool.match(chain(path)) for path in ("ab", "cd")] == left


@pytest.mark.parametrize(("asked_again", "left"), [(False, [2, 0]), (True, [0, 2])])
def test_a_lent_prefix_goes_first_unless_it_is_still_wanted_here(asked_again, left):
    pool = BlockPool(4)
    for path in ("ab", "cd"):
        pool.insert(chain(path))
    pool.lend(chain("cd"))
    if asked_again:
        pool.touch(chain("cd"))
    pool.insert(chain("ef"))
    assert [pool.match(chain(path)) for path in ("ab", "cd")] == left


def test_purged_slots_are_not_reused_until_their_readers_and_the_caller_are_done():
    pool = BlockPool(5)
    pool.insert(chain("abc"), Label("a", tenant_epoch=0))
    pool.insert(chain("xy"), Label("a", tenant_epoch=1))
    assert (pool.label_of(b"xy"), pool.label_of(b"z")) == (Label("a", tenant_epoch=1), None)
    reader = pool.pin(chain("ab"))
    purged = pool.drop_where(lambda label: label.tenant_epoch < 1)
    assert sorted(pool.references(purged)) == [1, 2, 2]
    pool.release(reader)
    assert (set(pool.held_keys()), pool.counts()) == (set(chain("xy")), (0, 2, 3))
    pool.release(purged)
    assert (pool.counts(), pool.usage()) == ((3, 2, 0), {"a": 2})


def test_owners_that_have_no_blocks_are_forgotten():
    pool = BlockPool(8)
    for number in range(100):
        pool.insert(unique(number, 2), Label(f"owner {number}"))
    assert len(pool.usage()) == 4


PATHS = st.builds(str.__add__, st.sampled_from("pqr"), st.text("ab", max_size=6))
LABELS = {"p": Label("one"), "q": Label("one", adapter="v1"), "r": Label("capped")}
QUOTA = 5


class PoolMachine(RuleBasedStateMachine):
    """Interleaves readers and writers, and tracks which bytes each slot would hold."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.pool = BlockPool(12, clock=lambda: self.now)
        self.pool.quotas["capped"] = QUOTA
        self.memory, self.index, self.readers, self.writers = {}, set(), [], []
        self.pool.on_change = lambda keys, held: (
            self.index.update(keys) if held else self.index.difference_update(keys)
        )

    @rule(path=PATHS)
    def read(self, path):
        slots = self.pool.pin(chain(path))
        self.readers.append((slots, chain(path)[: len(slots)]))

    @rule(path=PATHS)
    def begin_write(self, path):
        keys = chain(path)
        held = self.pool.pin(keys)
        new = self.pool.reserve(len(keys) - len(held), LABELS[path[0]])
        self.memory.update(zip(new.tolist(), keys[len(held) :], strict=False))
        self.writers.append((np.concatenate((held, new)), keys, len(held)))

    @precondition(lambda self: self.writers)
    @rule(which=st.integers(0, 9), written=st.integers(0, 7))
    def end_write(self, which, written):
        slots, keys, start = self.writers.pop(which % len(self.writers))
        self.pool.commit(keys, start, slots[start:][:written], label=LABELS[keys[0].decode()])
        self.pool.release(slots)

    @rule(path=PATHS)
    def write(self, path):
        self.begin_write(path)
        self.end_write(len(self.writers) - 1, len(path))

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 9))
    def end_read(self, which):
        self.pool.release(self.readers.pop(which % len(self.readers))[0])

    @rule(path=PATHS)
    def drop(self, path):
        self.pool.drop([path.encode()])

    @rule(path=PATHS, lend=st.booleans())
    def hint(self, path, lend):
        (self.pool.lend if lend else self.pool.touch)(chain(path))

    @rule(adapters=st.sets(st.just("v1")))
    def retire(self, adapters):
        self.pool.retire(adapters)

    @rule(root=st.sampled_from("pqr"))
    def purge(self, root):
        kept = {key for key in self.index if not key.startswith(root.encode())}
        slots = self.pool.drop_where(LABELS[root].__eq__)
        assert self.index == kept
        self.readers.append((slots, [self.memory[slot] for slot in slots.tolist()]))

    @invariant()
    def is_sound(self):
        assert self.pool.usage().get("capped", 0) <= QUOTA
        self.pool.check()
        assert sum(self.pool.counts()) == self.pool.capacity
        assert self.index == set(self.pool.held_keys())
        assert all(len(key) == 1 or key[:-1] in self.pool for key in self.index)

    @invariant()
    def never_reuses_a_slot_in_use(self):
        for slots, keys, *_ in self.readers + self.writers:
            assert [self.memory[slot] for slot in slots.tolist()] == keys[: len(slots)]

    def teardown(self):
        for slots, *_ in self.readers + self.writers:
            self.pool.release(slots)
        self.now += 3600
        assert len(self.pool.reserve(self.pool.capacity)) == self.pool.capacity


TestPoolInvariants = PoolMachine.TestCase
TestPoolInvariants.settings = settings(max_examples=80, stateful_step_count=60)
