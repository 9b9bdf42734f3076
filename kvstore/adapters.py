"""LoRA adapters as files: their digest, and folders named after it that never change."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from kvstore.checkpoint import locate
from kvstore.errors import KVMeshError
from kvstore.file_digests import digest_files
from kvstore.identity import digest

CONFIG_FILE, WEIGHTS_FILE = FILES = "adapter_config.json", "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 4 << 30
_MAX_CONFIG_BYTES = 1 << 20
# The format version is part of a folder's name.
_STAGED_NAME = re.compile(r"lora1-([0-9a-f]{64})")
# They differ between saves of one adapter, and change nothing that it computes.
_INCIDENTAL = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")
# PEFT holds these as sets, and saves them in any order.
_UNORDERED = ("target_modules", "exclude_modules")


def staged_name(version: str) -> str:
    """The adapter's folder name, and its name inside an engine."""
    return f"lora1-{version}"


def version_in(name: str) -> str | None:
    """The digest that a staged name claims. Only `adapter_version` shows that it is true."""
    return found[1] if (found := _STAGED_NAME.fullmatch(name)) else None


def read_config(folder: Path) -> dict[str, object]:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except (ValueError, RecursionError) as error:
        raise KVMeshError(f"The adapter's {CONFIG_FILE} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise KVMeshError(f"The adapter's {CONFIG_FILE} must hold a JSON object.")
    return config


def adapter_version(folder: Path) -> str:
    """A digest of the weights and config, never of a name or a path."""
    config = {k: v for k, v in read_config(folder).items() if k not in _INCIDENTAL}
    for key in _UNORDERED:
        if isinstance(names := config.get(key), list):
            config[key] = sorted(names, key=str)
    weights = digest_files([folder / WEIGHTS_FILE])
    return digest("adapter", (json.dumps(config, sort_keys=True), weights)).hex()


def locate_adapter(source: str) -> Path:
    """An adapter's folder, downloaded first if `source` is a name on the Hugging Face hub."""
    folder = locate(source, "Adapter", list(FILES))
    for name, limit in zip(FILES, (_MAX_CONFIG_BYTES, MAX_ADAPTER_BYTES), strict=True):
        if not (folder / name).is_file():
            raise KVMeshError(f"{source} has no {name}: save it with PEFT, as safetensors.")
        if (folder / name).stat().st_size > limit:
            raise KVMeshError(f"The adapter's {name} is over the limit of {limit >> 20} MiB.")
    return folder


class AdapterStore:
    """A content-addressed folder of adapters."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()

    def path(self, version: str) -> Path:
        return self.root / staged_name(version)

    def versions(self) -> set[str]:
        return {version for path in self.root.glob("*") if (version := version_in(path.name))}

    def stage(self, source: Path) -> str:
        """Copy an adapter in, and return its version. The copy is what is digested."""
        with self.incoming() as incoming:
            for name in FILES:
                shutil.copyfile(source / name, Path(incoming, name))
            return self.adopt(Path(incoming))

    def incoming(self) -> tempfile.TemporaryDirectory[str]:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".incoming-", dir=self.root)

    def adopt(self, incoming: Path) -> str:
        """Move in the files written to an `incoming` folder."""
        version = adapter_version(incoming)
        # Files that an engine has loaded are left alone, or it could no longer vouch for them.
        with contextlib.suppress(OSError, KVMeshError):
            if adapter_version(self.path(version)) == version:
                return version
        # Written out again, since engines do not read every encoding that editors save.
        (incoming / CONFIG_FILE).write_text(json.dumps(read_config(incoming)))
        self.path(version).mkdir(exist_ok=True)
        for name in FILES:
            with (incoming / name).open("rb") as file:
                os.fsync(file.fileno())
            (incoming / name).chmod(0o444)
            (incoming / name).replace(self.path(version) / name)
        return version

    def remove(self, version: str) -> None:
        shutil.rmtree(self.path(version), ignore_errors=True)
