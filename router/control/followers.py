"""The controller's view of the other routers: who holds a lease, and on which revision."""

import time
from typing import NamedTuple

import msgspec

from kvstore.tasks import Pulse, wait_for

LEASE_SECONDS = 3.0
# A follower times its lease from before it asked, on a clock that may run a little slow.
_GRANTED_SECONDS = 1.05 * LEASE_SECONDS
# A follower that is cut off may still be finishing the requests that it last told of.
_REMEMBERED_SECONDS = 600.0


class Poll(msgspec.Struct):
    router: str
    revision: str
    in_use: set[str]
    """The adapter versions and replica ids of its running requests."""


class _Lease(NamedTuple):
    poll: Poll
    ends: float


class Followers:
    def __init__(self, unknown_leases: bool) -> None:
        """With `unknown_leases`, an earlier controller may have granted some that still run."""
        self._leases: dict[str, _Lease] = {}
        self._polled = Pulse()
        if unknown_leases:
            self.renew(Poll("", "", set()))

    def renew(self, poll: Poll) -> None:
        now = time.monotonic()
        self._leases[poll.router] = _Lease(poll, now + _GRANTED_SECONDS)
        self._leases = {
            router: lease
            for router, lease in self._leases.items()
            if now < lease.ends + _REMEMBERED_SECONDS
        }
        self._polled.fire()

    def in_use(self, leased_only: bool) -> set[str]:
        since = time.monotonic() - (0 if leased_only else _REMEMBERED_SECONDS)
        return {
            n for lease in self._leases.values() if lease.ends > since for n in lease.poll.in_use
        }

    async def acknowledged(self, revision: str) -> None:
        """Wait until every router has this revision or has lost its lease."""
        # A lease granted from now on comes with this revision, so only those running now count.
        behind = {router: lease.ends for router, lease in self._leases.items()}
        while True:
            behind = {
                router: ends
                for router, ends in behind.items()
                if ends > time.monotonic() and self._leases[router].poll.revision != revision
            }
            if not behind:
                return
            await wait_for(self._polled.next, min(behind.values()) - time.monotonic())
