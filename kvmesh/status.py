from argparse import Namespace
from typing import Any
from urllib.parse import urlsplit

from kvmesh.client import show
from kvmesh.tables import table

_HEADER = [
    "replica",
    "state",
    "pid",
    "model",
    "weights",
    "device",
    "blocks used",
    "peers",
    "queue",
    "host",
]


def status(settings: Namespace) -> None:
    show(settings, "/admin/replicas", None, _as_text)


def _as_text(fleet: dict[str, Any]) -> str:
    replicas, savings = fleet["replicas"], fleet["savings"]
    notes = [f"{replica['id']} {note}." for replica in replicas for note in replica["troubles"]]
    if tenants := fleet["sharing"]["off_for_tenants"]:
        notes.append(f"Sharing is off for: {', '.join(tenants)}.")
    if not fleet["redis"]:
        notes.append("Redis does not answer, so replicas serve from their own caches only.")
    if not fleet["confirmed"]:
        notes.append("The controller does not answer, so this router refuses adapters.")
    if savings["requests"]:
        notes.append(
            f"Of {savings['requests']} requests, {savings['request_hit_rate']:.1%} hit: "
            f"{savings['token_reuse']:.1%} of tokens were reused, "
            f"which saved {savings['work_saved']:.1%} of the prefill work."
        )
    return "\n".join([table(_HEADER, [_row(replica) for replica in replicas]), "", *notes]).rstrip()


def _row(replica: dict[str, Any]) -> list[object]:
    blocks = replica["blocks"]
    return [
        replica["id"],
        "ready" if replica["ready"] else "not ready",
        replica["pid"],
        replica["model"],
        replica["identity"]["weights"][:8],
        replica["device"],
        f"{blocks['capacity'] - blocks['free']} of {blocks['capacity']}",
        ", ".join(f"{count} by {how}" for how, count in replica["transports"].items()) or 0,
        f"{replica['queue_ms']:.0f} ms",
        urlsplit(replica["url"]).hostname,
    ]
