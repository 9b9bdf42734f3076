"""One replica, as a plain process or a Ray actor runs it."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Sequence

from kvstore.errors import KVMeshError
from kvstore.network import listen, url_of
from worker.settings import WorkerSettings


def resolve_engine(engine: str, engine_arguments: Sequence[str]) -> str:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if engine == "vllm" and not has_vllm:
        raise KVMeshError("vLLM is not installed: install it, or use --engine transformers.")
    engine = "vllm" if has_vllm and engine != "transformers" else "transformers"
    if engine_arguments and engine != "vllm":
        raise KVMeshError("Arguments after -- are for vLLM: remove them, or use --engine vllm.")
    return engine


def gpus_needed(settings: WorkerSettings) -> int:
    return 1


@contextlib.asynccontextmanager
async def replica(settings: WorkerSettings) -> AsyncIterator[str]:
    """Serves at the URL given while the block runs."""
    with listen(settings.store.host, settings.port) as listener:
        from worker.builtin.replica import builtin_replica  # Takes seconds, so after the port.

        async with builtin_replica(settings, listener):
            yield url_of(listener)
