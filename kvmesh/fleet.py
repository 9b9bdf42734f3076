"""Starting a whole fleet: Redis, Ray, the replicas and a router."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from kvmesh.cluster.driver import ray_cluster
from kvmesh.cluster.naming import own_fleet
from kvmesh.cluster.replicas import Replicas, model_for_nodes
from kvmesh.parts import router_listener, router_settings, worker_settings
from kvmesh.private_redis import private_redis
from kvmesh.process import with_progress
from kvstore import http
from kvstore.errors import KVMeshError
from kvstore.network import LOOPBACK
from kvstore.redis_client import answers
from router.app import Router, running_router
from router.control.state import MIRROR_SECONDS
from worker.replica import resolve_engine

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def running_fleet(settings: Namespace) -> AsyncIterator[str]:
    """Gives the router's URL once every replica serves. Stops all that it started."""
    settings, started = Namespace(**vars(settings)), time.monotonic()
    settings.cluster_secret = settings.cluster_secret or secrets.token_hex()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(router_listener(settings))
        if has_own_redis := not settings.redis:
            settings.redis = stack.enter_context(private_redis()).url
        elif not await answers(settings.redis):
            raise KVMeshError(
                "Redis does not answer at the --redis URL: check it, or leave it out."
            )
        settings.host = LOOPBACK  # Only the router faces clients. Replicas get their nodes' hosts.
        routing = router_settings(settings, settings.served_model_name or settings.model)
        if not has_own_redis:
            settings.redis = await stack.enter_async_context(
                own_fleet(routing.redis_url, routing.state_dir)
            )
            routing = dataclasses.replace(routing, redis_url=settings.redis)
        if not settings.ray:  # Otherwise each node has its own engines.
            resolve_engine(settings.engine, settings.engine_arguments)
        model = model_for_nodes(settings.model, on_this_machine=not settings.ray)
        template = dataclasses.replace(worker_settings(settings, "replica"), model=model)
        log.info("Joining Ray" if settings.ray else "Starting Ray")
        cluster = await stack.enter_async_context(ray_cluster(settings.ray))
        replicas = Replicas(cluster, template, settings.replicas, lambda: router.fleet.replicas())
        stack.push_async_callback(replicas.stop)
        routing = dataclasses.replace(routing, roll_weights=replicas.roll, scale=replicas.scale)
        router = await stack.enter_async_context(running_router(routing, listener))
        await _take_control(router, routing.state_dir)
        await with_progress(
            f"Loading {settings.model} on {settings.replicas} replica(s)", replicas.start()
        )
        # Not before, so that a fleet which answers /health has all its replicas.
        await stack.enter_async_context(http.serving(router.app, listener, routing.tls))
        log.info("Ready in %.0f s", time.monotonic() - started)
        yield router.url


async def _take_control(router: Router, state_dir: Path) -> None:
    """Following another fleet's controller would pass this fleet's admin calls to that one."""
    deadline = time.monotonic() + MIRROR_SECONDS + 2  # A dead controller's claim has to expire.
    while not router.seat.controller:
        if time.monotonic() > deadline:
            raise KVMeshError(
                f"Another fleet uses this Redis or {state_dir}: give this one its own --fleet "
                "and --state-dir, or join that one with `kvmesh worker`."
            )
        await asyncio.sleep(0.1)
