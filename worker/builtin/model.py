"""Loading a transformers model, and refusing one whose KV this engine cannot cache rightly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from kvstore.checkpoint import WeightFiles
from kvstore.errors import KVMeshError
from kvstore.shareable import why_unshareable
from worker.builtin import attention

_UNSUPPORTED_OPTIONS = {
    "sliding_window": "sliding-window attention",
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "an attention bias",
    "alibi": "an attention bias",
    "mask": "an attention mask of its own",
}


@dataclass(frozen=True)
class Model:
    network: Any
    weights: str
    layers: int
    key_shape: tuple[int, int]
    value_shape: tuple[int, int]
    """Heads and dimensions."""

    @property
    def config(self) -> Any:
        return self.network.config.get_text_config()

    @property
    def vocabulary_size(self) -> int:
        return int(self.network.get_input_embeddings().num_embeddings)

    def end_tokens(self) -> frozenset[int]:
        tokens = self.network.generation_config.eos_token_id
        return frozenset([tokens] if isinstance(tokens, int) else tokens or ())


class _UncacheableError(Exception):
    pass


def load_model(folder: Path, name: str, device: torch.device, dtype: str) -> Model:
    transformers.logging.disable_progress_bar()
    files = WeightFiles(folder)
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"  # Without bfloat16 instructions, a CPU is five times slower in it.
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        resolved = config.to_dict()
        _check_kind(config)
        network, loading = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation=attention.NAME,
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            # Each replica would make up its own values for them, under one digest.
            raise _UncacheableError(f"weights that its checkpoint lacks, such as {missing[0]}")
        for parameter in network.to(device).parameters():
            if device.type == "cpu":
                # It may be mapped from the file, and would change if someone wrote to that.
                parameter.data = parameter.data.clone()
        shapes = _kv_shapes(network)
    except _UncacheableError as reason:
        raise KVMeshError(
            f"The built-in engine cannot cache {name} ({config.model_type}) rightly: it has "
            f"{reason}. Choose a causal model with full attention."
        ) from None
    except (OSError, ValueError, SafetensorError, torch.OutOfMemoryError) as error:
        raise KVMeshError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    return Model(network, files.version(resolved), len(shapes), *shapes[0])


def _check_kind(config: Any) -> None:
    if reason := why_unshareable(config.get_text_config().to_dict()):
        raise _UncacheableError(reason)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise _UncacheableError("no causal language-model head")
    if kind._is_stateful:
        raise _UncacheableError("recurrent state")
    if not kind._supports_attention_backend:
        raise _UncacheableError("attention code that cannot be replaced")


@torch.inference_mode()
def _kv_shapes(network: Any) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Run one token, to see what each layer really asks of attention."""
    layers, shapes = [], []

    def probe(
        layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        if options["is_causal"] is False:
            raise _UncacheableError("non-causal attention")
        for option, reason in _UNSUPPORTED_OPTIONS.items():
            if options.get(option) is not None:
                raise _UncacheableError(reason)
        layers.append(layer)
        shapes.append(((key.shape[1], key.shape[3]), (value.shape[1], value.shape[3])))
        return query.new_zeros((1, 1, query.shape[1], value.shape[3]))

    token = torch.zeros((1, 1), dtype=torch.long, device=network.device)
    network(input_ids=token, position_ids=token, use_cache=False, kvmesh_attend=probe)
    expected = range(network.config.get_text_config().num_hidden_layers)
    if layers != list(expected) or len(set(shapes)) != 1:
        raise _UncacheableError("layers of different kinds")
    return shapes
