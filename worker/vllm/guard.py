"""Middleware for vLLM's server. Its own --api-key leaves some routes open that generate."""

import asyncio
import hmac
import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from kvstore.http import ApiError
from worker.vllm.arguments import DRAIN_PATH_VARIABLE, ENGINE_PATH

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_NO_KEY = ApiError(
    401, "This route needs KVMESH_CLUSTER_SECRET as its bearer key.", "invalid_api_key"
)
_STOPPING = ApiError(503, "This replica is stopping.")
# vLLM reads some fields before it has checked them, and would answer 500. A failure of its engine
# is none of these.
_UNCHECKED_INPUT = (ArithmeticError, AssertionError, AttributeError, LookupError)
_ENGINE_ROUTE = re.compile(ENGINE_PATH + r"(\d+)(/.*)")
_POLL_SECONDS = 0.02


class Guard:
    """It also drains the server, blames bad input on its sender, and gives each engine a URL."""

    def __init__(self, app: Callable[[Message, Any, Send], Awaitable[None]]) -> None:
        self._app = app
        self._secret = os.environ.get("KVMESH_CLUSTER_SECRET", "").encode()
        self._drain_path = os.environ.get(DRAIN_PATH_VARIABLE)
        self._draining, self._running = False, 0

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif not self._admits(dict(scope["headers"]).get(b"authorization", b"")):
            await _answer(scope, send, _NO_KEY.status, _NO_KEY.body)
        elif self._draining:
            await _answer(scope, send, _STOPPING.status, _STOPPING.body)
        elif scope["path"] == self._drain_path:
            self._draining = True
            while self._running:
                await asyncio.sleep(_POLL_SECONDS)
            await _answer(scope, send, 200, {})
        else:
            self._running += 1
            try:
                await self._serve(_for_its_engine(scope), receive, send)
            finally:
                self._running -= 1

    async def _serve(self, scope: Message, receive: Any, send: Send) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except _UNCHECKED_INPUT as error:
            if begun:
                raise
            refusal = ApiError(400, f"A field has a type or value that vLLM cannot use: {error!r}")
            await _answer(scope, send, refusal.status, refusal.body)

    def _admits(self, authorization: bytes) -> bool:
        scheme, _, key = authorization.partition(b" ")
        is_secret = scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._secret)
        return is_secret or not self._secret


def _for_its_engine(scope: Message) -> Message:
    if route := _ENGINE_ROUTE.fullmatch(scope["path"]):
        headers = [(b"x-data-parallel-rank", route[1].encode()), *scope["headers"]]
        return scope | {"path": route[2], "headers": headers}
    return scope


async def _answer(scope: Message, send: Send, status: int, body: object) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
