"""What the connector needs and vLLM has no hook for."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.executor.abstract import Executor

from kvstore.errors import KVMeshError
from kvstore.vllm.adapters import AdapterLoad, stamp
from kvstore.vllm.options import read_options
from kvstore.vllm.refusals import refuse_config

_adapter_loads: list[AdapterLoad] = []
has_budgeted = False
"""vLLM may import the connector only after it has planned its pages."""


@functools.cache
def budget_for_device_tier() -> None:
    """Take the device tier out of the memory that vLLM finds for KV, before it plans its pages."""
    measure = Executor.determine_available_memory

    @functools.wraps(measure)
    def measure_less_the_tier(executor: Any) -> list[int]:
        global has_budgeted
        has_budgeted = True
        budgets: list[int] = measure(executor)
        config = executor.vllm_config
        if getattr(config.kv_transfer_config, "kv_connector", None) != "KVMeshConnector":
            return budgets
        if refuse_config(config):
            return budgets
        options = read_options(config.kv_transfer_config.kv_connector_extra_config)
        on_gpu = config.device_config.device_type == "cuda"
        left = [budget - options.device_tier_from(budget, on_gpu) for budget in budgets]
        if min(left) <= 0 < min(budgets):
            raise KVMeshError(
                f"The device tier must be less than vLLM's {min(budgets) / 2**30:.1f} GiB for KV: "
                "lower --device-cache."
            )
        return left

    Executor.determine_available_memory = measure_less_the_tier


@functools.cache
def watch_adapter_loads() -> None:
    """vLLM can give an adapter's id other weights at any time, even under a running request."""
    load = WorkerLoRAManager._load_adapter

    @functools.wraps(load)
    def load_and_note(manager: Any, adapter: Any) -> Any:
        before = stamp(adapter.lora_path)
        loaded = load(manager, adapter)
        files = before if stamp(adapter.lora_path) == before else None
        _adapter_loads.append(AdapterLoad(adapter.lora_int_id, adapter.lora_path, files))
        return loaded

    WorkerLoRAManager._load_adapter = load_and_note


@functools.cache
def keep_adapters_off_the_base_model() -> None:
    """On a CPU, 0.32 takes the index -1, "no adapter", for its last slot, and applies that."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    shrink = lora_ops.bgmv_shrink

    def shrink_adapted_rows(inputs: Any, weights: Any, output: Any, slots: Any, *more: Any) -> None:
        shrink(inputs, weights, output, slots, *more)
        output.masked_fill_((slots < 0)[:, None], 0)

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = shrink_adapted_rows


def before_cache_reset(manager: Any, release_pages: Callable[[], None]) -> None:
    """vLLM keeps its whole cache, whatever has become of the weights, while any page is held."""
    reset = manager.reset_prefix_cache

    def release_and_reset(*arguments: Any, **options: Any) -> Any:
        release_pages()
        return reset(*arguments, **options)

    manager.reset_prefix_cache = release_and_reset


def take_adapter_loads() -> list[AdapterLoad]:
    loads, _adapter_loads[:] = _adapter_loads[:], []
    return loads
