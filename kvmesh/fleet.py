"""Starting a whole fleet: Redis, Ray, the replicas and a router."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import secrets
import socket
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from kvmesh.private_ray import private_ray
from kvmesh.private_redis import answers, private_redis
from kvstore.checkpoint import locate_model
from kvstore.errors import KVMeshError
from kvstore.network import LOOPBACK, is_loopback, listen, url_of
from kvstore.settings import StoreSettings
from router.app import Router, RouterSettings, running_router
from worker.actor import ReplicaActor
from worker.replica import gpus_needed, resolve_engine
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)
T = TypeVar("T")

_PROGRESS_SECONDS = 5
_JOIN_SECONDS = 30
_STOP_SECONDS = 10


def router_listener(settings: Namespace) -> socket.socket:
    if not is_loopback(settings.host):
        raise KVMeshError(
            f"The router asks clients for no key, so it will not listen on {settings.host}: "
            f"use --host {LOOPBACK}, behind your own gateway."
        )
    return listen(settings.host, settings.port)


def router_settings(settings: Namespace) -> RouterSettings:
    return RouterSettings(
        redis_url=settings.redis, secret=settings.cluster_secret, admin_key=settings.admin_key
    )


def worker_settings(settings: Namespace, replica: str) -> WorkerSettings:
    return WorkerSettings(
        model=settings.model,
        served_name=settings.served_model_name or settings.model,
        port=settings.engine_port,
        engine=resolve_engine(settings.engine, settings.engine_arguments),
        engine_arguments=settings.engine_arguments,
        enable_lora=settings.enable_lora,
        max_lora_rank=settings.max_lora_rank,
        dtype=settings.dtype,
        max_model_len=settings.max_model_len,
        threads=settings.threads,
        gpu_share=settings.gpu_share,
        store=StoreSettings(
            redis_url=settings.redis,
            replica=replica,
            cache=settings.cache,
            host=settings.host,
            grpc_port=settings.grpc_port,
            secret=settings.cluster_secret,
            host_bytes=settings.host_cache,
            device_bytes=settings.device_cache,
        ),
    )


@contextlib.asynccontextmanager
async def running_fleet(settings: Namespace) -> AsyncIterator[str]:
    """Gives the router's URL once every replica serves. Stops all that it started."""
    settings, started = Namespace(**vars(settings)), time.monotonic()
    settings.cluster_secret = settings.cluster_secret or secrets.token_hex()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(router_listener(settings))
        if not settings.redis:
            settings.redis = stack.enter_context(private_redis()).url
        elif not answers(settings.redis):
            raise KVMeshError(
                "Redis does not answer at the --redis URL: check it, or leave it out."
            )
        folder = locate_model(settings.model)
        log.info("Starting Ray")
        ray = stack.enter_context(private_ray())
        actors = _place_replicas(ray, settings, folder)
        stack.push_async_callback(_stop_replicas, actors)
        await with_progress(
            f"Loading {settings.model} on {len(actors)} replica(s)", _started(actors)
        )
        router = await stack.enter_async_context(
            running_router(router_settings(settings), listener)
        )
        await _joined(router, len(actors))
        log.info("Ready in %.0f s", time.monotonic() - started)
        yield url_of(listener)


async def with_progress(doing: str, work: Awaitable[T]) -> T:
    log.info("%s", doing)
    task, started = asyncio.ensure_future(work), time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
            log.info("%s (%.0f s)", doing, time.monotonic() - started)
        return task.result()
    finally:
        task.cancel()


def replica_resources(
    replicas: int, cpus: float, gpus: float, ranks: int = 1
) -> tuple[float, float]:
    """Each replica's cores and GPUs: one for each rank, or a share of one for a single rank."""
    gpu_share = 1 / math.ceil(replicas / gpus) if gpus else 0.0
    if gpus and ranks > 1:
        gpu_share = ranks
        if replicas * ranks > gpus:
            raise KVMeshError(
                f"{replicas} replica(s) of {ranks} GPUs need more than the {gpus:.0f} here: "
                "lower --replicas or the parallel sizes."
            )
    cores = cpus // replicas or cpus / replicas
    # Ray counts in ten-thousandths, and rounding up would leave the last replica out.
    return math.floor(cores * 1e4) / 1e4, math.floor(gpu_share * 1e4) / 1e4


def _place_replicas(ray: ModuleType, settings: Namespace, folder: Path) -> list[Any]:
    machine = ray.cluster_resources()
    cores, gpu_share = replica_resources(
        settings.replicas,
        machine["CPU"],
        machine.get("GPU", 0),
        gpus_needed(worker_settings(settings, "any")),
    )
    actor = ray.remote(num_cpus=cores, num_gpus=gpu_share, max_restarts=-1)(ReplicaActor)
    actors = []
    for number in range(settings.replicas):
        base = worker_settings(settings, f"replica-{number}")
        store = dataclasses.replace(base.store, grpc_port=0, machine_share=1 / settings.replicas)
        placed = dataclasses.replace(
            base,
            model=str(folder),
            port=0,
            threads=base.threads or max(int(cores), 1),
            gpu_share=min(gpu_share, 1.0) or 1.0,
            store=store,
        )
        actors.append(actor.remote(placed, {"HOME": os.path.expanduser("~")}))
    return actors


async def _started(actors: list[Any]) -> None:
    from ray.exceptions import RayActorError

    try:
        for outcome in asyncio.as_completed([actor.start_error.remote() for actor in actors]):
            if error := await outcome:
                raise KVMeshError(error)
    except RayActorError as error:
        raise KVMeshError(
            "A replica died while starting, most often for want of memory: "
            "lower --replicas or --host-cache."
        ) from error


async def _joined(router: Router, count: int) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    while sum(replica.ready for replica in router.fleet.replicas()) < count:
        if time.monotonic() > deadline:
            raise KVMeshError("The replicas started but the router cannot see them: check Redis.")
        await asyncio.sleep(0.05)


async def _stop_replicas(actors: list[Any]) -> None:
    stops = asyncio.gather(*(actor.stop.remote() for actor in actors), return_exceptions=True)
    await asyncio.wait([stops], timeout=_STOP_SECONDS)
