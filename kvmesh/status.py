import asyncio
import json
from argparse import Namespace
from typing import Any

from kvmesh.client import FleetClient
from kvmesh.tables import table

_HEADER = [
    "replica",
    "state",
    "pid",
    "model",
    "device",
    "blocks used",
    "peers",
    "requests",
    "queue",
]


def status(settings: Namespace) -> None:
    async def ask() -> Any:
        async with FleetClient(settings.url, settings.admin_key) as client:
            return await client.get("/admin/replicas")

    fleet = asyncio.run(ask())
    if settings.json:
        print(json.dumps(fleet, indent=2))
        return
    print(table(_HEADER, [_row(replica) for replica in fleet["replicas"]]))
    if (savings := fleet["savings"])["requests"]:
        print(
            f"\nOf {savings['requests']} requests, {savings['request_hit_rate']:.1%} hit: "
            f"{savings['token_reuse']:.1%} of tokens were reused, "
            f"which saved {savings['work_saved']:.1%} of the prefill work."
        )
    if not fleet["redis"]:
        print("\nRedis does not answer, so replicas serve from their own caches only.")


def _row(replica: dict[str, Any]) -> list[object]:
    blocks = replica["blocks"]
    return [
        replica["id"],
        "ready" if replica["ready"] else "not ready",
        replica["pid"],
        replica["model"],
        replica["device"],
        f"{blocks['capacity'] - blocks['free']} of {blocks['capacity']}",
        replica["peers"],
        replica["prefilling"] + replica["decoding"],
        f"{replica['queue_ms']:.0f} ms",
    ]
