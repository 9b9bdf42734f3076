"""The commands that stay up: `serve`, its two parts as plain processes, and a Ray node."""

import asyncio
import logging
import os
from argparse import Namespace

from kvmesh.cluster.node import has_token, head_arguments, own_node, reach_head, running_raylets
from kvmesh.cluster.ray_start import drain_replicas
from kvmesh.fleet import running_fleet
from kvmesh.parts import own_host, router_listener, router_settings, worker_settings
from kvmesh.process import run_until_signal
from kvstore import http
from kvstore.errors import KVMeshError
from kvstore.network import ANY_HOST, is_loopback, listen
from kvstore.settings import default_replica_name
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
    name = settings.replica_id or default_replica_name()

    async def main() -> None:
        async with replica(worker_settings(settings, name)) as serving:
            log.info("Serving at %s", serving.url)
            await asyncio.Event().wait()

    _require_redis(settings)
    run_until_signal(name, main())


def node(settings: Namespace) -> None:
    if settings.drain:
        print(f"Drained {drain_replicas(list(running_raylets()))} replica(s).")
        return
    host, arguments = _head(settings) if settings.head else _joiner(settings)
    if not is_loopback(host) and os.environ.get("RAY_AUTH_MODE", "token") != "token":
        raise KVMeshError(f"To listen on {host}, unset RAY_AUTH_MODE and set RAY_AUTH_TOKEN.")
    os.environ.setdefault("RAY_AUTH_MODE", "token")

    async def main() -> None:
        with own_node(host, [*arguments, *settings.engine_arguments]) as started:
            raylet = await started.started()
            log.info("The node at %s is up, with its head at %s", raylet.host, raylet.head)
            await started.ended()
        raise KVMeshError("The node has ended: it was killed, or it lost its head.")

    run_until_signal("node", main())


def _head(settings: Namespace) -> tuple[str, list[str]]:
    if os.environ.get("RAY_AUTH_MODE", "token") == "token" and not has_token():
        raise KVMeshError("Set RAY_AUTH_TOKEN to one secret on every node.")
    host = own_host(settings)
    listen(host, settings.ray_port, "--ray-port").close()  # Ray would wait long for a taken one.
    return host, head_arguments(settings.ray_port)


def _joiner(settings: Namespace) -> tuple[str, list[str]]:
    if not settings.ray:
        raise KVMeshError("Give --head to start a cluster, or --ray HOST:PORT to join one.")
    routed = reach_head(settings.ray)
    named = "host" in settings.given and settings.host not in ANY_HOST
    return settings.host if named else routed, [f"--address={settings.ray}"]


def _require_redis(settings: Namespace) -> None:
    if not settings.redis:
        raise KVMeshError("Give the fleet's Redis with --redis redis://HOST:PORT or KVMESH_REDIS.")
