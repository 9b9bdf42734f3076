"""Putting a built-in replica together."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers

from kvstore import http
from kvstore.arena import Arena
from kvstore.checkpoint import locate_model, model_id
from kvstore.directory import Directory
from kvstore.errors import KVMeshError
from kvstore.identity import Identity
from kvstore.lora import read_lora
from kvstore.memory import default_host_bytes
from kvstore.network import url_of
from kvstore.stubs.kvmesh_pb2 import Description
from kvstore.vocabulary import describe_tokenizer
from worker.builtin.adapters import Adapters
from worker.builtin.api import Api
from worker.builtin.engine import Engine
from worker.builtin.model import Model, load_model
from worker.builtin.pages import BLOCK_SIZE, KVCache, page_bytes
from worker.builtin.runner import Runner
from worker.builtin.text import Codec
from worker.settings import WorkerSettings

# Raise it with any change here that alters the KV computed or its place in a page.
_ENGINE_REVISION = 1
_GPU_USE = 0.85


@contextlib.asynccontextmanager
async def builtin_replica(
    settings: WorkerSettings, listener: socket.socket
) -> AsyncIterator[Callable[[int], object]]:
    """Serves while the block runs. Gives a function that changes its number of threads."""
    if settings.threads:
        torch.set_num_threads(settings.threads)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    folder = locate_model(settings.model)
    model = load_model(folder, settings.served_name, device, settings.dtype)
    engine_bytes, device_bytes = _budget(settings, device)
    cache = KVCache(model, max(engine_bytes // page_bytes(model), 1))
    max_length = _max_length(settings, model, cache)
    codec = Codec(folder, model.vocabulary_size, max_length)
    runner = Runner(model, cache)
    async with contextlib.AsyncExitStack() as stack:
        arenas = []
        if settings.store.cache != "off":
            host_bytes = settings.store.host_bytes or default_host_bytes(
                settings.store.machine_share
            )
            arena = Arena(
                cache.pages(),
                host_bytes=host_bytes,
                device_bytes=device_bytes,
                host=settings.store.host,
                layers=cache.layers(),
            )
            stack.callback(arena.close)
            arenas.append(arena)
        description = Description(
            model=settings.served_name,
            url=url_of(listener),
            max_model_len=max_length,
            vocabulary=describe_tokenizer(codec.tokenizer),
            device=str(device),
            shortest_first=True,
            step_tokens=runner.step_tokens,
        )
        store = Directory(_identity(settings, model), arenas, settings.store, description)
        stack.push_async_callback(store.close)
        store.activity.kv_tokens = cache.capacity * BLOCK_SIZE
        compute = stack.enter_context(ThreadPoolExecutor(1, "kvmesh-compute"))
        for step in await asyncio.wrap_future(compute.submit(list, runner.calibrate(max_length))):
            store.meter.observe_step(step.tokens, step.pairs, step.seconds, lasting=True)
        engine = Engine(runner, compute, cache, store, model.end_tokens())
        stack.push_async_callback(engine.close)
        adapters = Adapters(model.network, settings.max_lora_rank, store.activity.resident_adapters)
        if settings.enable_lora:
            store.adapters.check = partial(read_lora, limits=adapters.limits)
        api = Api(engine, codec, adapters, settings.served_name, max_length, settings.store.secret)
        await stack.enter_async_context(http.serving(api.app, listener))
        gc.freeze()  # A full collection of torch's and transformers' objects would stall a request.
        await store.start()
        await store.joined.wait()
        yield lambda threads: compute.submit(torch.set_num_threads, threads)


def _budget(settings: WorkerSettings, device: torch.device) -> tuple[int, int]:
    """Bytes for running sequences, and for the device tier."""
    asked = settings.store.device_bytes
    if device.type == "cpu":
        return settings.cpu_pages_bytes(), asked or 0
    free, total = torch.cuda.mem_get_info(device)
    spare = int(_GPU_USE * min(total * settings.gpu_share - torch.cuda.memory_reserved(), free))
    device_bytes = spare // 2 if asked is None else asked
    if spare <= device_bytes:
        raise KVMeshError(
            "No GPU memory is left for running requests: lower --device-cache or --replicas."
        )
    return spare - device_bytes, device_bytes


def _max_length(settings: WorkerSettings, model: Model, cache: KVCache) -> int:
    fits = cache.capacity * BLOCK_SIZE
    limit = min(getattr(model.config, "max_position_embeddings", fits), fits)
    if settings.max_model_len and settings.max_model_len > limit:
        raise KVMeshError(f"The model and the memory allow {limit} tokens: lower --max-model-len.")
    return settings.max_model_len or limit


def _identity(settings: WorkerSettings, model: Model) -> Identity:
    dtype = str(model.network.dtype).removeprefix("torch.")
    return Identity(
        model=model_id(settings.served_name),
        weights=model.weights,
        dtype=dtype,
        quantization=str(getattr(model.network, "quantization_method", "")),
        kv_dtype=dtype,
        block_size=BLOCK_SIZE,
        engine="transformers",
        engine_version=f"{transformers.__version__}/{torch.__version__}/{_ENGINE_REVISION}",
        attention_backend=f"sdpa-{model.network.device.type}",
        page_layout=f"kv,layer,token,head:{model.layers},{model.key_shape},{model.value_shape}",
    )
