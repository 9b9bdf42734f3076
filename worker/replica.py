"""One replica, as a plain process or a Ray actor runs it."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Sequence

from kvstore.errors import KVMeshError
from kvstore.network import listen, url_of
from worker.settings import WorkerSettings
from worker.vllm.arguments import ranks_in
from worker.vllm.replica import vllm_replica


def resolve_engine(engine: str, engine_arguments: Sequence[str]) -> str:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if engine == "vllm" and not has_vllm:
        raise KVMeshError("vLLM is not installed: install it, or use --engine transformers.")
    engine = "vllm" if has_vllm and engine != "transformers" else "transformers"
    if engine_arguments and engine != "vllm":
        raise KVMeshError("Arguments after -- are for vLLM: remove them, or use --engine vllm.")
    return engine


def gpus_needed(settings: WorkerSettings) -> int:
    return ranks_in(settings.engine_arguments) if settings.engine == "vllm" else 1


@contextlib.asynccontextmanager
async def replica(settings: WorkerSettings) -> AsyncIterator[str]:
    """Serves at the URL given while the block runs."""
    with listen(settings.store.host, settings.port) as listener:
        url = url_of(listener)
        if settings.engine == "vllm":
            engine = vllm_replica(settings, listener)
        else:
            from worker.builtin.replica import builtin_replica  # Takes seconds, so after the port.

            engine = builtin_replica(settings, listener)
        async with engine:
            yield url
