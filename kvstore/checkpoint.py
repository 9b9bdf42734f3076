"""Finding a model's files, and the digest that stands for them in its identity."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvstore.errors import KVMeshError
from kvstore.identity import digest

_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_SEGMENT_BYTES = 64 << 20
_READ_BYTES = 1 << 20
# They differ between copies of one model, and change nothing that it computes.
_INCIDENTAL = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"})


def locate(source: str, kind: str, files: list[str]) -> Path:
    """`source` if it is a folder. Otherwise it is a name on the hub, and is downloaded."""
    if os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder).resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=files, ignore_patterns="*/*"))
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
        """A digest of the weights' content and of the config as resolved."""
        contents = digest_files(self._state)
        if self._stat() != self._state:
            raise KVMeshError(f"The weights in {self._folder} changed while loading: start again.")
        shape = json.dumps(_without_incidentals(config), sort_keys=True, default=str)
        return digest("weights", (contents, shape)).hex()

    def _stat(self) -> dict[Path, tuple[int, ...]]:
        paths = [
            *self._folder.glob("*.safetensors"),
            *self._folder.glob("*.safetensors.index.json"),
        ]
        stats = {path: path.stat() for path in sorted(paths)}
        return {path: (s.st_ino, s.st_size, s.st_ctime_ns) for path, s in stats.items()}


def digest_files(paths: Iterable[Path]) -> list[tuple[str, bytes]]:
    """Names and digests of the files' segments, which are hashed in parallel."""
    segments = [
        (path, offset) for path in paths for offset in range(0, path.stat().st_size, _SEGMENT_BYTES)
    ]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda segment: _digest_segment(*segment), segments))


def _digest_segment(path: Path, offset: int) -> tuple[str, bytes]:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        for _ in range(_SEGMENT_BYTES // _READ_BYTES):
            hashed.update(file.read(_READ_BYTES))
    return path.name, hashed.digest()


def _without_incidentals(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {str(k): _without_incidentals(v) for k, v in value.items() if k not in _INCIDENTAL}
