"""What the router's and the worker's HTTP servers share: OpenAI's errors, and serving."""

import contextlib
import hmac
import socket
import ssl
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvstore.errors import KVMeshError

T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
IDLE_SECONDS = 75
DRAIN_SECONDS = 20
EVENT_STREAM = "text/event-stream"


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unknown_model(name: str, served: list[str]) -> ApiError:
    message = f"The model {name[:200]!r} does not exist. Served here: {', '.join(served)}."
    return ApiError(404, message, "model_not_found", "model")


def json_response(body: object, status: int = 200) -> web.Response:
    encoded = msgspec.json.encode(body)
    return web.Response(body=encoded, status=status, content_type="application/json")


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"Invalid request: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None


def bearer(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def require_key(request: web.Request, key: str, name: str) -> None:
    if key and not hmac.compare_digest(bearer(request), key.encode()):
        raise ApiError(401, f"This route needs {name} as its bearer key.", "invalid_api_key")


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        response = json_response(error.body, error.status)
        response.headers.update(error.headers)
        return response
    except KVMeshError as error:
        return json_response(ApiError(400, str(error)).body, 400)
    except web.HTTPError as error:
        message = f"{request.method} {request.path[:200]!r}: {error.text}"
        return json_response(ApiError(error.status, message).body, error.status)


def application() -> web.Application:
    return web.Application(middlewares=[_openai_errors], client_max_size=MAX_BODY_BYTES)


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """On leaving, it takes no more requests and lets those that it has finish."""
    # The kernel drops a client that stops reading its answer.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * IDLE_SECONDS)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,  # This is how a client's disconnect reaches the engine.
        access_log=None,
        keepalive_timeout=IDLE_SECONDS,  # It bounds the time to send headers, too.
        shutdown_timeout=DRAIN_SECONDS / 2,  # aiohttp waits this long twice.
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()
