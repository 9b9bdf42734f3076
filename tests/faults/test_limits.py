"""Slow and numerous clients, against the router's own admission with its limits lowered."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from kvstore import http
from kvstore.network import listen
from router import limits


@pytest.fixture
async def send(monkeypatch):
    """Opens a connection, sends these bytes, and gives the stream of the answer."""
    monkeypatch.setattr(http, "IDLE_SECONDS", 1)
    monkeypatch.setattr(limits, "BODY_SECONDS", 1)
    admission, app = limits.Admission(), http.application()

    async def handle(call):
        async with admission.body(call):
            return web.Response()

    app.router.add_post("/", handle)
    with listen("127.0.0.1", 0) as listener, contextlib.ExitStack() as connections:
        address = listener.getsockname()

        async def send(data):
            reader, writer = await asyncio.open_connection(*address)
            connections.callback(writer.close)
            writer.write(data)
            return reader

        async with http.serving(app, listener):
            yield send
            connections.close()


def post(length, body=b""):
    return b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (length, body)


async def status(reader):
    return int((await reader.readline()).split()[1])


async def test_a_client_that_never_finishes_is_dropped(send):
    headers, body = await send(b"POST / HTTP/1.1\r\nHost"), await send(post(10, b"half"))
    assert (await headers.read(), await status(body)) == (b"", 408)


async def test_a_body_that_is_too_large_is_refused_before_it_is_sent(send):
    assert await status(await send(post(http.MAX_BODY_BYTES + 1))) == 413


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 2), ("MAX_BODIES_BYTES", 10)])
async def test_past_what_it_can_hold_the_router_says_429_and_recovers(
    send, monkeypatch, limit, value
):
    monkeypatch.setattr(limits, limit, value)
    stalled = [await send(post(9, b"half")) for _ in range(3)]
    assert sorted([await status(reader) for reader in stalled]) == [408, 408, 429]
    assert await status(await send(post(4, b"half"))) == 200
