"""The routes that show what the fleet has done. All are the operator's: a tenant sees none."""

import asyncio
from collections import Counter
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from kvstore import http
from kvstore.http import ApiError
from kvstore.index import Index
from kvstore.line_log import DROPPED
from router.access import Access
from router.control.record import ControlRecord
from router.control.seat import Seat
from router.fleet import Fleet
from router.observe import dashboard
from router.observe.explain import Explainer, Question
from router.observe.fleet_metrics import Snapshot
from router.observe.journal import KEPT, Journal
from router.observe.overview import WINDOW, overview
from router.observe.record import trace_line
from router.observe.routers import OWN_ROUTE, Routers, Wanted
from router.placement import Placer

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_DEFAULT_LIMIT = "100"


class Ids(msgspec.Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], msgspec.Meta(max_length=KEPT)]


class ObserveRoutes:
    def __init__(
        self,
        *,
        access: Access,
        seat: Seat,
        fleet: Fleet,
        placer: Placer,
        index: Index,
        journal: Journal,
        routers: Routers,
    ) -> None:
        self._access, self._seat, self._fleet, self._placer = access, seat, fleet, placer
        self._index, self._journal, self._routers = index, journal, routers
        self._explainer = Explainer(fleet, placer, journal.history)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._guarded(self._metrics)),
            web.get("/admin/requests", self._guarded(self._latest)),
            web.post("/admin/requests", self._guarded(self._many)),
            web.post(OWN_ROUTE, self._guarded(self._own)),
            web.get("/admin/requests/{id}", self._guarded(self._one)),
            web.get("/admin/trace", self._guarded(self._trace)),
            web.post("/admin/explain", self._guarded(self._explain)),
            web.get("/admin/overview", self._guarded(self._overview)),
            web.get("/dashboard", self._dashboard),
        ]

    def _guarded(self, handler: Handler) -> Handler:
        async def handle(call: web.Request) -> web.StreamResponse:
            self._admit(call)
            return await handler(call)

        return handle

    def _admit(self, call: web.Request) -> None:
        """With a key it needs no control record, so a router that has none can still be watched."""
        if not self._access.require_admin_key(call):
            self._access.require_admin(call, self._seat.record)

    def _control(self) -> ControlRecord:
        try:
            return self._seat.record
        except ApiError:
            return ControlRecord()

    async def _metrics(self, call: web.Request) -> web.Response:
        journal, snapshot = self._journal, Snapshot()
        await journal.settled()
        control, replicas = self._control(), self._fleet.replicas()
        snapshot.add("ready_replicas", sum(replica.ready for replica in replicas))
        snapshot.add("held_requests", self._placer.held)
        snapshot.add("redis_up", self._index.available)
        snapshot.add("control_confirmed", self._seat.confirmed)
        snapshot.add("request_log_dropped_total", journal.counters[DROPPED])
        snapshot.add_rates(journal.savings.rates())
        snapshot.add_adapters(control)
        # Two live replicas of one name would repeat a series, and Prometheus refuses that.
        for replica in {replica.id: replica for replica in replicas}.values():
            snapshot.add_replica(replica, control)
            await asyncio.sleep(0)
        text = await asyncio.to_thread(
            lambda: generate_latest(journal.metrics.registry) + generate_latest(snapshot)
        )
        return web.Response(body=text, headers={"Content-Type": _PROMETHEUS_TEXT})

    async def _one(self, call: web.Request) -> web.Response:
        records, unreachable = await self._routers.everyones(Wanted([call.match_info["id"]]))
        if not records:
            silent = f" No answer came from {', '.join(unreachable)}." if unreachable else ""
            raise ApiError(404, f"No router has a record of that request.{silent}")
        return http.json_response(records[0])

    async def _many(self, call: web.Request) -> web.Response:
        ids = list(dict.fromkeys(http.decode(await call.read(), Ids).ids))
        records, unreachable = await self._routers.everyones(Wanted(ids))
        found = {record.id: record for record in records}
        return http.json_response(
            {
                "records": [found[name] for name in ids if name in found],
                "missing": [name for name in ids if name not in found],
                "unreachable": unreachable,
            }
        )

    async def _own(self, call: web.Request) -> web.Response:
        return http.json_response(await self._routers.own(http.decode(await call.read(), Wanted)))

    async def _latest(self, call: web.Request) -> web.Response:
        text = call.query.get("limit", _DEFAULT_LIMIT)
        if not (text.isdecimal() and len(text) < 10 and 1 <= (limit := int(text)) <= KEPT):
            raise ApiError(400, f"`limit` must be a whole number from 1 to {KEPT}.", param="limit")
        records, unreachable = await self._routers.everyones(Wanted(latest=limit))
        records.sort(key=lambda record: -record.time)
        return http.json_response({"records": records[:limit], "unreachable": unreachable})

    async def _trace(self, call: web.Request) -> web.Response:
        records, unreachable = await self._routers.everyones(Wanted(latest=KEPT))
        if unreachable:
            raise ApiError(503, f"A trace would lack the requests of {', '.join(unreachable)}.")
        records.sort(key=lambda record: record.time)
        if not (lines := [line for record in records if (line := trace_line(record))]):
            raise ApiError(409, "No record has block ids: start the routers with --record-blocks.")
        # A trace has one block size, and a fleet of several models may have more.
        ((size, _),) = Counter(line["block_size"] for line in lines).most_common(1)
        body = msgspec.json.Encoder().encode_lines(x for x in lines if x["block_size"] == size)
        return web.Response(body=body, content_type="application/jsonl")

    async def _explain(self, call: web.Request) -> web.Response:
        question = http.decode(await call.read(), Question)
        await self._journal.settled()
        return http.json_response(await self._explainer.explain(question, self._seat.record))

    async def _overview(self, call: web.Request) -> web.Response:
        wanted = Wanted(latest=WINDOW, with_blocks=False)
        records, unreachable = await self._routers.everyones(wanted)
        own = {
            "held": self._placer.held,
            "redis": self._index.available,
            "confirmed": self._seat.confirmed,
            "unreachable": unreachable,
        }
        return http.json_response(overview(records, self._fleet.replicas(), self._control()) | own)

    async def _dashboard(self, call: web.Request) -> web.Response:
        try:
            self._admit(call)
        except ApiError as error:
            return dashboard.page(error.status)
        return dashboard.page(200)
