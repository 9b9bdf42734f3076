"""A Redis client from a URL, directly or through Sentinel, and the fleet that the URL names."""

import asyncio
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvstore.errors import KVMeshError

_SENTINEL = "+sentinel"
_SENTINEL_SECONDS = 0.5
_PING_SECONDS = 5
_FLEET = "fleet="


def fleet_of(url: str) -> str:
    """The `?fleet=NAME` of a URL. A Redis may also hold one fleet that has no name."""
    names = [part for part in url.partition("?")[2].split("&") if part.startswith(_FLEET)]
    name = unquote(names[-1].removeprefix(_FLEET)) if names else ""
    if not re.fullmatch(r"[\w.:-]{0,128}", name, re.ASCII):
        raise KVMeshError("The Redis URL's fleet must be up to 128 letters, digits and _.:-")
    return name


def with_fleet(url: str, name: str) -> str:
    base, _, query = url.partition("?")
    parts = [part for part in query.split("&") if part and not part.startswith(_FLEET)]
    query = "&".join([*parts, _FLEET + name] if name else parts)
    return f"{base}?{query}" if query else base


def fleet_key(url: str, kind: str) -> str:
    return f"kvmesh:{kind}:{name}" if (name := fleet_of(url)) else f"kvmesh:{kind}"


def redis_host(url: str) -> str | None:
    """The server's, or the first sentinel's."""
    try:
        return urlsplit("//" + urlsplit(url).netloc.rpartition("@")[2].partition(",")[0]).hostname
    except ValueError:
        return None


def connect(url: str) -> Redis:
    """It never retries or times out by itself: its callers bound each call.

    redis-py's own timeout uses `wait_for`, which on Python 3.11 can swallow a cancellation.
    """
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None}
    url = with_fleet(url, "")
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
