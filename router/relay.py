"""Passing an engine's answer on to the client, as it comes."""

import contextlib
import time
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from kvstore import http
from kvstore.http import ApiError
from router.observe.events import has_output, outcome_of
from router.observe.journey import Journey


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
        journey: Journey,
    ) -> None:
        self._call, self._headers, self._rename = call, headers, rename
        self._journey, self._record = journey, journey.record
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
            record.outcome = "ok" if answer.ok else "refused" if answer.status < 500 else "failed"
            return web.Response(body=self._renamed(whole), status=answer.status, headers=headers)
        events = await _whole_events(answer)
        if not events or _is_server_error(events):
            return None
        record.status = answer.status
        self._stream = stream = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache"})
        # An error is followed by an event that ends the stream, so the last two are kept.
        before = last = b""
        try:
            await stream.prepare(self._call)
            while events and self._journey.first_output is None:
                came, before, last = time.monotonic(), last, events
                await stream.write(self._renamed(events))
                if has_output(events):
                    self._journey.first_output = came
                events = await _whole_events(answer)
            while events:
                before, last = last, events
                await stream.write(self._renamed(events))
                events = await _whole_events(answer)
        finally:  # A client may leave as soon as it has the last event.
            record.outcome = outcome_of(before + last)
        record.outcome = record.outcome or "ok"
        return stream

    async def broken(self) -> web.StreamResponse | None:
        """End a stream that has begun with an error event. None if nothing was sent."""
        if self._stream is not None:
            error = ApiError(502, f"Replica {self._record.replica} failed in mid-answer.")
            with contextlib.suppress(ConnectionError):  # It was the client that left.
                await self._stream.write(http.event(error.body))
                self._record.status, self._record.outcome = error.status, "failed"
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
