import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvstore.pool import BlockPool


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


PATHS = st.text("ab", min_size=1, max_size=7)


class PoolMachine(RuleBasedStateMachine):
    """Interleaves readers and writers, and tracks which bytes each slot would hold."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(12)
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
        new = self.pool.reserve(len(keys) - len(held))
        self.memory.update(zip(new.tolist(), keys[len(held) :], strict=False))
        self.writers.append((np.concatenate((held, new)), keys, len(held)))

    @precondition(lambda self: self.writers)
    @rule(which=st.integers(0, 9), written=st.integers(0, 7))
    def end_write(self, which, written):
        slots, keys, start = self.writers.pop(which % len(self.writers))
        self.pool.commit(keys, start, slots[start:][:written])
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

    @invariant()
    def is_sound(self):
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
        assert len(self.pool.reserve(self.pool.capacity)) == self.pool.capacity


TestPoolInvariants = PoolMachine.TestCase
TestPoolInvariants.settings = settings(max_examples=80, stateful_step_count=60)
