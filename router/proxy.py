"""A request's way through the router: admit it, place it, and relay the engine's answer."""

import asyncio
import logging
import time
import uuid
from typing import NamedTuple, cast, get_args

import aiohttp
import msgspec
from aiohttp import web

from kvstore import http
from kvstore.adapters import staged_name
from kvstore.http import ApiError
from kvstore.identity import CacheMode
from router.access import Access, Caller
from router.control.seat import Seat
from router.fleet import Fleet
from router.keying import Query
from router.limits import Admission, decode_within_limits
from router.observe.journal import Journal
from router.observe.journey import Journey, Shape
from router.observe.record import Record
from router.outgoing import outgoing_body
from router.placement import COMPUTES_NOTHING, Placer
from router.relay import Relay, Rename
from router.replica import Replica

log = logging.getLogger(__name__)

# Each of these either delivers the tenant's salt to the engine or computes no KV.
ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize")
REPLICA_HEADER, REQUEST_HEADER = "x-kvmesh-replica", "x-request-id"
ADAPTER_HEADER, CACHE_HEADER = "x-kvmesh-adapter", "x-kvmesh-cache"
_MAX_ATTEMPTS = 3
# Until a replica has joined, any name gets as far as a record. No adapter's is longer.
_MAX_NAME = 256
_ROLLOUT_POLL_SECONDS = 0.1


class Envelope(msgspec.Struct):
    model: str
    cache_salt: str | None = None


class Target(NamedTuple):
    base: str
    adapter: str
    """The version that the request keeps to its end, or empty for the base model."""
    pin: str | None


