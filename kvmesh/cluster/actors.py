"""Each replica's Ray actor: placing it, and keeping it up."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import random
import time
from collections import Counter
from typing import Any

from kvmesh.cluster import placement
from kvmesh.cluster.driver import Cluster, cannot_run
from kvmesh.cluster.placement import Claim, Node
from kvstore.errors import KVMeshError
from worker.actor import State
from worker.replica import gpus_needed
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_CREATE_SECONDS, _STOP_SECONDS = 120, 30
_CHECK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10
# Ray takes a moment to learn that a stopped replica's GPUs are free.
ROOM_SECONDS = 3


@dataclasses.dataclass
class _Placed:
    node: Node
    actor: Any = None
    pid: int = 0
    serving: bool = False


class Actors:
    def __init__(self, cluster: Cluster, template: WorkerSettings, count: int) -> None:
        self.count = count
        """How many replicas there are to be. They divide their nodes by it."""
        self._cluster, self._template = cluster, template
        self._claim: Claim | None = None
        self._placed: dict[str, _Placed] = {}
        self._keeping: dict[str, asyncio.Task[None]] = {}

    async def start(self, name: str, model: str, patience: float = ROOM_SECONDS) -> str:
        """Gives the replica's URL once it serves. `patience` is how long to wait for room."""
        state = await self._place(name, model, patience)
        placed = self._placed[name]
        if not (self._cluster.is_private or await self._ask(name, placed.actor.reaches_redis)):
            raise KVMeshError(
                f"{name} cannot reach Redis from {placed.node.host}: give a --redis URL that "
                "every node can reach."
            )
        while not state.url:
            state = await self._check(name)
        self.keep_up(name, model)
        return state.url

    def keep_up(self, name: str, model: str) -> None:
        if name not in self._keeping:
            self._keeping[name] = asyncio.create_task(self._keep_up(name, model))

    async def stop(self, name: str) -> None:
        """It finishes its requests first."""
        if keeping := self._keeping.pop(name, None):
            keeping.cancel()
            await asyncio.wait([keeping])
        if (placed := self._placed.get(name)) and placed.serving:
            with contextlib.suppress(self._cluster.errors.RayError, TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await placed.actor.stop.remote()
        await self._kill(name)

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, {*self._placed, *self._keeping}))

    async def pin(self, model: str, patience: float = ROOM_SECONDS) -> str:
        """So that a replica started later gets the same weights, whatever the hub has by then."""
        if os.path.isabs(model):
            return model
        deadline = time.monotonic() + patience
        while True:
            nodes, claim = await self._suitable_nodes()
            if nodes:
                return await self._find(nodes[0], model, whole=False)
            await _wait_for_room(claim, "a replica", deadline)

    async def prepare(self, model: str) -> None:
        """Have each node fetch the model and check it, before any replica is stopped for it."""
        nodes = {placed.node for placed in self._placed.values()}
        await asyncio.gather(*(self._find(node, model, whole=True) for node in nodes))

    async def _find(self, node: Node, model: str, whole: bool) -> str:
        found = await self._cluster.find_model(node, model, whole)
        if found.error:
            raise KVMeshError(self._where(node) + found.error)
        return found.model

    async def _keep_up(self, name: str, model: str) -> None:
        """Ray restarts a replica on its own node. If that fails, it is placed anew."""
        pause, told, shunned = _CHECK_SECONDS, "", None
        while True:
            try:
                if name not in self._placed:
                    await self._place(name, model, ROOM_SECONDS, shunned)
                    log.info("Starting %s on %s", name, self._placed[name].node.host)
                if (await self._check(name)).url:
                    pause, told = _CHECK_SECONDS, ""
            except KVMeshError as error:
                if told != (told := str(error)):
                    log.warning("%s is down, and will be started again. %s", name, error)
                shunned = self._placed[name].node if name in self._placed else shunned
                await self._kill(name)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause if name not in self._placed else _CHECK_SECONDS)

    async def _place(
        self, name: str, model: str, patience: float, shunned: Node | None = None
    ) -> State:
        deadline = time.monotonic() + patience
        while True:
            nodes, claim = await self._suitable_nodes()
            untried = set(nodes)
            while node := self._choose([n for n in nodes if n in untried], claim, shunned):
                untried.remove(node)
                if not (self._claim or claim.gpus or self._cluster.is_private):
                    log.info("No node has a GPU, so this fleet runs on CPUs")
                self._claim, self._placed[name] = claim, _Placed(node)
                if state := await self._create(name, model, claim, nodes):
                    return state
                await self._kill(name)
            await _wait_for_room(claim, name, deadline)

    async def _suitable_nodes(self) -> tuple[list[Node], Claim]:
        nodes = await self._cluster.nodes()
        random.shuffle(nodes)  # So that fleets do not all begin on one node.
        claim = self._claim or self._make_claim(nodes)
        return placement.suitable(nodes, claim), claim

    def _choose(self, nodes: list[Node], claim: Claim, shunned: Node | None) -> Node | None:
        placed = Counter(each.node.id for each in self._placed.values())
        others = [node for node in nodes if node != shunned]
        return placement.emptiest(others, claim, placed) or placement.emptiest(nodes, claim, placed)

    def _make_claim(self, nodes: list[Node]) -> Claim:
        """Unless told how many cores, it reserves none, so that more replicas always fit."""
        template, gpus = self._template, sum(node.gpus for node in nodes if node.cpus)
        ranks = gpus_needed(template)
        if self._cluster.is_private:
            cpus, each = 0, placement.gpus_each(self.count, gpus, ranks)
        else:
            cpus, each = template.threads or 0, ranks if gpus else 0
        if ranks == 1:
            each = min(each, template.gpu_share or 1)
        return Claim(cpus, placement.in_rays_units(each))

    async def _create(self, name: str, model: str, claim: Claim, nodes: list[Node]) -> State | None:
        """None if other jobs have filled the node, or it has gone."""
        placed, template = self._placed[name], self._template
        share = self._share(placed.node, placement.expected_on(placed.node, nodes, self.count))
        store = dataclasses.replace(
            template.store, replica=name, host=placed.node.host, grpc_port=0, machine_share=share
        )
        settings = dataclasses.replace(
            template,
            model=model,
            port=0,
            threads=self._threads(placed.node, share),
            gpu_share=min(claim.gpus, 1.0) or 1.0,
            store=store,
        )
        placed.actor = await self._cluster.create(placed.node, claim, settings)
        try:
            async with asyncio.timeout(_CREATE_SECONDS):
                state: State = await placed.actor.check.remote(settings.threads, 0)
                placed.pid = state.pid
                return state
        except (self._cluster.errors.ActorUnschedulableError, TimeoutError):
            return None
        except self._cluster.errors.RayError as error:
            raise KVMeshError(self._where(placed.node) + cannot_run(error)) from None

    def _share(self, node: Node, expected: int = 0) -> float:
        """Of a node's cores and memory."""
        if self._claim and self._claim.gpus and not self._cluster.is_private:
            return self._claim.gpus / node.gpus
        return 1 / max(sum(each.node == node for each in self._placed.values()), expected, 1)

    def _threads(self, node: Node, share: float) -> int:
        return self._template.threads or max(int(node.cpus * share + 1e-9), 1)

    async def _check(self, name: str) -> State:
        placed = self._placed[name]
        threads = self._threads(placed.node, self._share(placed.node))
        state: State = await self._ask(name, placed.actor.check, threads, _CHECK_SECONDS)
        restarted, was_serving = state.pid != placed.pid, placed.serving
        placed.pid, placed.serving = state.pid, bool(state.url)
        if restarted and not was_serving:
            raise KVMeshError(f"{name} died while starting: if memory ran out, lower --host-cache.")
        if restarted:
            log.warning("%s has ended, and Ray is starting it again", name)
        if state.error:
            raise KVMeshError(self._where(placed.node) + state.error)
        return state

    async def _ask(self, name: str, method: Any, *arguments: object) -> Any:
        node = self._placed[name].node
        try:
            return await method.remote(*arguments)
        except self._cluster.errors.RayError:
            raise KVMeshError(f"Ray has lost {name}, or its node at {node.host}.") from None

    async def _kill(self, name: str) -> None:
        if (placed := self._placed.pop(name, None)) and placed.actor:
            await self._cluster.kill(placed.actor)

    def _where(self, node: Node) -> str:
        return "" if self._cluster.is_private else f"On the node at {node.host}: "


async def _wait_for_room(claim: Claim, name: str, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise KVMeshError(
            f"No Ray node has {claim} for {name}: add a node, or run fewer replicas."
            + (" With --gpu-share, replicas can share a GPU." if claim.gpus else "")
        )
    await asyncio.sleep(_CHECK_SECONDS)
