"""Blocks pinned on behalf of peers. The owner cannot see a READ, so only time bounds one."""

from itertools import count
from typing import NamedTuple

from kvstore.tiers import Pinned

MAX_LEASE_SECONDS = 60.0
# The reader times the lease on its own clock, which may run a little slow.
_CLOCK_MARGIN = 1.05


class _Lease(NamedTuple):
    prefix: Pinned
    deadline: float


class Leases:
    def __init__(self) -> None:
        self._live: dict[int, _Lease] = {}
        self._numbers = count(1)

    def grant(self, prefix: Pinned, seconds: float, now: float) -> int:
        """Takes over the caller's pin."""
        number = next(self._numbers)
        self._live[number] = _Lease(prefix, now + seconds * _CLOCK_MARGIN)
        return number

    def release(self, number: int) -> None:
        if lease := self._live.pop(number, None):
            lease.prefix.release()

    def expire(self, now: float) -> int:
        expired = [number for number, lease in self._live.items() if lease.deadline <= now]
        for number in expired:
            self.release(number)
        return len(expired)
