"""Putting a router together, and the routes that it answers itself."""

import contextlib
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from kvstore import http
from kvstore.cost import Savings
from kvstore.http import ApiError
from kvstore.index import Index
from kvstore.stubs.kvmesh_pb2 import Report
from router.fleet import Fleet
from router.placement import Placer
from router.proxy import ROUTES, Proxy
from router.records import Records
from router.replica import Replica

_CONNECT_SECONDS = 5
# Below the five seconds after which vLLM's server closes an idle connection.
_KEEPALIVE_SECONDS = 4


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    redis_url: str = field(repr=False)
    secret: str = field(default="", repr=False)
    admin_key: str = field(default="", repr=False)


class Router:
    def __init__(
        self, settings: RouterSettings, index: Index, session: aiohttp.ClientSession
    ) -> None:
        self._settings, self._index = settings, index
        self._records = Records()
        self._savings = Savings()
        self._created = int(time.time())
        self.fleet = Fleet(index, session, settings.secret, self._add_report)
        proxy = Proxy(self.fleet, Placer(index), self._records, session)
        self.app = http.application()
        self.app.add_routes(
            [
                *(web.post(route, proxy.forward) for route in ROUTES),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/live", self._live),
                web.get("/admin/replicas", self._replicas),
                web.get("/admin/requests/{id}", self._request),
            ]
        )

    def _add_report(self, replica: Replica, report: Report) -> None:
        if self._records.add_report(report):
            reused = report.local_tokens + report.peer_tokens
            self._savings.add(replica.costs, report.prompt_tokens, reused)

    def _served(self) -> dict[str, dict[str, object]]:
        return {
            replica.description.model: {
                "id": replica.description.model,
                "object": "model",
                "created": self._created,
                "owned_by": "kvmesh",
                "max_model_len": replica.description.max_model_len,
            }
            for replica in self.fleet.replicas()
        }

    async def _models(self, call: web.Request) -> web.Response:
        return http.json_response({"object": "list", "data": list(self._served().values())})

    async def _model(self, call: web.Request) -> web.Response:
        name, served = call.match_info["name"], self._served()
        if name not in served:
            raise http.unknown_model(name, list(served))
        return http.json_response(served[name])

    async def _health(self, call: web.Request) -> web.Response:
        if not (ready := sum(replica.ready for replica in self.fleet.replicas())):
            raise ApiError(503, "No replica is ready.")
        return http.json_response({"ready_replicas": ready})

    async def _live(self, call: web.Request) -> web.Response:
        return http.json_response({})

    async def _replicas(self, call: web.Request) -> web.Response:
        self._require_admin(call)
        return http.json_response(
            {
                "replicas": [replica.summary() for replica in self.fleet.replicas()],
                "redis": self._index.available,
                "savings": {"requests": self._savings.requests, **self._savings.rates()},
            }
        )

    async def _request(self, call: web.Request) -> web.Response:
        self._require_admin(call)
        if record := await self._records.get(call.match_info["id"]):
            return http.json_response(record)
        raise ApiError(404, "This router has no record of that request.")

    def _require_admin(self, call: web.Request) -> None:
        http.require_key(call, self._settings.admin_key, "KVMESH_ADMIN_KEY")


@contextlib.asynccontextmanager
async def running_router(
    settings: RouterSettings, listener: socket.socket
) -> AsyncIterator[Router]:
    async with contextlib.AsyncExitStack() as stack:
        index = Index(settings.redis_url)
        stack.push_async_callback(index.close)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {settings.secret}"} if settings.secret else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        await stack.enter_async_context(session)
        router = Router(settings, index, session)
        stack.push_async_callback(router.fleet.close)
        await stack.enter_async_context(http.serving(router.app, listener))
        yield router
