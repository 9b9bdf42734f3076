"""The caches that kvmesh does not own: an engine's pages, and the peers' host caches."""

from collections import OrderedDict
from collections.abc import Sequence

from kvstore.pool import leading


class LruCache:
    """Blocks in use are held by count. The rest go least recently used first, as in vLLM."""

    def __init__(self, capacity: int, keeps: bool = True) -> None:
        self.capacity, self._keeps = capacity, keeps
        self._users: dict[bytes, int] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self._private = 0
        """Blocks in use that have no key: being computed, or holding answers."""

    def match(self, keys: Sequence[bytes]) -> int:
        return leading(keys, self._users)

    def used(self) -> int:
        return len(self._users) - len(self._idle) + self._private

    def acquire(self, held: Sequence[bytes], more: int) -> bool:
        """Take these cached blocks and `more` empty ones. One request alone always fits."""
        idle = [key for key in held if key in self._idle]
        if self.used() and self.used() + len(idle) + more > self.capacity:
            return False
        for key in idle:
            del self._idle[key]
        for key in held:
            self._users[key] += 1
        self._private += more
        self._trim()
        return True

    def name(self, keys: Sequence[bytes]) -> int:
        """Give keys to private blocks that are now computed. Returns how many took one."""
        if not self._keeps:
            return 0
        for key in keys:
            self._users[key] = self._users.get(key, 0) + 1
            self._idle.pop(key, None)
        self._private -= len(keys)
        return len(keys)

    def release(self, named: Sequence[bytes], private: int) -> None:
        self._private -= private
        for key in reversed(named):
            self._users[key] -= 1
            if not self._users[key]:
                self._idle[key] = None

    def insert(self, keys: Sequence[bytes]) -> None:
        """Record a use, for a cache whose blocks are never in use."""
        for key in reversed(keys):
            self._users[key] = 0
            self._idle[key] = None
            self._idle.move_to_end(key)
        self._trim()

    def _trim(self) -> None:
        for _ in range(min(len(self._users) + self._private - self.capacity, len(self._idle))):
            del self._users[self._idle.popitem(last=False)[0]]
