"""This process as a Ray driver, of a private cluster or of one that exists."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, TypeVar

from kvmesh.cluster import node as nodes
from kvmesh.cluster.placement import Claim, Node
from kvstore.errors import KVMeshError
from kvstore.network import LOOPBACK
from worker.actor import Found, ReplicaActor, find_model
from worker.settings import WorkerSettings

T = TypeVar("T")

_HEAD_SECONDS = 10
_PASSED_ON = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DISABLE_TELEMETRY",
    "GRPC_VERBOSITY",
    "KVMESH_CLUSTER_TLS_",
    "UCX_",
    "VLLM_",
)
_EACH_HOSTS_OWN = ("UCX_NET_DEVICES", "VLLM_HOST_IP")


class Cluster:
    """Ray's calls block while its head is away, and the router shares this thread."""

    def __init__(self, ray: ModuleType, is_private: bool) -> None:
        self.is_private, self.errors = is_private, ray.exceptions
        self._ray = ray
        self._actor_class = ray.remote(
            max_restarts=-1, max_task_retries=-1, enable_task_events=False
        )(ReplicaActor)
        self._find_model = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(find_model)

    async def nodes(self) -> list[Node]:
        return [
            Node(
                node["NodeID"],
                node["NodeManagerAddress"],
                node["Resources"].get("CPU", 0),
                node["Resources"].get("GPU", 0),
            )
            for node in await _from_head(self._ray.nodes)
            if node["Alive"]
        ]

    async def create(self, node: Node, claim: Claim, settings: WorkerSettings) -> Any:
        """Ray restarts the actor on that node. Its calls fail if the node is full, or is lost.

        The secrets go as arguments, since Ray shows a runtime environment to anyone who asks.
        """
        placed = self._actor_class.options(
            num_cpus=claim.cpus, num_gpus=claim.gpus, scheduling_strategy=self._on(node)
        )
        return await _from_head(lambda: placed.remote(settings, _environment()))

    async def find_model(self, node: Node, source: str, whole: bool) -> Found:
        placed = self._find_model.options(scheduling_strategy=self._on(node))
        finding = await _from_head(lambda: placed.remote(source, whole, _environment()))
        try:
            found: Found = await finding
        except self.errors.RayError as error:
            return Found(error=cannot_run(error))
        return found

    async def kill(self, actor: Any) -> None:
        with contextlib.suppress(KVMeshError):
            await _from_head(lambda: self._ray.kill(actor))

    def _on(self, node: Node) -> object:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            node.id, soft=False, _fail_on_unavailable=True
        )


def cannot_run(error: Exception) -> str:
    cause = str(error).strip().rpartition("\n")[2]
    return f"Ray could not run kvmesh, which every node needs in this version: {cause}"


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_ON) and name not in _EACH_HOSTS_OWN
    }


async def _from_head(call: Callable[[], T]) -> T:
    """In a thread that the process does not wait for as it exits, unlike an executor's."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:  # noqa: BLE001
                result.set_exception(KVMeshError(f"Ray failed: {_one_line(error)}"))

    threading.Thread(target=run, daemon=True).start()
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            return await asyncio.wrap_future(result)
    except TimeoutError:
        raise KVMeshError("Ray's head does not answer: start it and this fleet again.") from None


@contextlib.asynccontextmanager
async def ray_cluster(address: str | None) -> AsyncIterator[Cluster]:
    """With no `address` it starts one, which listens only on loopback."""
    os.environ.update(nodes.NO_OUTSIDE_CONTACT, RAY_DEDUP_LOGS="0")
    named = f"--node-name={nodes.ONE_FLEETS_OWN}"
    with contextlib.ExitStack() as stack:
        own, raylet = None, address and nodes.local_raylet(address)
        if not address:
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
            head = [named, *nodes.head_arguments(0)]
            own = stack.enter_context(nodes.own_node(LOOPBACK, head, leaves=False))
        elif not raylet:  # A driver needs a node beside it.
            empty = [named, f"--address={address}", "--num-cpus=0", "--num-gpus=0"]
            own = stack.enter_context(nodes.own_node(nodes.reach_head(address), empty))
        try:
            import ray  # It reads the settings above as it is imported.
        except ModuleNotFoundError:
            raise KVMeshError(nodes.NO_RAY) from None
        raylet = await own.started() if own else raylet
        assert raylet
        stack.callback(ray.shutdown)
        _connect(ray, raylet)
        yield Cluster(ray, is_private=not address)


def _connect(ray: ModuleType, raylet: nodes.Raylet) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the current folder on its workers' path, where a user's `worker.py` may be.
        # This one holds no module on any node, and nobody can put one there.
        with contextlib.chdir("/proc/self/fd"):
            ray.init(
                address=raylet.head,
                logging_level=logging.ERROR,
                _node_ip_address=raylet.host,
                _temp_dir=raylet.folder,
            )
    except ray.exceptions.AuthenticationError:
        raise KVMeshError(nodes.REFUSED) from None
    except (ConnectionError, RuntimeError) as error:
        raise KVMeshError(f"Cannot join Ray at {raylet.head}: {_one_line(error)}") from None
    finally:
        signal.signal(signal.SIGTERM, on_terminate)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