class Proxy:
    def __init__(
        self,
        fleet: Fleet,
        placer: Placer,
        seat: Seat,
        access: Access,
        journal: Journal,
        session: aiohttp.ClientSession,
    ) -> None:
        self._fleet, self._placer, self._seat, self._access = fleet, placer, seat, access
        self._journal, self._session = journal, session
        self._admission = Admission()

    async def forward(self, call: web.Request) -> web.StreamResponse:
        self._journal.metrics.arrivals.labels(call.path).inc()
        try:
            caller = self._access.caller(call, self._seat.record)
            async with self._admission.body(call) as body:
                return await self._route(call, caller, body)
        except ApiError as error:
            if REQUEST_HEADER not in error.headers:
                self._journal.metrics.turn_away(error.status)
            raise

    async def _route(self, call: web.Request, caller: Caller, body: bytes) -> web.StreamResponse:
        started = time.monotonic()
        fields = decode_within_limits(body)
        try:
            request = msgspec.convert(fields, Envelope)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"Invalid request: {error}") from None
        target = self._target(call, caller, request.model)
        cache = _cache_asked_for(call) if caller.may_pin else None
        salt = self._seat.record.scope(caller.tenant).salt(request.cache_salt, cache or "shared")
        inside = staged_name(target.adapter) if target.adapter else target.base
        record = Record(
            id=uuid.uuid4().hex,
            time=time.time(),
            tenant=caller.tenant,
            route=call.path,
            stream=bool(fields.get("stream")),
            cache=cache,
            model=request.model[:_MAX_NAME],
            base_model=target.base[:_MAX_NAME],
            adapter=target.adapter or None,
        )
        body = outgoing_body(fields, call.path, record.id, inside, salt)
        shape = Shape(0) if call.path == COMPUTES_NOTHING else Shape.of(fields)
        del fields
        query = Query(
            record.id, caller.tenant, call.path, body, salt, target.adapter, cache or "shared"
        )
        shares = cache != "local" and self._shares(caller.tenant)
        journey = Journey(record, started, shape, target.pin is not None, shares)
        self._journal.begin(journey)
        try:
            with self._seat.using(target.adapter):
                return await self._place(call, query, target, journey)
        except ApiError as error:
            record.status = error.status
            record.outcome = "refused" if error.status < 500 else "failed"
            error.headers[REQUEST_HEADER] = record.id
            raise
        except Exception:
            record.status, record.outcome = 500, "failed"
            raise
        finally:
            self._journal.end(journey)

    def _shares(self, tenant: str) -> bool:
        control = self._seat.record
        unshared = control.unshared_tenants
        return not unshared or control.owner(tenant) not in map(control.owner, unshared)

    def _target(self, call: web.Request, caller: Caller, model: str) -> Target:
        pin = call.headers.get(REPLICA_HEADER) if caller.may_pin else None
        adapter = self._seat.record.adapter_for(caller.tenant, model)
        bases = sorted(self._fleet.models)
        if model not in bases and not self._seat.confirmed:
            raise ApiError(
                503, "This router cannot confirm adapters' versions with the controller."
            )
        if adapter:
            return Target(adapter.base, adapter.version, pin)
        if bases and model not in bases:
            raise http.unknown_model(model, bases)
        return Target(model, "", pin)

    async def _place(
        self, call: web.Request, query: Query, target: Target, journey: Journey
    ) -> web.StreamResponse:
        failed: set[Replica] = set()
        record = journey.record

        def allowed(replica: Replica) -> bool:
            wanted = target.pin in (None, replica.id) and replica not in failed
            return wanted and replica.ready and replica.id != self._seat.record.draining

        while len(failed) < _MAX_ATTEMPTS:
            serving = [r for r in self._fleet.replicas() if r.description.model == target.base]
            if not any(map(allowed, serving)):
                if not self._seat.record.rolling:
                    break
                await asyncio.sleep(_ROLLOUT_POLL_SECONDS)
                journey.waited += _ROLLOUT_POLL_SECONDS
                continue
            found = await self._placer.locate(query, [r for r in serving if r.ready])
            turn = self._placer.book(query, found, allowed, lambda: record.outcome == "ok")
            async with turn as booking:
                if booking is None or not allowed(booking.replica):
                    continue
                journey.book(booking, found)
                with self._seat.using(booking.replica.id):
                    response = await self._try(call, query, booking.replica, journey)
                    if response is not None:
                        return response
                failed.add(booking.replica)
                journey.start_again()
        raise self._no_replica(target, record)

    async def _try(
        self, call: web.Request, query: Query, replica: Replica, journey: Journey
    ) -> web.StreamResponse | None:
        record = journey.record
        headers, rename = {REQUEST_HEADER: record.id, REPLICA_HEADER: replica.id}, None
        if query.adapter:
            try:
                await self._seat.deliver(replica, query.adapter)
            except ApiError as error:
                record.failure = f"it cannot load the adapter. {error}"
                return None
            headers[ADAPTER_HEADER] = query.adapter
            rename = Rename.of(staged_name(query.adapter), record.model)
        url = replica.description.url + call.path
        sent = {"Content-Type": "application/json", REQUEST_HEADER: record.id}
        relay = Relay(call, headers, rename, journey)
        journey.sent = time.monotonic()
        try:
            async with (
                self._fleet.while_alive(replica),
                self._session.post(url, data=query.body, headers=sent) as answer,
            ):
                return await relay.run(answer)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            if call.transport and not call.transport.is_closing():
                log.warning("Replica %s dropped a request: %s", replica.id, type(error).__name__)
            return await relay.broken()

    def _no_replica(self, target: Target, record: Record) -> ApiError:
        known = self._fleet.replicas()
        ready = ", ".join(replica.id for replica in known if replica.ready)
        if record.replica:
            cause = record.failure or "it gave no answer."
            return ApiError(503, f"No replica can take over from {record.replica}: {cause}")
        if target.pin is not None and target.pin not in (replica.id for replica in known):
            return ApiError(404, f"No replica is named {target.pin[:200]!r}. Ready: {ready}.")
        return ApiError(503, "No replica is ready.")


def _cache_asked_for(call: web.Request) -> CacheMode | None:
    mode = call.headers.get(CACHE_HEADER)
    if mode is not None and mode not in get_args(CacheMode):
        raise ApiError(400, f"{CACHE_HEADER} must be one of: {', '.join(get_args(CacheMode))}.")
    return cast(CacheMode | None, mode)
