"""Putting a router together, and the routes that it answers itself."""

import contextlib
import socket
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from kvstore import http, tls
from kvstore.http import ApiError
from kvstore.index import Index
from kvstore.network import reachable_url
from kvstore.redis_client import redis_host
from kvstore.tasks import Background
from router.access import Access
from router.control.routes import ControlRoutes, sharing_summary
from router.control.seat import Seat
from router.control.state import Mirror, StateDirectory
from router.fleet import Fleet
from router.observe.journal import Journal
from router.observe.overview import describe_replica
from router.observe.routers import Routers
from router.observe.routes import ObserveRoutes
from router.placement import Placer
from router.proxy import ROUTES, Proxy
from router.settings import RouterSettings

_CONNECT_SECONDS = 5
# With the worker's own lookup, a frozen Redis then costs a request under 100 ms.
_LOOKUP_SECONDS = 0.035
# Below the five seconds after which vLLM's server closes an idle connection.
_KEEPALIVE_SECONDS = 4


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        url: str,
        index: Index,
        state: StateDirectory,
        mirror: Mirror,
        session: aiohttp.ClientSession,
        journal: Journal,
    ) -> None:
        self.url = url
        self._index, self._access = index, Access(settings)
        self._savings, self.routers = journal.savings, Routers(settings, url, journal, session)
        self._created = int(time.time())
        self.fleet = Fleet(index, session, settings.secret, journal.on_status)
        self.seat = Seat(settings, state, mirror, url, self.fleet, session)
        self._placer = Placer(index, settings.max_held)
        proxy = Proxy(self.fleet, self._placer, self.seat, self._access, journal, session)
        observe = ObserveRoutes(
            access=self._access,
            seat=self.seat,
            fleet=self.fleet,
            placer=self._placer,
            index=index,
            journal=journal,
            routers=self.routers,
        )
        self.app = http.application()
        self.app.add_routes(
            [
                *(web.post(route, proxy.forward) for route in ROUTES),
                *ControlRoutes(settings, self.seat, self._access, self.fleet, session).routes(),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/live", self._live),
                web.get("/admin/replicas", self._replicas),
                *observe.routes(),
            ]
        )

    def _served(self, call: web.Request) -> dict[str, dict[str, object]]:
        """What this caller may see."""
        record = self.seat.record
        tenant = self._access.caller(call, record).tenant
        bases = self.fleet.models
        details: dict[str, dict[str, object]] = {
            name: {"max_model_len": length} for name, length in bases.items()
        }
        for name in record.adapters:
            if adapter := record.adapter_for(tenant, name):
                details[name] = {"parent": adapter.base, "version": adapter.version}
        common = {"object": "model", "created": self._created, "owned_by": "kvmesh"}
        return {name: {"id": name, **common, **more} for name, more in details.items()}

    async def _models(self, call: web.Request) -> web.Response:
        return http.json_response({"object": "list", "data": list(self._served(call).values())})

    async def _model(self, call: web.Request) -> web.Response:
        name, served = call.match_info["name"], self._served(call)
        if name not in served:
            raise http.unknown_model(name, list(served))
        return http.json_response(served[name])

    async def _health(self, call: web.Request) -> web.Response:
        ready = sum(replica.ready for replica in self.fleet.replicas())
        # During a weight update requests wait, so a load balancer should keep sending them.
        if not (self.seat.record.rolling or ready):
            raise ApiError(503, "No replica is ready.")
        return http.json_response({"ready_replicas": ready})

    async def _live(self, call: web.Request) -> web.Response:
        return http.json_response({})

    async def _replicas(self, call: web.Request) -> web.Response:
        self._access.require_admin(call, self.seat.record)
        return http.json_response(
            {
                "replicas": [
                    describe_replica(replica, self.seat.record)
                    | {
                        "adapters": sorted(replica.status.adapters),
                        "resident_adapters": list(replica.status.resident_adapters),
                        "links": [
                            MessageToDict(link, True, preserving_proto_field_name=True)
                            for link in replica.status.links
                        ],
                        "slow_transport": replica.status.slow_transport or None,
                        "not_sharing": replica.status.not_sharing or None,
                    }
                    for replica in self.fleet.replicas()
                ],
                "held": self._placer.held,
                "redis": self._index.available,
                "controller": self.seat.controller is not None,
                "confirmed": self.seat.confirmed,
                "epoch": self.seat.record.fleet_epoch,
                "sharing": sharing_summary(self.seat.record),
                "savings": {"requests": self._savings.requests, **self._savings.rates()},
            }
        )


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings, listener: socket.socket
) -> AsyncIterator[Router]:
    """It follows the fleet while the block runs. The caller serves its `app` on `listener`."""
    async with contextlib.AsyncExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(Journal(settings)))
        index = Index(settings.redis_url, patience=_LOOKUP_SECONDS)
        stack.push_async_callback(index.close)
        mirror = Mirror(settings.redis_url)
        stack.push_async_callback(mirror.close)
        state = stack.enter_context(contextlib.closing(StateDirectory(settings.state_dir)))
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=tls.client_context()
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {settings.secret}"} if settings.secret else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        await stack.enter_async_context(session)
        url = reachable_url(listener, bool(settings.tls), toward=redis_host(settings.redis_url))
        router = Router(settings, url, index, state, mirror, session, journal)
        stack.push_async_callback(router.routers.close)
        stack.push_async_callback(router.fleet.close)
        await router.seat.take()
        background = Background()
        stack.push_async_callback(background.close)
        background.spawn(router.seat.run())
        background.spawn(router.routers.run())
        yield router
