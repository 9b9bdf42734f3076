"""Two replicas, one long prompt, and what each way of sending it costs."""

import contextlib
import json
import secrets
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from kvmesh.client import FleetClient
from kvmesh.fleet import running_fleet
from kvmesh.process import run_until_signal, with_progress
from kvmesh.tables import table
from kvstore.adapters import CONFIG_FILE, WEIGHTS_FILE
from kvstore.checkpoint import locate_model
from kvstore.children import temporary_folder
from kvstore.errors import KVMeshError

_FIRST, _SECOND = "replica-0", "replica-1"
_HEADER = ["request", "replica", "prompt tokens", "reused", "from", "TTFT", "against cold"]
_ADAPTER, _RANK = "demo-adapter", 8


def demo(settings: Namespace) -> None:
    settings.enable_lora = True
    if not run_until_signal("kvmesh", _demo(settings)):
        sys.exit(130)


@contextlib.asynccontextmanager
async def demo_fleet(settings: Namespace) -> AsyncIterator[str]:
    """Two replicas on a free port, which leave no state. Puts its keys in `settings`."""
    settings.replicas, settings.port, settings.cache = 2, 0, "shared"
    settings.tls_cert = settings.tls_key = None
    settings.admin_key = secrets.token_hex()
    settings.tenants = {name: {"api_keys": secrets.token_hex()} for name in ("acme", "globex")}
    with temporary_folder("kvmesh-demo-") as folder:
        settings.state_dir = str(folder)
        async with running_fleet(settings) as url:
            yield url


async def _demo(settings: Namespace) -> None:
    base, prompt = settings.served_model_name or settings.model, _long_prompt()
    rows: list[list[object]] = []
    times: list[float] = []
    async with demo_fleet(settings) as url, contextlib.AsyncExitStack() as clients:
        admin = await clients.enter_async_context(FleetClient(url, settings.admin_key))
        tenants = {
            name: await clients.enter_async_context(
                FleetClient(url, tenant["api_keys"], settings.admin_key)
            )
            for name, tenant in settings.tenants.items()
        }

        async def send(
            label: str, replica: str, text: str = prompt, tenant: str = "acme", model: str = base
        ) -> None:
            body = {"model": model, "prompt": text, "max_tokens": 2, "temperature": 0}
            sending = tenants[tenant].timed_completion(body, replica)
            timed = await with_progress(f"Sending: {label}", sending)
            record = await admin.ask(f"/admin/requests/{timed.request_id}")
            times.append(timed.ttft)
            origin = "its own cache" if record["local_tokens"] else "-"
            origin = f"peer {record['source']}" if record["peer_tokens"] else origin
            speed = [f"{1e3 * timed.ttft:,.0f} ms", f"{times[0] / timed.ttft:.1f}x"]
            rows.append(
                [label, replica, record["prompt_tokens"], timed.cached_tokens, origin, *speed]
            )

        async def load_adapter(seed: int) -> None:
            folder = Path(settings.state_dir, f"version-{seed}")
            _write_random_adapter(locate_model(settings.model), folder, seed)
            await admin.ask(
                "/v1/load_lora_adapter", {"lora_name": _ADAPTER, "lora_path": str(folder)}
            )

        await send("cold", _FIRST)
        await send("again, same replica", _FIRST)
        await send("again, other replica", _SECOND)
        await send("timestamp in front", _SECOND, f"[{datetime.now():%Y-%m-%d %H:%M:%S}] {prompt}")
        await send("another tenant", _FIRST, tenant="globex")
        await load_adapter(1)
        await send("under an adapter", _SECOND, model=_ADAPTER)
        await load_adapter(2)
        await send("adapter updated", _FIRST, model=_ADAPTER)
        await admin.ask("/admin/adapters/rollback", {"lora_name": _ADAPTER})
        await send("adapter rolled back", _SECOND, model=_ADAPTER)
        device = (await admin.ask("/admin/replicas"))["replicas"][0]["device"]
    print(f"\n{base} on {device}, measured in this run:\n\n{table(_HEADER, rows)}")


def _long_prompt() -> str:
    goods = ["rope", "lamp oil", "canvas", "tea", "copper nails", "salt", "chalk"]
    ledger = "".join(
        f"Shelf {shelf} of the warehouse holds {shelf * 37 % 90 + 10} crates of "
        f"{goods[shelf % len(goods)]}.\n"
        for shelf in range(1, 111)
    )
    return f"{ledger}\nQuestion: what is on shelf 3?\nAnswer:"


def _write_random_adapter(model: Path, folder: Path, seed: int) -> None:
    random, tensors = np.random.default_rng(seed), {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            for name in weights.keys():  # noqa: SIM118
                if name.endswith(".v_proj.weight"):
                    outputs, inputs = weights.get_slice(name).get_shape()
                    layer = "base_model.model." + name.removesuffix(".weight")
                    for part, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
                        values = random.normal(0, 0.02, shape).astype(np.float32)
                        tensors[f"{layer}.lora_{part}.weight"] = values
    if not tensors:
        raise KVMeshError("The demo adapts v_proj layers: choose a Llama-shaped model.")
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
