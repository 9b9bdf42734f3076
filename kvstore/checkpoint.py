"""Finding a model's files, and the digest that stands for them in its identity."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvstore.errors import KVMeshError
from kvstore.file_digests import fingerprint, remembered_digest
from kvstore.identity import digest

_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# They differ between copies of one model, and change nothing that it computes.
_INCIDENTAL = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"})


def locate(source: str, kind: str, files: list[str]) -> Path:
    """`source` if it is a folder. Otherwise it is NAME or NAME@REVISION on the hub."""
    if os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder).resolve()
    from huggingface_hub import snapshot_download

    name, _, revision = source.partition("@")
    try:
        return Path(
            snapshot_download(
                name, revision=revision or None, allow_patterns=files, ignore_patterns="*/*"
            )
        )
    # The hub's client raises its own errors, its HTTP library's, OSError and ValueError.
    except Exception as error:
        raise KVMeshError(
            f"{kind} {source[:500]!r} is not a folder and could not be downloaded "
            f"({type(error).__name__}): check the name, the network and HF_TOKEN."
        ) from error


def locate_model(source: str) -> Path:
    folder = locate(source, "Model", _MODEL_FILES)
    if not ((folder / "config.json").is_file() and any(folder.glob("*.safetensors"))):
        raise KVMeshError(f"{source} needs a config.json and weights in .safetensors files.")
    return folder


def pin_model(source: str) -> str:
    """A name on the hub as NAME@COMMIT, which goes on meaning the same weights."""
    if os.path.isdir(os.path.expanduser(source)):
        return source
    return f"{source.partition('@')[0]}@{locate(source, 'Model', ['config.json']).name}"


def check_readable(folder: Path) -> None:
    """Catch a half-copied checkpoint before a replica is stopped for it."""
    for path in (folder / "config.json", *folder.glob("*.safetensors")):
        try:
            json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "numpy")
        except (OSError, ValueError, SafetensorError) as error:
            raise KVMeshError(f"{path} is damaged: {error}") from None


def model_id(served_name: str) -> str:
    """The name that goes into keys. Hosts may keep one model at different paths."""
    path = Path(served_name).expanduser()
    return path.resolve().name if path.is_dir() else served_name


class WeightFiles:
    """A checkpoint's weights. Make this before loading them, and take the digest after."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state = self._stat()

    def version(self, config: Mapping[str, Any]) -> str:
        contents = remembered_digest(list(self._state))
        if self._stat() != self._state:
            raise KVMeshError(f"The weights in {self._folder} changed while loading: start again.")
        return weights_version(contents, config)

    def _stat(self) -> dict[Path, tuple[int, ...]]:
        paths = [
            *self._folder.glob("*.safetensors"),
            *self._folder.glob("*.safetensors.index.json"),
        ]
        return {path: fingerprint(path) for path in sorted(paths)}


def weights_version(contents: object, config: Mapping[str, Any]) -> str:
    """A digest of the weights' content and of the config as resolved."""
    shape = json.dumps(_without_incidentals(config), sort_keys=True, default=str)
    return digest("weights", (contents, shape)).hex()


def _without_incidentals(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {str(k): _without_incidentals(v) for k, v in value.items() if k not in _INCIDENTAL}
