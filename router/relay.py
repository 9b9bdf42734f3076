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


class Relay:
    """One attempt. Until the client has had a token, another replica can still be tried."""

    def __init__(
        self,
        call: web.Request,
        headers: dict[str, str],
        rename: Rename | None,
        record: Record,
        started: float,
    ) -> None:
        self._call, self._headers, self._rename = call, headers, rename
        self._record, self._started = record, started
        self._stream: web.StreamResponse | None = None

    async def run(self, answer: aiohttp.ClientResponse) -> web.StreamResponse | None:
        """None if the engine failed before its first token."""
        record = self._record
        headers = self._headers | {
            "Content-Type": answer.headers.get("Content-Type", "application/json")
        }
        if answer.status >= 500 and answer.status != 501:
            record.failure = f"its engine answered HTTP {answer.status}."
            return None
        if answer.content_type != http.EVENT_STREAM:
            whole = await answer.read()
            record.status = answer.status
            return web.Response(body=self._renamed(whole), status=answer.status, headers=headers)
        events = await _whole_events(answer)
        if not events or _is_server_error(events):
            return None
        record.status, record.ttft_ms = answer.status, 1e3 * (time.monotonic() - self._started)
        self._stream = stream = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache"})
        await stream.prepare(self._call)
        while events:
            await stream.write(self._renamed(events))
            events = await _whole_events(answer)
        return stream

    async def broken(self) -> web.StreamResponse | None:
        """End a stream that has begun with an error event. None if nothing was sent."""
        if self._stream is not None:
            error = ApiError(502, f"Replica {self._record.replica} failed in mid-answer.")
            with contextlib.suppress(ConnectionError):  # It was the client that left.
                await self._stream.write(http.event(error.body))
                self._record.status = error.status
        return self._stream

    def _renamed(self, content: bytes) -> bytes:
        return content.replace(*self._rename) if self._rename else content


async def _whole_events(answer: aiohttp.ClientResponse) -> bytes:
    """So that a client never gets half an event, and a name is never split."""
    events = await answer.content.readany()
    while events and not events.endswith(b"\n\n") and (more := await answer.content.readany()):
        events += more
    return events


def _is_server_error(events: bytes) -> bool:
    first = events.partition(b"\n\n")[0]
    return first.startswith(b'data: {"error"') and b"servererror" in first.lower().replace(
        b"_", b""
    )
