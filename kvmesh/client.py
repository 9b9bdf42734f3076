"""Talking to a running fleet."""

import asyncio
import contextlib
import json
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec

from kvstore.errors import KVMeshError
from kvstore.tls import client_context

_READ_TIMEOUT = aiohttp.ClientTimeout(total=10)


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
    def __init__(self, url: str, key: str = "", admin_key: str = "") -> None:
        """With `admin_key` beside a tenant's `key`, requests can be pinned to a replica."""
        headers = {"Authorization": key and f"Bearer {key}", "x-kvmesh-admin-key": admin_key}
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            headers={name: value for name, value in headers.items() if value},
            timeout=aiohttp.ClientTimeout(total=None),
            connector=aiohttp.TCPConnector(limit=0, ssl=client_context()),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A GET, or with a body a POST, which may take as long as it needs."""
        method, timeout = (
            ("GET", _READ_TIMEOUT) if body is None else ("POST", self._session.timeout)
        )
        try:
            async with self._session.request(
                method, self._url + path, json=body, timeout=timeout
            ) as answer:
                await _check(answer)
                return await answer.json()
        except aiohttp.ClientSSLError:
            raise KVMeshError(f"TLS to {self._url} failed: set KVMESH_CLUSTER_TLS_CA.") from None
        except (aiohttp.ClientError, TimeoutError):
            raise KVMeshError(
                f"No kvmesh router answers at {self._url}: start one, or give its --url."
            ) from None

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, data: bytes, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST of JSON that is already encoded, so that the caller can time it."""
        headers = {"Content-Type": "application/json"} | headers
        async with self._session.post(self._url + path, data=data, headers=headers) as answer:
            await _check(answer)
            yield answer

    async def timed_completion(self, body: dict[str, Any], replica: str | None = None) -> Timed:
        data = msgspec.json.encode(
            body | {"stream": True, "stream_options": {"include_usage": True}}
        )
        headers = {"x-kvmesh-replica": replica} if replica else {}
        started, ttft, chunks = time.perf_counter(), 0.0, []
        async with self.stream("/v1/completions", data, headers) as answer:
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    ttft = ttft or time.perf_counter() - started
                    chunks.append(msgspec.json.decode(line.removeprefix(b"data: ")))
                    if error := chunks[-1].get("error"):
                        raise KVMeshError(error["message"])
            seconds = time.perf_counter() - started
            return Timed(answer.headers.get("x-request-id", ""), ttft, seconds, chunks)


def show(
    settings: Namespace, path: str, body: dict[str, Any] | None, as_text: Callable[[Any], str]
) -> Any:
    """Ask the fleet, and print its answer as JSON or as text."""

    async def ask() -> Any:
        async with FleetClient(settings.url, settings.admin_key) as client:
            return await client.ask(path, body)

    answer = asyncio.run(ask())
    print(json.dumps(answer, indent=2) if settings.json else as_text(answer))
    return answer


async def _check(answer: aiohttp.ClientResponse) -> None:
    if not answer.ok:
        try:
            message = json.loads(await answer.read())["error"]["message"]
        except (ValueError, LookupError, TypeError):  # A proxy's own page, say.
            message = f"{answer.url.origin()} answered HTTP {answer.status}."
        raise KVMeshError(message)
