"""A Redis client from a URL, directly or through Sentinel."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvstore.errors import KVMeshError

_SENTINEL = "+sentinel"
_SENTINEL_SECONDS = 0.5
_PING_SECONDS = 5


def connect(url: str) -> Redis:
    """It never retries or times out by itself: its callers bound each call.

    redis-py's own timeout uses `wait_for`, which on Python 3.11 can swallow a cancellation.
    """
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None}
    try:
        if urlsplit(url).scheme.endswith(_SENTINEL):
            return _through_sentinel(url, options)
        client: Redis = Redis.from_url(url, **options)
    except ValueError:
        # The URL is not shown, as it may hold a password.
        raise KVMeshError(
            "The Redis URL must look like redis://HOST:PORT, rediss://HOST:PORT or "
            "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE."
        ) from None
    return client


def _through_sentinel(url: str, options: dict[str, Any]) -> Redis:
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    scheme, service = parts.scheme.removesuffix(_SENTINEL), parts.path.strip("/")
    each: list[Any] = [
        parse_url(f"{scheme}://{credentials}{at}{host}?{parts.query}") for host in hosts.split(",")
    ]
    addresses = [(one.pop("host", None), one.pop("port", 26379)) for one in each]
    if not (service and all(host for host, _ in addresses)):
        raise ValueError
    options |= each[0]
    options["ssl"] = options.pop("connection_class", None) is not None
    # A sentinel that is frozen must give way to the next.
    asking = options | {"socket_timeout": _SENTINEL_SECONDS}
    master: Redis = Sentinel(addresses, sentinel_kwargs=asking).master_for(service, **options)
    return master


async def answers(url: str) -> bool:
    try:
        async with connect(url) as client, asyncio.timeout(_PING_SECONDS):
            return bool(await client.ping())
    except (RedisError, OSError):
        return False
