"""A replica inside a Ray actor. Ray places and restarts it; no request or KV passes through Ray."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future

import uvloop

from kvstore.errors import KVMeshError
from kvstore.logs import configure_logging
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class ReplicaActor:
    """It starts serving when made, so Ray's restart of the actor is a restart of the replica."""

    def __init__(self, settings: WorkerSettings, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        configure_logging(settings.store.replica)
        self._started: Future[str] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=uvloop.run, args=[self._serve(settings)], daemon=True
        )
        self._thread.start()

    def start_error(self) -> str:
        """Waits for the replica to serve. Empty if it does, and otherwise what to tell the user."""
        return self._started.result()

    def stop(self) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, settings: WorkerSettings) -> None:
        from worker.replica import replica

        try:
            async with replica(settings):
                self._started.set_result("")
                await asyncio.wrap_future(self._stop)
        except Exception as error:
            if not isinstance(error, KVMeshError):
                log.exception("The replica failed")
            if self._started.done():
                os._exit(1)  # Ray starts another.
            self._started.set_result(str(error) or repr(error))
