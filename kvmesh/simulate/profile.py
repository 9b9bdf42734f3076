"""The hardware that is simulated."""

import statistics
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvstore.errors import KVMeshError

_Seconds = Annotated[float, Meta(ge=0, le=3600)]
_Tokens = Annotated[int, Meta(ge=0, le=1 << 40)]
_Count = Annotated[int, Meta(ge=1, le=1 << 40)]
_REFERENCE_BYTES = 128 << 10
RECORDS_PATH = "/admin/requests?limit=1000"


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One replica. The defaults are an 8B model on an H100."""

    name: str = "an 8B model on H100s"
    a: Annotated[float, Meta(gt=0, le=3600)] = 28.2e-6
    b: _Seconds = 1.06e-9
    overhead: _Seconds = 0.0
    """Added to every step."""
    min_step: _Seconds = 5.9e-3
    """Reading the weights. A step takes the longer of its reading and its computing."""
    kv_read: _Seconds = _REFERENCE_BYTES / 2.7e12
    """Reading each token of context that a step decodes from."""
    step_tokens: _Count = 2048
    shortest_first: bool = False
    token_bytes: _Count | None = _REFERENCE_BYTES
    """Needed only to turn sizes and link speeds in bytes into tokens."""
    engine_tokens: _Count = 400_000
    engine_cache: bool = True
    """Whether the engine keeps finished prefixes in its own KV memory, as vLLM does."""
    host_tokens: _Tokens = 1_000_000
    disk_tokens: _Tokens = 0
    disk_read: _Seconds = _REFERENCE_BYTES / 10e9
    load: _Seconds = _REFERENCE_BYTES / 50e9
    fetch: _Seconds = _REFERENCE_BYTES / 25e9
    fetch_overhead: _Seconds = 1e-3
    adapter_slots: _Count = 8
    adapter_load: _Seconds = 0.05
    handling: _Seconds = 0.0
    """Outside the engine's scheduler: HTTP, tokenising and delivery. Added to every TTFT."""

    def step(self, tokens: int, pairs: int, context: float) -> float:
        computing = self.a * tokens + self.b * pairs
        return self.overhead + max(computing, self.min_step + self.kv_read * context)


def read_profile(path: Path) -> Profile:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Profile, strict=False)
    except (OSError, ValueError) as error:
        raise KVMeshError(f"Cannot read the profile {path} as UTF-8 JSON: {error}") from None


def profile_of_fleet(replicas: list[dict[str, Any]], records: list[dict[str, Any]]) -> Profile:
    """What a live fleet has measured of itself, from `/admin/replicas` and `RECORDS_PATH`."""
    if not (ready := [replica for replica in replicas if replica["ready"]]):
        raise KVMeshError("The fleet has no ready replica to take a profile from.")
    first = ready[0]
    same = [replica for replica in ready if replica["identity"] == first["identity"]]
    costs = {name: statistics.median(r["costs"][name] for r in same) for name in first["costs"]}
    if not (costs["a"] and first["kv_tokens"]):
        raise KVMeshError("The fleet has not measured itself yet: send it a few requests first.")
    size = first["identity"]["block_size"]
    tiers = {name: size * tier["capacity"] for name, tier in first["tiers"].items()}
    handling = [r["routing_ms"] + r["delivery_ms"] for r in records if r["delivery_ms"] is not None]
    return Profile(
        name=f"{first['model']} on {first['device']}, measured",
        a=costs["a"],
        b=costs["b"],
        overhead=costs["overhead"],
        min_step=0.0,
        kv_read=costs["b"],
        step_tokens=first["step_tokens"] or Profile().step_tokens,
        shortest_first=first["shortest_first"],
        token_bytes=None,
        engine_tokens=first["kv_tokens"],
        engine_cache=first["engine_blocks"] > 0,
        host_tokens=max(tiers.get("host", 0), tiers.get("device", 0)),
        disk_tokens=tiers.get("disk", 0),
        disk_read=first["disk_read"] or Profile().disk_read,
        load=costs["load"],
        fetch=costs["fetch"],
        fetch_overhead=costs["fetch_overhead"],
        handling=statistics.median(handling or [0]) / 1e3,
    )
