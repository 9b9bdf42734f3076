"""One replica, as a plain process or a Ray actor runs it."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from kvstore.errors import KVMeshError
from kvstore.network import listen, url_of
from worker.settings import WorkerSettings
from worker.vllm.arguments import ranks_in
from worker.vllm.replica import vllm_replica


class Serving(NamedTuple):
    url: str
    set_threads: Callable[[int], object]


def resolve_engine(engine: str, engine_arguments: Sequence[str]) -> str:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if engine == "vllm" and not has_vllm:
        raise KVMeshError("vLLM is not installed: install it, or use --engine transformers.")
    engine = "vllm" if has_vllm and engine != "transformers" else "transformers"
    if engine_arguments and engine != "vllm":
        raise KVMeshError("Arguments after -- are for vLLM: remove them, or use --engine vllm.")
    return engine


def gpus_needed(settings: WorkerSettings) -> int:
    return ranks_in(settings.engine_arguments)


@contextlib.asynccontextmanager
async def replica(settings: WorkerSettings) -> AsyncIterator[Serving]:
    """Serves while the block runs."""
    engine = resolve_engine(settings.engine, settings.engine_arguments)
    with listen(settings.store.host, settings.port, "--engine-port") as listener:
        url = url_of(listener)
        if engine == "vllm":
            async with vllm_replica(settings, listener):
                yield Serving(url, lambda threads: None)  # vLLM's are fixed at its start.
        else:
            from worker.builtin.replica import builtin_replica  # Takes seconds, so after the port.

            async with builtin_replica(settings, listener) as set_threads:
                yield Serving(url, set_threads)
