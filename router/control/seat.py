"""A router's place in the fleet's control: it is the controller, or it follows it."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator

import aiohttp
import msgspec

from kvstore.http import ApiError
from router.control.controller import Controller
from router.control.followers import LEASE_SECONDS, Followers, Poll
from router.control.record import ControlRecord
from router.control.state import Mirror, Mirrored, StateDirectory
from router.fleet import Fleet
from router.replica import Replica
from router.settings import RouterSettings

log = logging.getLogger(__name__)

FOLLOW_ROUTE, DELIVER_ROUTE = "/admin/control/follow", "/admin/control/deliver"
_RETRY_SECONDS = 0.25


class Wanted(msgspec.Struct):
    incarnation: str
    version: str


class Seat:
    def __init__(
        self,
        settings: RouterSettings,
        state: StateDirectory,
        mirror: Mirror,
        url: str,
        fleet: Fleet,
        session: aiohttp.ClientSession,
    ) -> None:
        self._settings, self._state, self._mirror, self._url = settings, state, mirror, url
        self._fleet, self._session = fleet, session
        self._id = uuid.uuid4().hex
        self._in_use: Counter[str] = Counter()
        self._followed: Mirrored | None = None
        self._confirmed_lineage = ""
        self._lease_ends = 0.0
        self.controller: Controller | None = None

    @property
    def record(self) -> ControlRecord:
        if self.controller:
            return self.controller.record
        if self._followed:
            return self._followed.record
        raise ApiError(503, "This router has not reached the controller yet.")

    @property
    def confirmed(self) -> bool:
        """Whether `record` is known to be the latest."""
        return self.controller is not None or time.monotonic() < self._lease_ends

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Keeps an adapter version from being removed, or a replica from being replaced."""
        self._in_use[name] += 1
        try:
            yield
        finally:
            self._in_use[name] -= 1
            if not self._in_use[name]:
                del self._in_use[name]

    async def deliver(self, replica: Replica, version: str) -> None:
        """Send the replica this adapter version if it lacks it. Raises ApiError with the reason."""
        if version in replica.status.adapters:
            return
        if self.controller:
            if error := await self.controller.delivery.put(replica, version):
                raise error
            return
        wanted = msgspec.json.encode(Wanted(replica.card.incarnation, version))
        status, body = await self.ask_controller("POST", DELIVER_ROUTE, wanted)
        if status != 200:
            raise ApiError(status, msgspec.json.decode(body)["error"]["message"])

    async def ask_controller(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        headers = {"Authorization": f"Bearer {self._settings.admin_key}"}
        if self._followed and self._followed.controller_url != self._url:
            url = self._followed.controller_url + path
            with contextlib.suppress(aiohttp.ClientError):
                async with self._session.request(method, url, data=body, headers=headers) as got:
                    return got.status, await got.read()
        raise ApiError(
            503, "The controller, which is in the fleet's first router, does not answer."
        )

    async def take(self) -> None:
        """Become the controller if this router's state directory is the fleet's."""
        seen = await self._mirror.read()
        if seen and (not self._confirmed_lineage or seen.record.lineage <= self._confirmed_lineage):
            self._adopt(seen)
        if not self._state.try_lock():
            return
        stored = self._state.read()
        rivals = [seen.record.lineage if seen else "", self._confirmed_lineage]
        if any(rival and (stored is None or rival < stored.lineage) for rival in rivals):
            return
        record = stored or self._inherited()
        record.configured, record.version = self._settings.tenants, record.version + 1
        record.rolling, record.draining = False, None
        self._state.write(record)
        followers = Followers(unknown_leases=stored is not None)
        self.controller = Controller(
            record, followers, self._state, self._mirror, self._url, self._fleet, self._in_use
        )

    async def run(self) -> None:
        while True:
            if self.controller:
                await self.controller.run()
                log.warning("A router with an older state directory is now the controller")
                self.controller = None
            elif not await self._follow():
                await asyncio.sleep(_RETRY_SECONDS)
                await self.take()

    def _inherited(self) -> ControlRecord:
        """A lost controller's keys and epochs outlive it. Its adapters' files do not."""
        record = self._followed.record.copy() if self._followed else ControlRecord()
        record.adapters = {}
        record.begin_lineage()
        return record

    def _adopt(self, news: Mirrored) -> None:
        held = self._followed.record if self._followed else None
        if not held or held.lineage != news.record.lineage or held.version <= news.record.version:
            self._followed = news

    async def _follow(self) -> bool:
        if not self._followed:
            return False
        asked = time.monotonic()
        poll = msgspec.json.encode(Poll(self._id, self.record.revision, set(self._in_use)))
        try:
            async with asyncio.timeout(LEASE_SECONDS):
                status, body = await self.ask_controller("POST", FOLLOW_ROUTE, poll)
        except (ApiError, TimeoutError):
            return False
        if status != 200:
            if self._lease_ends >= 0:
                log.warning("The controller refuses this router: %s", body.decode(errors="replace"))
            self._lease_ends = -1
            return False
        if record := msgspec.json.decode(body, type=ControlRecord | None):
            self._followed = Mirrored(self._followed.controller_url, record)
        self._confirmed_lineage, self._lease_ends = self.record.lineage, asked + LEASE_SECONDS
        return True
