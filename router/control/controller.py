"""The one writer of the control record."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from kvstore.adapters import locate_adapter
from kvstore.errors import KVMeshError
from kvstore.http import ApiError
from kvstore.tasks import Pulse, run_to_end, wait_for
from router.control.delivery import Delivery
from router.control.followers import Followers, Poll
from router.control.record import Adapter, ControlRecord
from router.control.state import Mirror, Mirrored, StateDirectory
from router.fleet import Fleet
from router.replica import Replica

log = logging.getLogger(__name__)

_UPKEEP_SECONDS = 0.5
_POLL_HOLD_SECONDS = 1.0
_CONFIGURE_SECONDS = 10.0


class Controller:
    def __init__(
        self,
        record: ControlRecord,
        followers: Followers,
        state: StateDirectory,
        mirror: Mirror,
        url: str,
        fleet: Fleet,
        in_use: Counter[str],
    ) -> None:
        self.record, self.followers = record, followers
        self.delivery = Delivery(state.adapters, fleet)
        self._state, self._mirror, self._url = state, mirror, url
        self._fleet, self._in_use = fleet, in_use
        self._changed = Pulse()
        self._working: set[str] = set()
        """Adapter versions that fitted the weights before a replica was replaced."""
        self._writing, self._mirroring = asyncio.Lock(), asyncio.Lock()
        # Held from staging an adapter until the record names it, so that no sweep removes it.
        self._files = asyncio.Lock()

    async def run(self) -> None:
        """Returns only if another controller comes first."""
        upkeep = asyncio.create_task(self._keep_up())
        try:
            while await self._claim():
                await asyncio.sleep(2 * _UPKEEP_SECONDS)
        finally:
            upkeep.cancel()

    @contextlib.asynccontextmanager
    async def change(self) -> AsyncIterator[ControlRecord]:
        """Edit the record. On leaving, it is durable and no router acts on the old one."""
        async with self._writing:
            draft = self.record.copy()
            yield draft
            draft.version += 1
            await run_to_end(self._commit(draft))
        await self._configure_replicas()

    async def answer(self, poll: Poll) -> ControlRecord | None:
        """The record, as soon as it differs from the follower's. Either way renews its lease."""
        self.followers.renew(poll)
        if poll.revision == self.record.revision:
            await wait_for(self._changed.next, _POLL_HOLD_SECONDS)
        return None if poll.revision == self.record.revision else self.record

    async def load_adapter(
        self, name: str, source: str, base: str, tenants: list[str] | None
    ) -> Adapter:
        """`tenants` of None keeps an existing limit, and an empty list lifts it."""
        folder = await asyncio.to_thread(locate_adapter, source)
        async with self._files:
            version = await run_to_end(asyncio.to_thread(self._state.adapters.stage, folder))
            replicas = [r for r in self._ready() if r.description.model == base]
            errors = await asyncio.gather(*(self.delivery.put(r, version) for r in replicas))
            # A replica that could not be asked gets it before its first request for it.
            refusals = [error for error in errors if error and error.status < 500]
            if refusals or all(errors):
                unasked = ApiError(503, "No replica is ready to check the adapter.")
                raise next(filter(None, [*refusals, *errors]), unasked)
            async with self.change() as record:
                old = record.adapters.get(name) or Adapter(base, version)
                previous = old.previous if old.version == version else old.version
                limit = old.tenants if tenants is None else tenants or None
                record.adapters[name] = new = Adapter(base, version, previous, limit)
        return new

    async def sweep(self) -> None:
        async with self._files, self._writing:
            running = {*self._in_use, *self.followers.in_use(leased_only=False)}
            await self.delivery.remove_all_but(self.record.versions() | running)

    async def drain(self, replica: str | None) -> None:
        """Send no more requests to this replica, and wait for those that it has.

        With None, the one that was draining serves again, unless it refuses an adapter.
        """
        if replica is None:
            await self._check_adapters_fit(self.record.draining)
        else:
            self._working.update(v for ready in self._ready() for v in ready.status.adapters)
        async with self.change() as record:
            record.draining = replica
        while replica in self._in_use or replica in self.followers.in_use(leased_only=True):
            await asyncio.sleep(0.05)

    async def answer_mismatches(self) -> None:
        found = [
            mismatch
            for replica in self._ready()
            for mismatch in replica.status.mismatches
            if mismatch.fleet_epoch == self.record.fleet_epoch
        ]
        if not found:
            return
        async with self.change() as record:
            record.raise_fleet_epoch()
            for mismatch in found:
                reason = f"its KV failed verification (key {mismatch.key_prefix})"
                record.unshared_replicas[mismatch.source] = reason
                log.error("%s stops sharing: %s, %s", mismatch.source, reason, mismatch.identity)

    async def _check_adapters_fit(self, name: str | None) -> None:
        for replica in (replica for replica in self._ready() if replica.id == name):
            for adapter_name, adapter in self.record.adapters.items():
                if adapter.version in self._working:
                    error = await self.delivery.put(replica, adapter.version)
                    if error and error.status < 500:
                        raise KVMeshError(f"Adapter {adapter_name!r} does not fit: {error}")

    async def _commit(self, draft: ControlRecord) -> None:
        await asyncio.to_thread(self._state.write, draft)
        self.record = draft
        self._changed.fire()
        await asyncio.gather(self.followers.acknowledged(draft.revision), self._claim())

    async def _claim(self) -> bool:
        async with self._mirroring:
            return await self._mirror.claim(Mirrored(self._url, self.record))

    async def _keep_up(self) -> None:
        chores: list[Callable[[], Awaitable[None]]]
        chores = [self._configure_replicas, self.answer_mismatches, self.sweep]
        while True:
            for chore in chores:
                try:
                    await chore()
                except Exception:  # Upkeep must outlive any one failure, such as a full disk.
                    log.exception("The controller's upkeep failed")
            await asyncio.sleep(_UPKEEP_SECONDS)

    async def _configure_replicas(self) -> None:
        record = self.record
        behind = [r for r in self._ready() if r.status.policy != record.revision]
        await asyncio.gather(*(self._configure(replica, record) for replica in behind))

    async def _configure(self, replica: Replica, record: ControlRecord) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):  # Upkeep tries again.
            policy = record.policy(replica.id)
            await self._fleet.call(replica, "Configure", policy, _CONFIGURE_SECONDS)

    def _ready(self) -> list[Replica]:
        return [replica for replica in self._fleet.replicas() if replica.ready]
