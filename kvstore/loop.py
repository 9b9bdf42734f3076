"""The store's event loop, on a thread of its own. gRPC wants only one in a process."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="kvmesh-store", daemon=True).start()
    return loop


def call(function: Callable[..., object], *arguments: object) -> None:
    _loop().call_soon_threadsafe(function, *arguments)


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """This waits, so an engine uses it only to start and to stop."""
    return submit(work).result()
