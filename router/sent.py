"""A router's memory of the prefixes that one replica has computed."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from kvstore.pool import leading

_MAX_BLOCKS = 1 << 16


class SentPrefixes:
    """It covers what the index does not: the engine's own cache, and Redis being away.

    Each block is stamped with a count of the blocks that had entered the engine by its last use.
    The engine's cache is LRU, so it has about those stamped within its size of the present.
    """

    def __init__(self, store_blocks: int, engine_blocks: int) -> None:
        self.capacity = min(max(store_blocks, engine_blocks), _MAX_BLOCKS)
        self._engine_blocks = engine_blocks
        self._stamps: OrderedDict[bytes, int] = OrderedDict()
        self._entered = 0

    def match(self, keys: Sequence[bytes]) -> int:
        return leading(keys, self._stamps)

    def in_engine(self, keys: Sequence[bytes], guess: int = 0) -> int:
        """Replicas mostly hold the same part of a prompt, so the last answer is a good `guess`."""
        stamp, gone = self._stamps.get, self._entered - self._engine_blocks
        if guess and stamp(keys[guess - 1], gone) <= gone:
            if stamp(keys[0], gone) <= gone:
                return 0
        elif guess == len(keys) or stamp(keys[guess], gone) <= gone:
            return guess
        return bisect_left(keys, True, key=lambda key: stamp(key, gone) <= gone)

    def insert(self, keys: Sequence[bytes]) -> None:
        self.displace(len(keys) - self.in_engine(keys))
        stamps, now = self._stamps, self._entered
        # Last block first, so that a prefix is forgotten from its end.
        for key in reversed(keys[: self.capacity]):
            stamps[key] = now
            stamps.move_to_end(key)
        for _ in range(len(stamps) - self.capacity):
            stamps.popitem(last=False)

    def displace(self, blocks: int) -> None:
        """Count blocks that entered the engine, whichever router sent them."""
        self._entered += blocks
