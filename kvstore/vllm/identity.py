"""An engine's identity, read from vLLM's resolved configuration and from its ranks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import vllm
from huggingface_hub import snapshot_download
from vllm import envs

from kvstore.checkpoint import WeightFiles, model_id
from kvstore.errors import KVMeshError
from kvstore.file_digests import digest_files
from kvstore.identity import Identity, digest
from kvstore.vllm.messages import RankReport

# Raise it with any change here that alters what a key stands for or a block's place in a slot.
_CONNECTOR_REVISION = 1
# Beside the weights and the config, these may shape what is computed.
_SIDE_FILES = ("*.py", "*quant*.json")
_MODEL_SETTINGS = (
    "model_impl",
    "model_class_overrides",
    "convert",
    "disable_sliding_window",
    "quantization_config",
    "code_revision",
)
_MEDIA_SETTINGS = ("mm_device_do_normalize", "mm_processor_kwargs")
_LORA_SETTINGS = (
    "lora_dtype",
    "target_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
    "enable_embedding_modules",
)


def identify(config: Any, ranks: Sequence[RankReport], block_size: int, weights: str) -> Identity:
    model, parallel = config.model_config, config.parallel_config
    context = parallel.decode_context_parallel_size
    topology = f"tp{parallel.tensor_parallel_size}-pp{parallel.pipeline_parallel_size}-cp{context}"
    if context > 1:
        topology += f"-interleave{parallel.cp_kv_cache_interleave_size}"
    backends = sorted({rank.attention_backend for rank in ranks})
    settings = sorted(map(repr, vars(config.attention_config).items()))
    tuning = digest("attention", (settings, envs.VLLM_BATCH_INVARIANT))
    # Each rank's layout names its layers, so this also holds the split between pipeline stages.
    layouts = digest("layouts", [rank.page_layout for rank in ranks])
    return Identity(
        model=model_id(model.served_model_name),
        weights=weights,
        topology=topology,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization or "",
        kv_dtype=f"{config.cache_config.cache_dtype}/{ranks[0].kv_dtype}",
        block_size=block_size,
        engine="vllm",
        engine_version=f"{vllm.__version__}/{torch.__version__}/{_CONNECTOR_REVISION}",
        attention_backend=f"{'+'.join(backends)}/{tuning[:16].hex()}",
        page_layout=f"{config.cache_config.kv_cache_layout}/{layouts.hex()}",
    )


def weights_version(config: Any) -> str:
    """Raises KVMeshError with the reason, unless the files are surely those that were loaded."""
    model = config.model_config
    folder = _folder(config)
    weights, files = WeightFiles(folder), list(folder.glob("*.safetensors"))
    if not files:
        raise KVMeshError("weights that are not local safetensors")
    side_files = sorted(path for pattern in _SIDE_FILES for path in folder.glob(pattern))
    # The connector is made after the load. vLLM's instance id is the time that it was configured.
    if os.path.isdir(model.model) and _last_change(folder, files) > int(config.instance_id):
        raise KVMeshError("weights that changed during the start")
    shape = {
        "config": model.hf_config.to_dict(),
        "model": _settings(model, _MODEL_SETTINGS),
        "media": _settings(model.multimodal_config, _MEDIA_SETTINGS),
        "lora": _settings(config.lora_config, _LORA_SETTINGS),
        "side files": digest_files(side_files).hex(),
    }
    try:
        return weights.version(shape)
    except (KVMeshError, OSError):
        raise KVMeshError("weights that changed during the start") from None


def _folder(config: Any) -> Path:
    model = config.model_config
    if os.path.isdir(model.model):
        return Path(model.model).absolute()
    # The commit that was loaded, since a branch may have moved.
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    try:
        return Path(
            snapshot_download(
                model.model,
                revision=revision,
                cache_dir=config.load_config.download_dir,
                allow_patterns="config.json",
                local_files_only=True,
            )
        )
    except (OSError, ValueError):
        raise KVMeshError("weights that are not local safetensors") from None


def _last_change(folder: Path, files: list[Path]) -> int:
    """A folder can also be swapped whole, or by a link above it."""
    links = [path for path in (*files, folder, *folder.parents) if path.is_symlink()]
    stats = [*(path.stat() for path in (*files, folder)), *(link.lstat() for link in links)]
    return max(stat.st_ctime_ns for stat in stats)


def _settings(config: Any, names: Sequence[str]) -> dict[str, object]:
    return {name: getattr(config, name, None) for name in names}
