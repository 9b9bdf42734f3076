"""A store's calls to its own engine's OpenAI server, which are the same for every engine."""

import asyncio
from typing import Any

import aiohttp

_RETRY_SECONDS = 0.1


class EngineRefusedError(Exception):
    """The engine answered with an error, or not at all."""


class EngineClient:
    def __init__(self, url: str, secret: str) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {secret}"} if secret else {}

    async def wait_until_up(self) -> None:
        while True:
            try:
                return await self._call("GET", "/health")
            except EngineRefusedError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def post(self, path: str, body: dict[str, Any], request_id: str = "") -> None:
        await self._call("POST", path, body, request_id)

    async def _call(
        self, method: str, path: str, body: dict[str, Any] | None = None, request_id: str = ""
    ) -> None:
        headers = self._headers | ({"x-request-id": request_id} if request_id else {})
        try:
            async with aiohttp.request(method, self._url + path, json=body, headers=headers) as got:
                text = await got.text()
                if not got.ok:
                    raise EngineRefusedError(f"HTTP {got.status}: {text[:500]}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineRefusedError(repr(error)) from error
