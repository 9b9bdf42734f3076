"""Reading a PEFT LoRA adapter, and refusing one that does not fit the base model."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from kvstore.adapters import WEIGHTS_FILE, read_config
from kvstore.errors import KVMeshError

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Each changes what the adapter computes, in a way that at least one engine would ignore.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "trainable_token_indices",
)


class LoraLimits(NamedTuple):
    max_rank: int
    shapes: Mapping[str, tuple[int, int]]
    """Inputs and outputs of each layer that an adapter may change."""


class Lora(NamedTuple):
    scale: float
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """A and B for each layer, which then adds `scale * B A x` to its output."""


def linear_shapes(network: Any) -> dict[str, tuple[int, int]]:
    """Of a transformers model, which may be on the meta device."""
    shapes = {}
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not network.get_output_embeddings():
            shapes[name] = module.in_features, module.out_features
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer.
            shapes[name] = module.nx, module.nf
    return shapes


def read_lora(folder: Path, limits: LoraLimits) -> Lora:
    rank, scale = _rank_and_scale(read_config(folder), limits.max_rank)
    try:
        tensors = load((folder / WEIGHTS_FILE).read_bytes())
    except SafetensorError as error:
        raise KVMeshError(f"The adapter's {WEIGHTS_FILE} is damaged: {error}") from None
    found: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        parts = _TENSOR_NAME.fullmatch(name)
        if not parts or parts[1] not in limits.shapes:
            raise KVMeshError(f"The adapter's {name[:200]} fits no linear layer of the base model.")
        inputs, outputs = limits.shapes[parts[1]]
        wanted = (rank, inputs) if parts[2] == "A" else (outputs, rank)
        if tensor.shape != wanted:
            raise KVMeshError(
                f"The adapter's {name} has shape {tuple(tensor.shape)}, and the base model "
                f"needs {wanted} at rank {rank}."
            )
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise KVMeshError(f"The adapter's {name} has values that are not finite floats.")
        found.setdefault(parts[1], {})[parts[2]] = tensor
    if not found:
        raise KVMeshError("The adapter has no weights.")
    if lone := [layer for layer, pair in found.items() if len(pair) < 2]:
        raise KVMeshError(f"The adapter has only one of lora_A and lora_B for {lone[0]}.")
    return Lora(scale, {layer: (pair["A"], pair["B"]) for layer, pair in found.items()})


def _rank_and_scale(config: dict[str, object], max_rank: int) -> tuple[int, float]:
    if config.get("peft_type") != "LORA":
        raise KVMeshError(f"The adapter's peft_type is {config.get('peft_type')!r}, not 'LORA'.")
    used = [option for option in _UNSUPPORTED if config.get(option)]
    if used := used + ["bias"] * (config.get("bias", "none") != "none"):
        raise KVMeshError(f"The adapter uses {used[0]}, which is not supported.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise KVMeshError("The adapter's config needs a positive rank r and a number lora_alpha.")
    if not math.isfinite(alpha):
        raise KVMeshError("The adapter's lora_alpha is not finite.")
    if rank > max_rank:
        raise KVMeshError(
            f"The adapter's rank is {rank} and the engine's limit is {max_rank}: "
            "raise --max-lora-rank."
        )
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
