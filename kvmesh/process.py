"""Running a command until it ends or is told to stop."""

import asyncio
import logging
import resource
import signal
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

import uvloop

from kvstore.logs import configure_logging

log = logging.getLogger(__name__)
T = TypeVar("T")

_PROGRESS_SECONDS = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_signal(part: str, work: Coroutine[Any, Any, None]) -> bool:
    """Whether `work` ran to its end. A signal cancels it once, so its clean-up is not cut short."""

    async def main() -> bool:
        task = asyncio.create_task(work)
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                task.get_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
        await asyncio.wait([task])
        return not task.cancelled() and task.result() is None

    # The usual soft limit of 1,024 files would cap a router at some 500 streams.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    configure_logging(part)
    return uvloop.run(main())


async def with_progress(doing: str, work: Awaitable[T]) -> T:
    log.info("%s", doing)
    task, started = asyncio.ensure_future(work), time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
            log.info("%s (%.0f s)", doing, time.monotonic() - started)
        return task.result()
    finally:
        task.cancel()
