"""The connector in a rank: it gives the rank's pages to an arena, and serves that arena."""

import platform
import socket
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from kvstore import loop
from kvstore.copies import Pages
from kvstore.memory import default_host_bytes
from kvstore.remote_arena import ArenaServer
from kvstore.sketch import KVLayer
from kvstore.vllm import patches
from kvstore.vllm.membership import close_directory_using
from kvstore.vllm.messages import RankReport
from kvstore.vllm.options import Options
from kvstore.vllm.pages import numbers_of, pages_of
from kvstore.vllm.refusals import layer_specs, refuse_config, refuse_pages
from kvstore.vllm.speed import measure_flops


class RankSide:
    def __init__(self, config: Any, kv_cache_config: Any, options: Options) -> None:
        self._config, self._kv_cache_config, self._options = config, kv_cache_config, options
        self._server: ArenaServer | None = None
        self.report = RankReport(socket.gethostname(), config.device_config.device_type)
        if config.lora_config:
            patches.watch_adapter_loads()
            if config.device_config.device_type == "cpu":
                patches.keep_adapters_off_the_base_model()

    def register(self, layers: dict[str, torch.Tensor]) -> None:
        config, report = self._config, self.report
        device = next((layer.device for layer in layers.values()), torch.device("cpu"))
        report.device, report.flops = str(device), measure_flops(device, config.model_config.dtype)
        report.refusal = refuse_config(config) or refuse_pages(self._kv_cache_config)
        if report.refusal:
            return
        specs = layer_specs(self._kv_cache_config.kv_cache_groups[0])
        pages = pages_of(layers.values(), next(iter(specs.values())).block_size)
        backends = sorted(backend.get_name() for backend in get_current_attn_backends(config))
        report.attention_backend = f"{'+'.join(backends)}@{_instruction_set(device)}"
        report.kv_dtype = str(pages.dtype).removeprefix("torch.")
        shapes = [tuple(part.shape[1:]) for part in pages.parts]
        report.page_layout = repr((list(layers), shapes, specs))
        if self._options.cache != "off":
            dtypes = config.cache_config.cache_dtype, config.model_config.dtype
            self._open_arena(pages, numbers_of(layers, specs, *dtypes))

    def close(self) -> None:
        if server := self._server:
            self._server = None
            close_directory_using(server.ticket)
            loop.run(server.close())
            self._arena.close()

    def _open_arena(self, pages: Pages, layers: list[KVLayer]) -> None:
        # vLLM's API server imports the connector too, and has no use for NIXL.
        from kvstore.arena import Arena

        options, parallel = self._options, self._config.parallel_config
        host_bytes = options.host_cache or default_host_bytes(
            options.share_of_machine(parallel.world_size)
        )
        pages_bytes = self._kv_cache_config.num_blocks * pages.block_bytes
        self._arena = Arena(
            pages,
            host_bytes=host_bytes // parallel.world_size,
            device_bytes=options.device_tier_beside(pages_bytes, pages.device.type == "cuda"),
            host=options.host,
            rank=parallel.rank % parallel.world_size,
            layers=layers,
        )

        async def serve() -> ArenaServer:
            server = ArenaServer(self._arena)
            await server.start()
            return server

        self._server = loop.run(serve())
        self.report.arena = self._server.ticket


def _instruction_set(device: torch.device) -> str:
    """A backend picks its kernels by this, and on a CPU its order within a page too."""
    if device.type == "cuda":
        return "sm{}{}".format(*torch.cuda.get_device_capability(device))
    amx = "-amx" if torch.cpu._is_amx_tile_supported() else ""
    return f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}{amx}"
