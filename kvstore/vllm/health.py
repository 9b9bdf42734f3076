"""Waiting for a vLLM server, which listens only once it is ready."""

import asyncio
import contextlib

import aiohttp

_POLL_SECONDS = 0.05


async def until_served(url: str) -> None:
    """Any answer will do, a refusal for want of a key included."""
    async with aiohttp.ClientSession() as session:
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{url}/health", allow_redirects=False):
                    return
            await asyncio.sleep(_POLL_SECONDS)
