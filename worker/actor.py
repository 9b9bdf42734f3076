"""A replica inside a Ray actor. Ray places and restarts it; no request or KV passes through Ray."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from concurrent import futures
from typing import NamedTuple

import uvloop

from kvstore.checkpoint import check_readable, locate_model, pin_model
from kvstore.errors import KVMeshError
from kvstore.logs import configure_logging
from kvstore.redis_client import answers
from worker.replica import Serving, replica
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

REAL_HOME_VARIABLE = "KVMESH_REAL_HOME"
"""Set where Ray was given a home folder of its own."""


class State(NamedTuple):
    pid: int
    url: str = ""
    """Empty until it serves."""
    error: str = ""
    """Why it could not start, for the user."""


class Found(NamedTuple):
    model: str = ""
    error: str = ""


def find_model(source: str, whole: bool, environment: dict[str, str]) -> Found:
    """A Ray task. It pins a model's revision and, if `whole`, downloads and checks its files."""
    _take_environment(environment)
    try:
        model = pin_model(source)
        if whole:
            check_readable(locate_model(model))
    except KVMeshError as error:
        return Found(error=str(error))
    return Found(model)


def _take_environment(drivers: dict[str, str]) -> None:
    """The node's own variables come first."""
    os.environ.update(drivers | os.environ)
    if home := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home


class ReplicaActor:
    """It starts serving when made, so Ray's restart of the actor is a restart of the replica."""

    def __init__(self, settings: WorkerSettings, environment: dict[str, str]) -> None:
        _take_environment(environment)
        # Ray lowers its workers' priority. Only a privileged process may raise it again.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))
        configure_logging(settings.store.replica)
        self._settings, self._threads = settings, settings.threads
        self._started: futures.Future[Serving] = futures.Future()
        self._stop: futures.Future[None] = futures.Future()
        serving = _serve(settings, self._started, self._stop)
        self._thread = threading.Thread(target=uvloop.run, args=[serving], daemon=True)
        self._thread.start()
        signal.signal(signal.SIGTERM, lambda *_: self._drain_and_exit())

    def check(self, threads: int, seconds: float) -> State:
        """Waits that long for a start to end. `threads` is its share of the cores by now."""
        if not futures.wait([self._started], seconds).done:
            return State(os.getpid())
        if error := self._started.exception():
            return State(os.getpid(), error=str(error) or repr(error))
        serving = self._started.result()
        if threads != self._threads and not self._stop.done():
            serving.set_threads(threads)
            self._threads = threads
        return State(os.getpid(), serving.url)

    def reaches_redis(self) -> bool:
        return uvloop.run(answers(self._settings.store.redis_url))

    def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
        if self._started.done():
            self._thread.join()

    def _drain_and_exit(self) -> None:
        self.stop()
        os._exit(0)


async def _serve(
    settings: WorkerSettings, started: futures.Future[Serving], stop: futures.Future[None]
) -> None:
    """As an async method it would move the actor off the main thread, which has the signals."""
    try:
        async with replica(settings) as serving:
            started.set_result(serving)
            await asyncio.wrap_future(stop)
    except Exception as error:
        if not isinstance(error, KVMeshError):
            log.exception("The replica failed")
        elif started.done():
            log.error("%s", error)
        if started.done():
            os._exit(1)  # Ray starts another.
        started.set_exception(error)
