"""What clients may cost the router. Each limit is far above real use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from kvstore import http
from kvstore.http import ApiError

MAX_DEPTH = 64
# An array or object takes some twenty times its bytes once parsed.
MAX_BRACKETS = 1_000_000
MAX_REQUESTS = 16_384
MAX_BODIES_BYTES = 512 << 20
BODY_SECONDS = 60


class Admission:
    """Counts the requests that are being read, held or answered, and their bodies' bytes."""

    def __init__(self) -> None:
        self._requests = self._bytes = 0

    @contextlib.asynccontextmanager
    async def body(self, call: web.Request) -> AsyncIterator[bytes]:
        """The body, which counts against the limits until the block ends."""
        chunks, size = [], 0
        self._requests += 1
        try:
            self._check(call.content_length or 0)
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for chunk in call.content.iter_any():
                        chunks.append(chunk)
                        size, self._bytes = size + len(chunk), self._bytes + len(chunk)
                        self._check(size)
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
            except web.RequestPayloadError:
                raise ApiError(
                    400, "The body's length or encoding is not as its headers say."
                ) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _check(self, size: int) -> None:
        if size > http.MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {http.MAX_BODY_BYTES >> 20} MiB.")
        if self._requests > MAX_REQUESTS or self._bytes > MAX_BODIES_BYTES:
            message = "The router has as many requests as it can hold: try again."
            raise ApiError(429, message, "rate_limit_exceeded", headers={"Retry-After": "1"})


def decode_within_limits(body: bytes) -> dict[str, object]:
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_BRACKETS:
        raise ApiError(413, f"The JSON body is over the limit of {MAX_BRACKETS:,} brackets.")
    fields = http.decode(body, dict[str, object])
    level: list[object] = [fields] if brackets > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        level = [
            inner for outer in level for inner in _members(outer) if type(inner) in (list, dict)
        ]
    if level:
        raise ApiError(400, f"The JSON body is nested deeper than the limit of {MAX_DEPTH}.")
    return fields


def _members(container: object) -> list[object]:
    return container if isinstance(container, list) else [*container.values()]  # type: ignore[attr-defined]
