"""Talking to a running fleet."""

import time
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec

from kvstore.errors import KVMeshError

_ADMIN_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Timed(NamedTuple):
    request_id: str
    ttft: float
    """Seconds, as the client saw it."""
    seconds: float
    chunks: list[dict[str, Any]]

    @property
    def text(self) -> str:
        return "".join(choice["text"] for chunk in self.chunks for choice in chunk["choices"])

    @property
    def cached_tokens(self) -> int:
        details = self.chunks[-1]["usage"].get("prompt_tokens_details") or {}
        return int(details.get("cached_tokens", 0))


class FleetClient:
    def __init__(self, url: str, key: str = "") -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> Any:
        try:
            async with self._session.get(self._url + path, timeout=_ADMIN_TIMEOUT) as answer:
                await _check(answer)
                return await answer.json()
        except (aiohttp.ClientError, TimeoutError):
            raise KVMeshError(
                f"No kvmesh router answers at {self._url}: start one, or give its --url."
            ) from None

    async def timed_completion(self, body: dict[str, Any], replica: str | None = None) -> Timed:
        data = msgspec.json.encode(
            body | {"stream": True, "stream_options": {"include_usage": True}}
        )
        headers = {"Content-Type": "application/json"}
        headers |= {"x-kvmesh-replica": replica} if replica else {}
        started, ttft, chunks = time.perf_counter(), 0.0, []
        url = f"{self._url}/v1/completions"
        async with self._session.post(url, data=data, headers=headers) as answer:
            await _check(answer)
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    ttft = ttft or time.perf_counter() - started
                    chunks.append(msgspec.json.decode(line.removeprefix(b"data: ")))
                    if error := chunks[-1].get("error"):
                        raise KVMeshError(error["message"])
            seconds = time.perf_counter() - started
            return Timed(answer.headers.get("x-request-id", ""), ttft, seconds, chunks)


async def _check(answer: aiohttp.ClientResponse) -> None:
    if not answer.ok:
        body = await answer.json()
        raise KVMeshError(body["error"]["message"] if "error" in body else f"HTTP {answer.status}")
