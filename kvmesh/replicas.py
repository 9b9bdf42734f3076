"""The replicas' Ray actors: placing them, and replacing them for new weights."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvmesh.process import with_progress
from kvstore.checkpoint import check_readable, locate_model
from kvstore.errors import KVMeshError
from router.replica import Replica
from router.settings import Drain
from worker.actor import ReplicaActor
from worker.replica import gpus_needed
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_JOIN_SECONDS = 60
_STOP_SECONDS = 30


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


class Replicas:
    def __init__(
        self,
        ray: ModuleType,
        template: WorkerSettings,
        count: int,
        seen: Callable[[], list[Replica]],
    ) -> None:
        """`seen` gives the replicas as the router knows them."""
        machine = ray.cluster_resources()
        cores, gpus = replica_resources(
            count, machine["CPU"], machine.get("GPU", 0), gpus_needed(template)
        )
        self._ray, self._seen = ray, seen
        self._actor_class = ray.remote(num_cpus=cores, num_gpus=gpus, max_restarts=-1)(ReplicaActor)
        self._template = dataclasses.replace(
            template,
            port=0,
            threads=template.threads or max(int(cores), 1),
            gpu_share=min(gpus, 1.0) or 1.0,
            store=dataclasses.replace(template.store, grpc_port=0, machine_share=1 / count),
        )
        self._names = [f"replica-{number}" for number in range(count)]
        self._actors: dict[str, Any] = {}

    async def start(self) -> None:
        starts = [
            asyncio.create_task(self._start(name, self._template.model)) for name in self._names
        ]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._actors)))

    async def roll(self, source: str, drain: Drain) -> None:
        """Replace each replica in turn. If one fails, all go back to the old weights."""
        folder = await asyncio.to_thread(locate_model, source)
        await asyncio.to_thread(check_readable, folder)
        replaced = []
        try:
            for name in self._names:
                replaced.append(name)
                await self._replace(name, str(folder), drain)
        except KVMeshError as error:
            log.error("The new weights failed, so the old ones come back: %s", error)
            for name in reversed(replaced):
                await self._replace(name, self._template.model, drain)
            raise KVMeshError(f"The old weights are still serving: {error}") from None
        self._template = dataclasses.replace(self._template, model=str(folder))

    async def _replace(self, name: str, model: str, drain: Drain) -> None:
        # The old one goes first, as a GPU has no room for both.
        await drain(name)
        await self._stop(name)
        await with_progress(f"Loading {model} on {name}", self._start(name, model))
        await drain(None)

    async def _start(self, name: str, model: str) -> None:
        store = dataclasses.replace(self._template.store, replica=name)
        settings = dataclasses.replace(self._template, model=model, store=store)
        earlier = set(self._seen())
        actor = self._actor_class.remote(settings, {"HOME": os.path.expanduser("~")})
        self._actors[name] = actor
        try:
            error = await actor.start_error.remote()
        except self._ray.exceptions.RayActorError:
            error = f"{name} died while starting: if memory ran out, lower --host-cache."
        if error:
            raise KVMeshError(error)
        deadline = time.monotonic() + _JOIN_SECONDS
        while not any(r.id == name and r.ready and r not in earlier for r in self._seen()):
            if time.monotonic() > deadline:
                raise KVMeshError(f"{name} started but the router cannot see it: check Redis.")
            await asyncio.sleep(0.05)

    async def _stop(self, name: str) -> None:
        actor = self._actors.pop(name)
        with contextlib.suppress(self._ray.exceptions.RayError, TimeoutError):
            await asyncio.wait_for(actor.stop.remote(), _STOP_SECONDS)
        self._ray.kill(actor)
