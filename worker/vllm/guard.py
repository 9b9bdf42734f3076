"""Middleware for vLLM's server. Its own --api-key leaves some routes open that generate."""

import hmac
import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from worker.vllm.arguments import ENGINE_PATH

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_REFUSAL = {
    "message": "This route needs KVMESH_CLUSTER_SECRET as its bearer key.",
    "type": "invalid_request_error",
    "param": None,
    "code": "invalid_api_key",
}
_ENGINE_ROUTE = re.compile(ENGINE_PATH + r"(\d+)(/.*)")


class Guard:
    """It also gives each data-parallel engine a URL of its own, as each is a replica."""

    def __init__(self, app: Callable[[Message, Any, Send], Awaitable[None]]) -> None:
        self._app = app
        self._secret = os.environ.get("KVMESH_CLUSTER_SECRET", "").encode()

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "lifespan":
            if not self._admits(dict(scope["headers"]).get(b"authorization", b"")):
                await _refuse(scope, send)
                return
            if route := _ENGINE_ROUTE.fullmatch(scope["path"]):
                headers = [(b"x-data-parallel-rank", route[1].encode()), *scope["headers"]]
                scope = scope | {"path": route[2], "headers": headers}
        await self._app(scope, receive, send)

    def _admits(self, authorization: bytes) -> bool:
        scheme, _, key = authorization.partition(b" ")
        is_secret = scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._secret)
        return is_secret or not self._secret


async def _refuse(scope: Message, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 401, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": _REFUSAL}).encode()})
