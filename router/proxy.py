"""A request's way through the router: check it, place it, and relay the engine's answer."""

import contextlib
import logging
import time
import uuid

import aiohttp
import msgspec
from aiohttp import web

from kvstore import http
from kvstore.http import ApiError
from kvstore.identity import OPEN_TENANT, Scope
from router.fleet import Fleet
from router.placement import Placer, Query
from router.records import Record, Records
from router.replica import Replica

log = logging.getLogger(__name__)

# Each of these either delivers the tenant's salt to the engine or computes no KV.
ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize")
REPLICA_HEADER, REQUEST_HEADER = "x-kvmesh-replica", "x-request-id"
# With these a client could reach another's blocks, or jump the queue.
_ROUTERS_FIELDS = ("cache_salt", "priority", "kv_transfer_params", "request_id")
_CONVERSATIONS = ("messages", "input", "system")
_MAX_ATTEMPTS = 3


class Envelope(msgspec.Struct):
    model: str
    cache_salt: str | None = None


class Proxy:
    def __init__(
        self, fleet: Fleet, placer: Placer, records: Records, session: aiohttp.ClientSession
    ) -> None:
        self._fleet, self._placer, self._records, self._session = fleet, placer, records, session

    async def forward(self, call: web.Request) -> web.StreamResponse:
        started = time.monotonic()
        body = await call.read()
        request = http.decode(body, Envelope)
        replicas = self._serving(request.model)
        choices = _pinned(call, replicas)
        salt = Scope.of_tenant(OPEN_TENANT).salt(request.cache_salt)
        record = Record(id=uuid.uuid4().hex, tenant=OPEN_TENANT, model=request.model)
        query = Query(record.id, record.tenant, call.path, _outgoing(body, salt), salt)
        found = await self._placer.locate(query, replicas)
        self._records.add(record)
        while record.attempts < _MAX_ATTEMPTS:
            async with self._placer.book(
                query, found, lambda r: r.ready and r in choices
            ) as booking:
                if booking is None:
                    break
                replica, prediction, record.prompt_tokens = booking
                record.attempts += 1
                record.replica, record.routing_ms = replica.id, 1e3 * (time.monotonic() - started)
                record.predicted_cached_tokens = prediction.cached_tokens
                record.predicted_ttft_ms = record.routing_ms + 1e3 * prediction.ttft
                try:
                    return await self._relay(call, replica, query.body, record, started)
                except aiohttp.ClientError as error:
                    log.warning("Replica %s dropped a request: %r", replica.id, error)
                    choices.remove(replica)
        record.status = 503
        raise ApiError(503, f"Replica {record.replica} failed, and no other can take the request.")

    def _serving(self, model: str) -> list[Replica]:
        known = self._fleet.replicas()
        models = sorted({replica.description.model for replica in known})
        if models and model not in models:
            raise http.unknown_model(model, models)
        if replicas := [r for r in known if r.ready and r.description.model == model]:
            return replicas
        raise ApiError(503, "No replica is ready.")

    async def _relay(
        self, call: web.Request, replica: Replica, body: bytes, record: Record, started: float
    ) -> web.StreamResponse:
        """Raises only while the client has had nothing, so that another replica can be tried."""
        url = replica.description.url + call.path
        headers = {"Content-Type": "application/json", REQUEST_HEADER: record.id}
        async with self._session.post(url, data=body, headers=headers) as answer:
            headers["Content-Type"] = answer.headers.get("Content-Type", "application/json")
            headers[REPLICA_HEADER] = replica.id
            if answer.content_type != http.EVENT_STREAM:
                whole = await answer.read()
                record.status = answer.status
                return web.Response(body=whole, status=answer.status, headers=headers)
            chunk = await answer.content.readany()
            record.status, record.ttft_ms = answer.status, 1e3 * (time.monotonic() - started)
            response = web.StreamResponse(headers={**headers, "Cache-Control": "no-cache"})
            with contextlib.suppress(ConnectionError):  # The client has left.
                await response.prepare(call)
                while chunk:
                    await response.write(chunk)
                    chunk = await _next_chunk(answer, response, record)
                await response.write_eof()
            return response


async def _next_chunk(
    answer: aiohttp.ClientResponse, response: web.StreamResponse, record: Record
) -> bytes:
    try:
        return await answer.content.readany()
    except aiohttp.ClientError:
        error = ApiError(502, f"Replica {record.replica} failed in mid-answer.")
        record.status = error.status
        await response.write(b"\n\n" + http.event(error.body))
        return b""


def _pinned(call: web.Request, replicas: list[Replica]) -> list[Replica]:
    if (wanted := call.headers.get(REPLICA_HEADER)) is None:
        return list(replicas)
    if chosen := [replica for replica in replicas if replica.id == wanted]:
        return chosen
    ready = ", ".join(replica.id for replica in replicas)
    raise ApiError(404, f"No ready replica is named {wanted[:200]!r}. Ready: {ready}.")


def _outgoing(body: bytes, salt: str) -> bytes:
    fields = http.decode(body, dict[str, msgspec.Raw])
    kept: dict[str, object] = {k: v for k, v in fields.items() if k not in _ROUTERS_FIELDS}
    for name in kept.keys() & _CONVERSATIONS:
        kept[name] = _without_media_ids(http.decode(fields[name], object))
    return msgspec.json.encode({**kept, "cache_salt": salt})


def _without_media_ids(conversation: object) -> object:
    """vLLM would take a client's `uuid` for the content's hash, in a cache that has no salt."""
    pending = [conversation]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            item.pop("uuid", None)
            pending += (item.get("content"), item.get("output"))
    return conversation
