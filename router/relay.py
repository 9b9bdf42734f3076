"""Passing an engine's answer on to the client, as it comes."""

import contextlib
import time
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from kvstore import http
from kvstore.http import ApiError
from router.records import Record


class Rename(NamedTuple):
    """An engine knows an adapter by its digest, and the client by its name."""

    inside: bytes
    outside: bytes

    @classmethod
    def of(cls, inside: str, outside: str) -> "Rename":
        # Within generated text a quote is escaped, so only the field itself can match.
        return cls(*(b'"model":' + msgspec.json.encode(name) for name in (inside, outside)))


async def relay(
    call: web.Request,
    answer: aiohttp.ClientResponse,
    headers: dict[str, str],
    rename: Rename | None,
    record: Record,
    started: float,
) -> web.StreamResponse:
    """Raises only while the client has had nothing, so that another replica can be tried."""
    headers = headers | {"Content-Type": answer.headers.get("Content-Type", "application/json")}
    if answer.content_type != http.EVENT_STREAM:
        whole = await answer.read()
        record.status = answer.status
        body = whole.replace(*rename) if rename else whole
        return web.Response(body=body, status=answer.status, headers=headers)
    chunk = await _next_chunk(answer, rename)
    record.status, record.ttft_ms = answer.status, 1e3 * (time.monotonic() - started)
    response = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(call)
        while chunk:
            await response.write(chunk)
            try:
                chunk = await _next_chunk(answer, rename)
            except aiohttp.ClientError:
                error = ApiError(502, f"Replica {record.replica} failed in mid-answer.")
                record.status, chunk = error.status, b""
                await response.write(b"\n\n" + http.event(error.body))
        await response.write_eof()
    return response


async def _next_chunk(answer: aiohttp.ClientResponse, rename: Rename | None) -> bytes:
    chunk = await answer.content.readany()
    if not rename:
        return chunk
    while chunk and not chunk.endswith(b"\n") and (more := await answer.content.readany()):
        chunk += more
    return chunk.replace(*rename)
