"""The commands that stay up: `serve`, and its two parts as plain processes."""

import asyncio
import logging
import os
import socket
from argparse import Namespace

from kvmesh.fleet import running_fleet
from kvmesh.parts import router_listener, router_settings, worker_settings
from kvmesh.process import run_until_signal
from kvstore import http
from kvstore.errors import KVMeshError
from router.app import running_router
from worker.replica import replica

log = logging.getLogger(__name__)


def serve(settings: Namespace) -> None:
    async def main() -> None:
        async with running_fleet(settings) as url:
            log.info("Serving at %s/v1. Ctrl-C stops the fleet.", url)
            await asyncio.Event().wait()

    run_until_signal("kvmesh", main())


def router(settings: Namespace) -> None:
    async def main() -> None:
        with router_listener(settings) as listener:
            routing = router_settings(settings)
            async with (
                running_router(routing, listener) as router,
                http.serving(router.app, listener, routing.tls),
            ):
                log.info("Serving at %s/v1", router.url)
                await asyncio.Event().wait()

    _require_redis(settings)
    run_until_signal("router", main())


def worker(settings: Namespace) -> None:
    name = settings.replica_id or f"{socket.gethostname()}-{os.getpid()}"

    async def main() -> None:
        async with replica(worker_settings(settings, name)) as url:
            log.info("Serving at %s", url)
            await asyncio.Event().wait()

    _require_redis(settings)
    run_until_signal(name, main())


def _require_redis(settings: Namespace) -> None:
    if not settings.redis:
        raise KVMeshError("Give the fleet's Redis with --redis redis://HOST:PORT or KVMESH_REDIS.")
