"""Starting vLLM, watching it, and making sure that it ends with the worker."""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from kvstore.checkpoint import locate_model
from kvstore.children import kept_process, socket_folder
from kvstore.engine_client import EngineClient, EngineRefusedError
from kvstore.errors import KVMeshError
from kvstore.http import DRAIN_SECONDS
from kvstore.network import url_of
from kvstore.vllm.health import until_served
from worker.settings import WorkerSettings
from worker.vllm.arguments import DRAIN_PATH_VARIABLE, command_line, environment, is_cpu_build
from worker.vllm.output import Output

# -P keeps a worker.py in the current folder from hiding this package.
SERVE = [sys.executable, "-P", "-m", "worker.vllm.command", "serve"]
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 8


@contextlib.asynccontextmanager
async def vllm_replica(settings: WorkerSettings, listener: socket.socket) -> AsyncIterator[None]:
    """Serves while the block runs. If vLLM ends first, the block ends with vLLM's error."""
    url, on_cpu = url_of(listener), is_cpu_build()
    command = command_line(settings, listener.getsockname()[1], on_cpu)
    command[0] = str(locate_model(settings.model))
    variables = environment(settings, on_cpu)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_kept_for_another(listener))
        turn = stack.enter_context(contextlib.ExitStack())
        if settings.gpu_share < 1 and not on_cpu:
            await _take_turn_on_gpu(turn)
        process = stack.enter_context(_running(command, variables))
        output = Output(process)
        try:
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(_watch(process, output))
                await until_served(url)
                turn.close()
                try:
                    yield
                finally:
                    watching.cancel()
                    await _drain(url, settings.store.secret, variables[DRAIN_PATH_VARIABLE])
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _take_turn_on_gpu(turn: contextlib.ExitStack) -> None:
    """vLLM counts all that a GPU loses during its start as its own, so replicas start in turn."""
    gpu = re.sub(r"\W", "_", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    path = Path(tempfile.gettempdir(), f"kvmesh-{os.getuid()}-gpu-{gpu}.lock")
    lock = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    turn.callback(os.close, lock)
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(_POLL_SECONDS)


async def _drain(url: str, secret: str, path: str) -> None:
    """vLLM's own draining would answer new requests as if they had been aborted."""
    with contextlib.suppress(EngineRefusedError, TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            await EngineClient(url, secret).post(path, {})


@contextlib.contextmanager
def _kept_for_another(listener: socket.socket) -> Iterator[None]:
    """A socket that is bound and not listening lets vLLM have the port, and no chance comer."""
    address = listener.getsockname()
    with socket.socket(listener.family) as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.close()
        keeper.bind(address)
        yield


@contextlib.contextmanager
def _running(command: list[str], variables: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    sockets, files = socket_folder(), Path(tempfile.mkdtemp(prefix="kvmesh-vllm-"))
    with kept_process(
        [*SERVE, *command],
        [sockets, files],
        _GRACE_SECONDS,
        env={"VLLM_RPC_BASE_PATH": str(sockets)} | variables | {"TMPDIR": str(files)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        yield process


async def _watch(process: "subprocess.Popen[bytes]", output: Output) -> None:
    while process.poll() is None:
        await asyncio.sleep(_POLL_SECONDS)
    cause = await asyncio.to_thread(output.cause)
    if process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) and not cause:
        cause = "it was killed, most often for want of memory"
    raise KVMeshError(f"vLLM exited with status {process.returncode}: {cause or 'see its log'}")
