"""A fleet's replicas as a whole: starting them, scaling them, and giving them new weights."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence

from kvmesh.cluster.actors import ROOM_SECONDS, Actors
from kvmesh.cluster.driver import Cluster
from kvmesh.process import with_progress
from kvstore.checkpoint import locate_model
from kvstore.errors import KVMeshError
from router.replica import Replica
from router.settings import Drain
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_JOIN_SECONDS, _LEAVE_SECONDS = 60, 10
# A cluster's nodes may be starting along with the fleet.
_NODES_SECONDS = 60


def model_for_nodes(source: str, on_this_machine: bool) -> str:
    """Other machines download a model themselves, and have their own links to a folder."""
    if on_this_machine:
        return str(locate_model(source))
    folder = os.path.expanduser(source)
    return os.path.abspath(folder) if os.path.isdir(folder) else source


class Replicas:
    def __init__(
        self,
        cluster: Cluster,
        template: WorkerSettings,
        count: int,
        seen: Callable[[], list[Replica]],
    ) -> None:
        """`seen` gives the replicas as the router knows them."""
        self._actors = Actors(cluster, template, count)
        self._is_private, self._model, self._seen = cluster.is_private, template.model, seen

    async def start(self) -> None:
        patience = ROOM_SECONDS if self._is_private else _NODES_SECONDS
        self._model = await self._actors.pin(self._model, patience)
        await self._start_all(_names(0, self._actors.count), patience)

    async def stop(self) -> None:
        await self._actors.stop_all()

    async def scale(self, count: int, drain: Drain) -> None:
        if count > self._actors.count:
            await self._grow(count)
        elif count < self._actors.count:
            await self._shrink(count, drain)

    async def roll(self, source: str, drain: Drain) -> None:
        """Replace each replica in turn. If one fails, all go back to the old weights."""
        model = await asyncio.to_thread(model_for_nodes, source, self._is_private)
        model = await self._actors.pin(model)
        await self._actors.prepare(model)
        replaced = []
        try:
            for name in _names(0, self._actors.count):
                replaced.append(name)
                await self._replace(name, model, drain)
        except KVMeshError as error:
            log.error("The new weights failed, so the old ones come back: %s", error)
            for name in reversed(replaced):
                await self._restore(name, drain)
            raise KVMeshError(f"The old weights are still serving: {error}") from None
        self._model = model

    async def _grow(self, count: int) -> None:
        """If one fails, none of the new ones stays."""
        before, self._actors.count = self._actors.count, count
        names = _names(before, count)
        try:
            await with_progress(f"Adding {len(names)} replica(s)", self._start_all(names))
        except KVMeshError as error:
            await asyncio.gather(*map(self._actors.stop, names))
            self._actors.count = before
            raise KVMeshError(f"The fleet still has {before} replica(s). {error}") from None

    async def _shrink(self, count: int, drain: Drain) -> None:
        leaving = _names(count, self._actors.count)
        ready = {replica.id for replica in self._seen() if replica.ready}
        if ready & {*leaving} and not ready & {*_names(0, count)}:
            raise KVMeshError("None of the replicas that would stay is ready: try again later.")
        for name in reversed(leaving):
            await with_progress(f"Draining {name}", drain(name))
            await self._actors.stop(name)
            self._actors.count -= 1
        await _until(lambda: not any(r.id in leaving for r in self._seen()), _LEAVE_SECONDS)

    async def _replace(self, name: str, model: str, drain: Drain) -> None:
        # The old one goes first, as a GPU has no room for both.
        await drain(name)
        await self._actors.stop(name)
        await with_progress(f"Loading {model} on {name}", self._start(name, model))
        await drain(None)

    async def _restore(self, name: str, drain: Drain) -> None:
        try:
            await self._replace(name, self._model, drain)
        except KVMeshError as error:
            log.error("%s is not back on the old weights yet: %s", name, error)
            self._actors.keep_up(name, self._model)

    async def _start_all(self, names: Sequence[str], patience: float = ROOM_SECONDS) -> None:
        try:
            async with asyncio.TaskGroup() as starts:
                for name in names:
                    starts.create_task(self._start(name, self._model, patience))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _start(self, name: str, model: str, patience: float = ROOM_SECONDS) -> None:
        url = await self._actors.start(name, model, patience)

        def is_seen() -> bool:
            # By its URL too, since the router may still know an earlier replica of that name.
            named = [r for r in self._seen() if r.id == name and r.ready]
            return any(f"{r.description.url}/".startswith(f"{url}/") for r in named)

        if not await _until(is_seen, _JOIN_SECONDS):
            raise KVMeshError(
                f"{name} started but the router cannot see it: check Redis, and that this "
                f"machine can reach {url}."
            )


def _names(first: int, end: int) -> list[str]:
    return [f"replica-{number}" for number in range(first, end)]


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return condition()
