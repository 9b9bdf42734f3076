"""The commands that change a running fleet."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from kvmesh.client import show
from kvmesh.options import OPTIONS, parse, state_home
from kvmesh.tables import table
from kvstore.adapters import AdapterStore, locate_adapter
from kvstore.errors import KVMeshError

_SHOWN_DIGITS = 12


def purge(settings: Namespace) -> None:
    whose = f"{settings.tenant}'s" if settings.tenant else "all"
    show(settings, "/admin/purge", {"tenant": settings.tenant}, lambda _: f"Purged {whose} blocks.")


def sharing(settings: Namespace) -> None:
    def as_text(state: dict[str, Any]) -> str:
        off = [*state["off_for_tenants"], *state["off_for_replicas"]]
        if not state["on"]:
            return "Sharing is off for the fleet."
        return f"Sharing is on, except for: {', '.join(off)}." if off else "Sharing is on."

    body = {"on": settings.state == "on", "tenant": settings.tenant, "replica": settings.replica}
    show(settings, "/admin/sharing", body, as_text)


def load_adapter(settings: Namespace) -> None:
    body = {
        "lora_name": settings.name,
        "lora_path": _for_the_router(settings.source),
        "base_model": settings.base_model,
        "tenants": settings.tenant,
    }
    show(settings, "/v1/load_lora_adapter", body, _now_serving)


def roll_back_adapter(settings: Namespace) -> None:
    show(settings, "/admin/adapters/rollback", {"lora_name": settings.name}, _now_serving)


def unload_adapter(settings: Namespace) -> None:
    body = {"lora_name": settings.name}
    show(settings, "/v1/unload_lora_adapter", body, lambda _: f"Unloaded {settings.name}.")


def list_adapters(settings: Namespace) -> None:
    def as_text(answer: dict[str, Any]) -> str:
        rows = [
            [
                adapter["name"],
                adapter["version"][:_SHOWN_DIGITS],
                (adapter["previous"] or "-")[:_SHOWN_DIGITS],
                ", ".join(adapter["tenants"] or ["all"]),
            ]
            for adapter in answer["adapters"]
        ]
        return table(["name", "version", "previous", "tenants"], rows)

    show(settings, "/admin/adapters", None, as_text)


def stage_adapter(settings: Namespace) -> None:
    # Apart from a controller's own adapters, which it removes once no name points to them.
    store = AdapterStore(Path(settings.state_dir or state_home()) / "staged")
    try:
        print(store.path(store.stage(locate_adapter(settings.source))))
    except OSError as error:
        raise KVMeshError(f"Cannot stage the adapter: {error}") from None


def update_weights(settings: Namespace) -> None:
    def as_text(answer: dict[str, Any]) -> str:
        rows = [[replica, digest[:_SHOWN_DIGITS]] for replica, digest in answer["weights"].items()]
        note = "After a restart, `kvmesh serve` loads the MODEL that it is given."
        return f"{table(['replica', 'weights'], rows)}\n\n{note}"

    print("Replacing the replicas one by one; the fleet's log shows progress.", file=sys.stderr)
    show(settings, "/admin/weights", {"source": _for_the_router(settings.source)}, as_text)


def scale(settings: Namespace) -> None:
    def as_text(answer: dict[str, Any]) -> str:
        return (
            f"The fleet has {answer['replicas']} replica(s). "
            "After a restart, `kvmesh serve` runs the --replicas that it is given."
        )

    body = {"replicas": parse(OPTIONS["replicas"], "N", settings.count)}
    show(settings, "/admin/scale", body, as_text)


def add_key(settings: Namespace) -> None:
    show(settings, "/admin/keys", {"tenant": settings.tenant}, lambda added: str(added["key"]))


def list_keys(settings: Namespace) -> None:
    def as_text(answer: dict[str, Any]) -> str:
        return table(["id", "tenant"], [[key["id"], key["tenant"]] for key in answer["keys"]])

    show(settings, "/admin/keys", None, as_text)


def revoke_key(settings: Namespace) -> None:
    body = {"id": settings.id}
    show(settings, "/admin/keys/revoke", body, lambda key: f"Revoked a key of {key['tenant']}.")


def verify(settings: Namespace) -> None:
    def as_text(report: dict[str, Any]) -> str:
        replicas = report["replicas"].items()
        rows = [
            [name, r["checks"], len(r["mismatches"]), r.get("error") or r["not_sharing"]]
            for name, r in replicas
        ]
        notes = [
            f"{name} was served wrong KV by {m['source']}: key {m['key_prefix']}, {m['identity']}"
            for name, r in replicas
            for m in r["mismatches"]
        ]
        notes += [f"Warning: {warning}" for warning in report["warnings"]]
        notes += ["No wrong hit was found."] if report["ok"] else []
        return "\n".join([table(["replica", "checks", "mismatches", "note"], rows), "", *notes])

    if not show(settings, "/admin/verify", {}, as_text)["ok"]:
        sys.exit(1)


def _now_serving(adapter: dict[str, Any]) -> str:
    return f"{adapter['name']} is now version {adapter['version'][:_SHOWN_DIGITS]}."


def _for_the_router(source: str) -> str:
    """It has another current folder."""
    return os.path.abspath(source) if os.path.isdir(source) else source
