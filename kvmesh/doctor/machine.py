"""Judging a machine, a Redis and a model before any fleet runs on them."""

import asyncio
import contextlib
import glob
import importlib.util
import json
import os
import resource
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redis.exceptions import AuthenticationError, RedisError, ResponseError

from kvmesh.doctor.findings import SLOW_TRANSPORT_ADVICE, Finding, error, ok, warning
from kvmesh.private_redis import redis_program
from kvstore.checkpoint import locate
from kvstore.children import import_path, kept_process, socket_folder
from kvstore.errors import KVMeshError
from kvstore.index import LOOKUP_SECONDS
from kvstore.machine import has_rdma
from kvstore.redis_client import connect
from kvstore.shareable import why_unshareable

_REDIS_SECONDS, _PROBE_SECONDS = 5, 120
_SLOW_REDIS_MS, _USELESS_REDIS_MS = 5, round(1e3 * LOOKUP_SECONDS)
_WRITE = "return redis.call('SET', KEYS[1], '', 'PX', 1)"
_LEAST_SHARED_MEMORY = 256 << 20


async def examine(settings: Namespace) -> list[Finding]:
    findings = await check_redis(settings.redis) if settings.redis else [_redis_program()]
    if not importlib.util.find_spec("ray"):
        advice = "Install it for `kvmesh serve`. `kvmesh worker` and `kvmesh router` do without."
        findings.append(warning("ray", "It is not installed.", advice))
    facts, last_words = _probe()
    if "gpus" in facts:
        findings += [check_gpu(facts), *check_memory(facts, settings.replicas, settings.host_cache)]
    findings.append(_transport(facts, last_words))
    if settings.model:
        findings.append(check_model(settings.model))
    return findings


def _redis_program() -> Finding:
    try:
        return ok("redis", f"`kvmesh serve` can start one with {redis_program()}.")
    except KVMeshError:
        advice = "Install it (apt-get install redis-server), or give a running one with --redis."
        return error("redis", "redis-server is not on PATH.", advice)


async def check_redis(url: str) -> list[Finding]:
    try:
        async with connect(url) as redis, asyncio.timeout(_REDIS_SECONDS):
            times = []
            for _ in range(7):
                started = time.perf_counter()
                await redis.ping()
                times.append(1e3 * (time.perf_counter() - started))
            info: dict[str, Any] = {}
            with contextlib.suppress(ResponseError):  # kvmesh itself needs no right to INFO.
                info = await redis.info()
            if info.get("cluster_enabled"):
                advice = "Use a single server, or Sentinel."
                return [error("redis", "It is a Redis Cluster, which splits a lookup.", advice)]
            await redis.eval(_WRITE, 1, f"kvmesh:doctor:{secrets.token_hex(4)}")
    except KVMeshError as malformed:
        return [error("redis", "Its URL cannot be read.", str(malformed))]
    except AuthenticationError:
        advice = "Put the right one in KVMESH_REDIS: redis://:PASSWORD@HOST:PORT."
        return [error("redis", "It refuses the password, or wants one.", advice)]
    except ResponseError as refusal:
        advice = "Use a primary with free memory, as a user who may EVAL on the keys kvmesh:*."
        return [error("redis", f"It refuses a script that writes: {refusal}", advice)]
    except (RedisError, OSError) as failure:
        found = f"It does not answer: {str(failure) or f'silent for {_REDIS_SECONDS} s'}"
        return [error("redis", found, "Start it, or check the URL and the firewall.")]
    return list(_judge_redis(statistics.median(times), info))


def _judge_redis(milliseconds: float, info: dict[str, Any]) -> Iterator[Finding]:
    found = f"It answers in {milliseconds:.2f} ms."
    if milliseconds < _SLOW_REDIS_MS:
        yield ok("redis", found)
    else:
        level = warning if milliseconds < _USELESS_REDIS_MS else error
        yield level("redis", found, "Each request waits for that twice: run it beside the fleet.")
    if (most := info.get("maxmemory")) and (used := info["used_memory"] / most) > 0.9:
        yield warning("redis", f"It is {used:.0%} full.", "Raise its maxmemory.")


