"""Two replicas, one long prompt, and what each way of sending it costs."""

import sys
from argparse import Namespace
from datetime import datetime

from kvmesh.client import FleetClient
from kvmesh.fleet import running_fleet, with_progress
from kvmesh.process import run_until_signal
from kvmesh.tables import table

_FIRST, _SECOND = "replica-0", "replica-1"
_HEADER = ["request", "replica", "prompt tokens", "reused", "from", "TTFT", "against cold"]


def demo(settings: Namespace) -> None:
    settings.replicas, settings.port, settings.cache = 2, 0, "shared"
    if not run_until_signal("kvmesh", _demo(settings)):
        sys.exit(130)


async def _demo(settings: Namespace) -> None:
    prompt = _long_prompt()
    steps = [
        ("cold", _FIRST, prompt),
        ("again, same replica", _FIRST, prompt),
        ("again, other replica", _SECOND, prompt),
        ("timestamp in front", _SECOND, f"[{datetime.now():%Y-%m-%d %H:%M:%S}] {prompt}"),
    ]
    rows: list[list[object]] = []
    async with running_fleet(settings) as url, FleetClient(url, settings.admin_key) as client:
        model, cold = settings.served_model_name or settings.model, 0.0
        for label, replica, text in steps:
            body = {"model": model, "prompt": text, "max_tokens": 8, "temperature": 0}
            timed = await with_progress(f"Sending: {label}", client.timed_completion(body, replica))
            record = await client.get(f"/admin/requests/{timed.request_id}")
            cold = cold or timed.ttft
            origin = "its own cache" if record["local_tokens"] else "-"
            rows.append(
                [
                    label,
                    record["replica"],
                    record["prompt_tokens"],
                    timed.cached_tokens,
                    f"peer {record['source']}" if record["peer_tokens"] else origin,
                    f"{1e3 * timed.ttft:,.0f} ms",
                    f"{cold / timed.ttft:.1f}x",
                ]
            )
        device = (await client.get("/admin/replicas"))["replicas"][0]["device"]
    print(f"\n{model} on {device}, measured in this run:\n\n{table(_HEADER, rows)}")


def _long_prompt() -> str:
    goods = ["rope", "lamp oil", "canvas", "tea", "copper nails", "salt", "chalk"]
    ledger = "".join(
        f"Shelf {shelf} of the warehouse holds {shelf * 37 % 90 + 10} crates of "
        f"{goods[shelf % len(goods)]}.\n"
        for shelf in range(1, 111)
    )
    return f"{ledger}\nQuestion: what is on shelf 3?\nAnswer:"
