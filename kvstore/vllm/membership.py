"""Making an engine's directory, and joining the fleet with it."""

import asyncio
import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm.tokenizers import cached_tokenizer_from_config

from kvstore import loop
from kvstore.directory import Directory
from kvstore.errors import KVMeshError
from kvstore.lora import LoraLimits, linear_shapes, read_lora
from kvstore.remote_arena import ArenaTicket, open_arena
from kvstore.stubs.kvmesh_pb2 import Description
from kvstore.tasks import Background
from kvstore.vllm.health import until_served
from kvstore.vllm.identity import identify, weights_version
from kvstore.vllm.messages import RankReport
from kvstore.vllm.options import Options
from kvstore.vllm.speed import seed_meter
from kvstore.vocabulary import describe_tokenizer

log = logging.getLogger(__name__)

_SERVER_WAIT_SECONDS = 120
_open_here: dict["Member", list[ArenaTicket | None]] = {}


class Member:
    """An engine that may not share still joins, with no tiers, so that routers can use it."""

    def __init__(
        self,
        config: Any,
        options: Options,
        ranks: Sequence[RankReport],
        block_size: int,
        pages: int,
    ) -> None:
        self.refusal = next((rank.refusal for rank in ranks if rank.refusal), "")
        if len({rank.machine for rank in ranks}) > 1:
            self.refusal = "ranks on several machines"
        weights = ""
        try:
            weights = weights_version(config)
        except KVMeshError as reason:
            self.refusal = self.refusal or str(reason)
        self._identity = identify(config, ranks, block_size, weights)
        self._settings = options.store_settings(config.parallel_config.data_parallel_index)
        if self.refusal:
            log.warning("Every request bypasses the store, because of %s", self.refusal)
            self._settings = dataclasses.replace(self._settings, cache="off")
        self.background = Background()
        self.store = loop.run(
            self._open(config, ranks, _describe(config, options, ranks[0], pages))
        )
        _open_here[self] = [rank.arena for rank in ranks]
        self.store.activity.kv_tokens = pages * block_size
        if config.lora_config and options.url:
            self.store.adapters.check = _adapter_check(config)

    def close(self) -> None:
        if _open_here.pop(self, None) is not None:
            loop.run(self.background.close())
            loop.run(self.store.close())

    async def _open(
        self, config: Any, ranks: Sequence[RankReport], description: Description
    ) -> Directory:
        arenas = [open_arena(rank.arena) for rank in ranks if rank.arena and not self.refusal]
        description.refusal = self.refusal
        store = Directory(self._identity, arenas, self._settings, description)
        seed_meter(store.meter, config, min(rank.flops for rank in ranks))
        for tier in store.tiers.all:
            size = tier.pool.capacity * sum(arena.info.block_bytes for arena in arenas)
            tokens = tier.pool.capacity * self._identity.block_size
            log.info("The %s tier holds %d tokens in %.2f GiB", tier.name, tokens, size / 2**30)
        if description.url:
            self.background.spawn(self._join_once_served(store))
        else:
            await store.start()
        return store

    async def _join_once_served(self, store: Directory) -> None:
        """vLLM's HTTP server starts after its engine, and routers use whatever has joined."""
        url = store.description.url
        try:
            async with asyncio.timeout(_SERVER_WAIT_SECONDS):
                await until_served(url)
        except TimeoutError:
            log.warning("Nothing answers at %s, which routers are given as this server's URL", url)
        await store.start()


def close_directory_using(arena: ArenaTicket) -> None:
    """vLLM stops its ranks first, but a directory needs its arenas to finish writing to disk."""
    for member in [member for member, arenas in _open_here.items() if arena in arenas]:
        member.close()


def _adapter_check(config: Any) -> Callable[[Path], object]:
    """Refuses an adapter that does not fit the model, before vLLM is asked to load it."""
    shape = copy.deepcopy(config.model_config.hf_config)
    kind: Any = getattr(transformers, (shape.architectures or [""])[0], None)
    if kind is None or not isinstance(shape, kind.config_class):
        return lambda folder: None  # Only vLLM knows this model's form, and it checks on load.
    with torch.device("meta"):
        shapes = linear_shapes(kind(shape))
    return partial(read_lora, limits=LoraLimits(config.lora_config.max_lora_rank, shapes))


def _describe(config: Any, options: Options, rank: RankReport, pages: int) -> Description:
    model, engine = config.model_config, config.parallel_config.data_parallel_index
    description = Description(
        model=model.served_model_name,
        url=options.url.rstrip("/").replace("{engine}", str(engine)),
        pid=options.worker_pid,
        max_model_len=model.max_model_len,
        device=rank.device,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        engine_blocks=pages if config.cache_config.enable_prefix_caching else 0,
    )
    tokenizer = cached_tokenizer_from_config(model) if options.url else None
    if hasattr(tokenizer, "backend_tokenizer"):
        description.vocabulary.CopyFrom(describe_tokenizer(tokenizer))
    return description
