"""Every setting, once. A flag overrides its KVMESH_* variable, which overrides the file."""

import argparse
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvstore.errors import KVMeshError


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text

    return parse


def size(text: str) -> int:
    """As in vLLM and Kubernetes, G and GB are powers of 1000, and Gi and GiB of 1024."""
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.lower())
    if not parts:
        raise ValueError("a size such as 4GiB or 512 MB")
    power = "kmgt".index(parts[2]) + 1 if parts[2] else 0
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** power)


def switch(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text.lower()) in ("true", "1")


def share(text: str) -> float:
    if not (re.fullmatch(r"\d*\.?\d+", text) and float(text) <= 1):
        raise ValueError("a number from 0 to 1")
    return float(text)


def name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}", text):
        raise ValueError("up to 128 letters, digits and _.:-")
    return text


@dataclass(frozen=True)
class Option:
    help: str
    default: Any = None
    parse: Callable[[str], Any] = str
    secret: bool = False
    """It has no flag, since other users can read a command line."""


_PORT = whole_number(0, 65535)
OPTIONS = {
    "replicas": Option("how many replicas to run", 1, whole_number(1, 4096)),
    "engine": Option(
        "vllm, transformers, or auto: vLLM if it is installed",
        "auto",
        one_of("auto", "vllm", "transformers"),
    ),
    "host": Option("the address to listen on; auto finds one that other hosts reach", "127.0.0.1"),
    "port": Option("the router's HTTP port; 0 takes a free one", 8000, _PORT),
    "engine_port": Option("the engine's HTTP port; 0 takes a free one", 0, _PORT),
    "grpc_port": Option("the port for peers and routers; 0 takes a free one", 0, _PORT),
    "served_model_name": Option("the model's name in requests; MODEL by default"),
    "cache": Option(
        "shared between replicas, local to each, or off", "shared", one_of("shared", "local", "off")
    ),
    "enable_lora": Option("let LoRA adapters be loaded", False, switch),
    "max_lora_rank": Option("the highest rank that an adapter may have", 64, whole_number(1, 512)),
    "redis": Option("the Redis URL; `serve` starts a private server without one"),
    "ray": Option("the HOST:PORT of a Ray cluster's head; `serve` starts a private one without"),
    "ray_port": Option("the port of a head that this starts", 6380, _PORT),
    "fleet": Option("the fleet's name, where several share a Redis", None, name),
    "replica_id": Option("this replica's name; the host's name and the pid by default", None, name),
    "dtype": Option(
        "auto is float32 on a CPU and the model's own on a GPU",
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
    ),
    "max_model_len": Option("the most tokens in a request", None, whole_number(2, 1 << 30)),
    "host_cache": Option("each replica's host tier, such as 4GiB", None, size),
    "device_cache": Option("each replica's device tier, such as 4GiB", None, size),
    "disk_dir": Option("a folder for the disk tier; replicas may share it"),
    "disk_cache": Option("each replica's disk tier, such as 100GiB", None, size),
    "threads": Option("compute threads for each replica", None, whole_number(1, 4096)),
    "gpu_share": Option("the part of its GPU's memory that a replica may use", 1.0, share),
    "verify_share": Option("the part of prefill work that checking hits may add", 0.01, share),
    "state_dir": Option(
        "where keys, epochs and adapters are kept; under ~/.local/state/kvmesh by default"
    ),
    "max_held": Option(
        "requests that may wait at the router before a 429; by default 256 for each replica",
        None,
        whole_number(1, 1 << 20),
    ),
    "request_log": Option("a file that the router appends each request's record to, as JSON Lines"),
    "record_blocks": Option("put opaque block ids in records, to export as a trace", False, switch),
    "audit_log": Option("a file that replicas append their hits and evictions to, as JSON Lines"),
    "tls_cert": Option("a PEM certificate, for the router to serve HTTPS"),
    "tls_key": Option("its PEM key"),
    "url": Option("the router's address", "http://127.0.0.1:8000"),
    "admin_key": Option("the bearer key for /admin", "", secret=True),
    "api_key": Option("a tenant's key, for `experiment` to send as that tenant", "", secret=True),
    "cluster_secret": Option("guards workers' gRPC and HTTP ports", "", secret=True),
}


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "kvmesh"


def add_flags(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these settings")
    for key in names:
        option = OPTIONS[key]
        if option.parse is switch:
            parser.add_argument(_flag(key), help=option.help, action="store_const", const=True)
        else:
            default = "" if option.default is None else f" (default: {option.default})"
            parser.add_argument(_flag(key), help=option.help + default)


def resolve(flags: argparse.Namespace) -> argparse.Namespace:
    """`flags`, with every setting filled in and parsed. `given` names those not defaulted."""
    path = flags.config or os.environ.get("KVMESH_CONFIG")
    file = _read_file(Path(path)) if path else {}
    settings = argparse.Namespace(**vars(flags), tenants=file.get("tenants", {}), given=set())
    for key, option in OPTIONS.items():
        variable = f"KVMESH_{key.upper()}"
        sources = [
            (_flag(key), getattr(flags, key, None)),
            (variable, os.environ.get(variable) or None),
            (f"{key} in {path}", file.get(key)),
        ]
        given = [(source, value) for source, value in sources if value is not None]
        setattr(settings, key, parse(option, *given[0]) if given else option.default)
        settings.given.update([key] if given else ())
    return settings


def parse(option: Option, source: str, value: object) -> Any:
    if isinstance(value, list | dict):
        raise KVMeshError(f"{source} must be a single value.")
    try:
        return option.parse(str(value).strip())
    except ValueError as expected:
        raise KVMeshError(f"{source} must be {expected}, not {value!r}.") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise KVMeshError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    return with_known_keys(table, [*OPTIONS, "tenants"], str(path))


def with_known_keys(table: dict[str, Any], known: Sequence[str], where: str) -> dict[str, Any]:
    table = {key.replace("-", "_"): value for key, value in table.items()}
    for key in table.keys() - known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise KVMeshError(f"{where} has an unknown setting {key!r}.{hint}")
    return table


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
