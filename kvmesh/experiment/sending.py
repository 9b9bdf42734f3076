"""One streamed request, timed at the client."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from kvmesh.client import FleetClient
from kvstore.errors import KVMeshError
from router.observe.events import has_output, outcome_of

_LONGEST_ERROR = 300


@dataclass
class Exchange:
    id: str = ""
    started: float = 0.0
    ttft: float | None = None
    seconds: float = 0.0
    error: str | None = None


async def exchange(
    client: FleetClient,
    route: str,
    body: dict[str, Any],
    cache: str,
    timeout: float,
    replica: str | None = None,
) -> Exchange:
    """`timeout` is for the first token, and then for each one after it."""
    headers = {"x-kvmesh-cache": cache} | ({"x-kvmesh-replica": replica} if replica else {})
    if cache == "off":  # So that it misses even if something on the way drops the header.
        body = body | {"cache_salt": secrets.token_hex(16)}
    data = msgspec.json.encode(body | {"stream": True})
    done = Exchange(started=time.perf_counter())
    try:
        async with asyncio.timeout(timeout) as limit, client.stream(route, data, headers) as answer:
            done.id, pending, outcome = answer.headers.get("x-request-id", ""), b"", None
            async for chunk in answer.content.iter_any():
                arrived = time.perf_counter()
                events, _, pending = (pending + chunk).rpartition(b"\n\n")
                outcome = outcome or outcome_of(events)
                if done.ttft is None and has_output(events):
                    done.ttft = arrived - done.started
                if done.ttft is not None:
                    limit.reschedule(asyncio.get_running_loop().time() + timeout)
        if outcome != "ok":
            done.error = f"The stream {'had an error event' if outcome else 'was cut short'}."
    except TimeoutError:
        done.error = f"No token came for {timeout:g} s."
    except KVMeshError as error:
        done.error = str(error)[:_LONGEST_ERROR]
    except (aiohttp.ClientError, OSError) as error:
        done.error = f"The connection failed ({type(error).__name__})."
    done.seconds = time.perf_counter() - done.started
    if done.ttft is None and not done.error:  # An empty answer is known to be so when it ends.
        done.ttft = done.seconds
    return done