def _probe() -> tuple[dict[str, Any], str]:
    """What the probe found, and its last line of errors."""
    folder = socket_folder()
    with (
        (folder / "output").open("w+", errors="replace") as output,
        kept_process(
            [sys.executable, "-P", "-m", "kvmesh.doctor.probe"],
            [folder],
            0,
            env=os.environ | {"PYTHONPATH": import_path()},
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            last_words = f"it ended with status {process.wait(_PROBE_SECONDS)}"
        except subprocess.TimeoutExpired:
            last_words = f"it did not end in {_PROBE_SECONDS} s"
        output.seek(0)
        facts: dict[str, Any] = {}
        for line in filter(str.strip, output.read().splitlines()):
            try:
                facts |= json.loads(line)
            except (ValueError, TypeError):
                last_words = line.strip()
    return facts, last_words


def check_gpu(facts: dict[str, Any]) -> Finding:
    if gpus := facts["gpus"]:
        return ok("gpu", f"{len(gpus)} found: {', '.join(sorted(set(gpus)))}.")
    if not glob.glob("/dev/nvidia[0-9]*"):
        return ok("gpu", "There is none, so replicas run on the CPU.")
    advice = "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
    advice = advice if facts["torch_has_cuda"] else "Install a CUDA build of torch."
    return warning("gpu", "This machine has one, but torch cannot use it.", advice)


def check_memory(facts: dict[str, Any], replicas: int, host_cache: int | None) -> Iterator[Finding]:
    wanted = host_cache * replicas if host_cache else facts["default_host_bytes"]
    found = (
        f"The host tiers of {replicas} replica(s) take {_gib(wanted)}, and "
        f"{_gib(facts['memory_available'])} of {_gib(facts['memory_limit'])} is available."
    )
    advice = "Lower --host-cache or --replicas, or raise the container's memory limit."
    if wanted > facts["memory_available"]:
        yield error("memory", found, advice)
    elif wanted > 0.8 * facts["memory_available"]:
        yield warning("memory", f"{found} That leaves the engines little.", advice)
    else:
        yield ok("memory", found)
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if has_rdma() and 0 <= lockable < wanted / replicas:
        yield warning(
            "memory",
            f"RDMA locks the host tier in memory, and a process may lock {_gib(lockable)}.",
            "Set `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or LimitMEMLOCK=infinity "
            "for the node's container runtime.",
        )
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if shared < _LEAST_SHARED_MEMORY:
        found = f"/dev/shm, which Ray, UCX and vLLM use, has {shared >> 20} MiB free."
        yield warning("memory", found, "Give it 1 GiB or more, as with Docker's --shm-size.")


def _transport(facts: dict[str, Any], last_words: str) -> Finding:
    if "by_tcp" not in facts:
        return error(
            "transport",
            f"NIXL cannot read from another process: {last_words[:300]}",
            "Unset UCX_TLS and UCX_NET_DEVICES, or install torch and nixl again.",
        )
    found = (
        f"NIXL reads host memory between two processes by "
        f"{'tcp' if facts['by_tcp'] else 'shared memory'}, at "
        f"{facts['bytes_per_second'] / 1e9:.2f} GB/s. "
        f"This machine has {'an' if has_rdma() else 'no'} RDMA device."
    )
    if facts["by_tcp"]:
        return warning("transport", found, SLOW_TRANSPORT_ADVICE)
    return ok("transport", found)


def check_model(source: str) -> Finding:
    """Only its config is downloaded."""
    try:
        folder = locate(source, "Model", ["config.json"])
        reason = why_unshareable(_text_config(folder))
    except (KVMeshError, OSError, ValueError) as failure:
        advice = "Give a folder with a config.json, or the name of such a model on the hub."
        return error("model", str(failure).splitlines()[0], advice)
    if reason:
        advice = "Choose a causal model with full attention. vLLM serves this one unshared."
        return error("model", f"{source} cannot share: it has {reason}.", advice)
    if os.path.isdir(os.path.expanduser(source)) and not any(folder.glob("*.safetensors")):
        return error("model", f"{source} has no .safetensors files.", "Convert its weights.")
    return ok("model", f"{source} can share.")


def _text_config(folder: Path) -> dict[str, Any]:
    """With the defaults of its kind filled in, as an engine sees it."""
    from transformers import AutoConfig

    if not isinstance(json.loads((folder / "config.json").read_bytes()), dict):
        raise KVMeshError(f"{folder / 'config.json'} is not a model's config.")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return dict(config.get_text_config().to_dict())


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
