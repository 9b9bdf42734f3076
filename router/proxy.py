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
from kvstore.index import Index
from router.fleet import Fleet
from router.placement import locate
from router.prompts import Prompt
from router.records import Record, Records
from router.replica import Replica

log = logging.getLogger(__name__)

REPLICA_HEADER, REQUEST_HEADER = "x-kvmesh-replica", "x-request-id"
# With these a client could reach another's blocks, or jump the queue.
_ROUTERS_FIELDS = ("cache_salt", "priority", "kv_transfer_params", "request_id")
_MAX_ATTEMPTS = 3


class Envelope(Prompt, kw_only=True):
    model: str
    cache_salt: str | None = None


class Proxy:
    def __init__(
        self, fleet: Fleet, index: Index, records: Records, session: aiohttp.ClientSession
    ) -> None:
        self._fleet, self._index, self._records, self._session = fleet, index, records, session

    async def forward(self, call: web.Request) -> web.StreamResponse:
        started = time.monotonic()
        body = await call.read()
        request = http.decode(body, Envelope)
        replicas = self._serving(request.model)
        choices = _pinned(call, replicas)
        salt = Scope.of_tenant(OPEN_TENANT).salt(request.cache_salt)
        outgoing = _with_salt(body, salt)
        found = await locate(self._index, replicas, request, len(body), salt)
        record = Record(id=uuid.uuid4().hex, tenant=OPEN_TENANT, model=request.model)
        self._records.add(record)
        while choices and record.attempts < _MAX_ATTEMPTS:
            replica, prediction = found.choose(choices)
            chain = found.chains[replica]
            record.attempts += 1
            record.replica, record.prompt_tokens = replica.id, len(chain)
            record.routing_ms = 1e3 * (time.monotonic() - started)
            record.predicted_cached_tokens = prediction.cached_tokens
            record.predicted_ttft_ms = record.routing_ms + 1e3 * prediction.ttft
            replica.unreported[record.id] = prediction.service
            replica.sent.insert(chain.keys)
            try:
                return await self._relay(call, replica, outgoing, record, started)
            except aiohttp.ClientError as error:
                log.warning("Replica %s dropped a request: %r", replica.id, error)
                choices = [other for other in choices if other is not replica and other.ready]
            finally:
                replica.unreported.pop(record.id, None)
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
        return replicas
    if chosen := [replica for replica in replicas if replica.id == wanted]:
        return chosen
    ready = ", ".join(replica.id for replica in replicas)
    raise ApiError(404, f"No ready replica is named {wanted[:200]!r}. Ready: {ready}.")


def _with_salt(body: bytes, salt: str) -> bytes:
    fields = http.decode(body, dict[str, msgspec.Raw])
    kept = {name: value for name, value in fields.items() if name not in _ROUTERS_FIELDS}
    return msgspec.json.encode({**kept, "cache_salt": salt})
