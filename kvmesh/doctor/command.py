import asyncio
import json
import sys
from argparse import Namespace
from typing import Any

from kvmesh.client import FleetClient
from kvmesh.doctor import fleet, machine
from kvmesh.doctor.findings import Finding, error
from kvstore.errors import KVMeshError

# A replica that has just joined is not connected to every peer yet.
_SETTLE_SECONDS, _TRIES = 1, 4


def doctor(settings: Namespace) -> None:
    url, findings = asyncio.run(_examine(settings))
    can_share = all(finding.level != "error" for finding in findings)
    if settings.json:
        report = {"ok": can_share, "fleet": url, "findings": [f._asdict() for f in findings]}
        print(json.dumps(report, indent=2))
    else:
        print(f"The fleet at {url}:\n" if url else "This machine, with no fleet:\n")
        for finding in findings:
            print(f"{finding.level:<8} {finding.check:<10} {finding.found}")
            if finding.advice:
                print(f"{'':<20}To do: {finding.advice}")
    if not can_share:
        sys.exit(1)


async def _examine(settings: Namespace) -> tuple[str | None, list[Finding]]:
    async with FleetClient(settings.url, settings.admin_key) as client:
        if settings.machine or not ("url" in settings.given or await _is_router(client)):
            return None, await machine.examine(settings)
        try:
            findings = fleet.examine(await _settled_state(client))
        except KVMeshError as failure:
            advice = "Check --url and KVMESH_ADMIN_KEY, or check this machine with --machine."
            return settings.url, [error("router", str(failure), advice)]
    if settings.redis:
        findings += await machine.check_redis(settings.redis)
    if settings.model:
        findings.append(machine.check_model(settings.model))
    return settings.url, findings


async def _is_router(client: FleetClient) -> bool:
    """The default port is vLLM's too, and many another program's."""
    try:
        return isinstance(await client.ask("/live"), dict)
    except (KVMeshError, ValueError):
        return False


async def _settled_state(client: FleetClient) -> Any:
    for _ in range(_TRIES):
        state = await client.ask("/admin/replicas")
        if not (isinstance(state, dict) and "replicas" in state):
            raise KVMeshError("What answers there is not a kvmesh router.")
        if not any(link["error"] for r in state["replicas"] for link in r.get("links", ())):
            break
        await asyncio.sleep(_SETTLE_SECONDS)
    return state
