"""What the dashboard and `kvmesh status` show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kvstore.cost import Savings
from router.control.record import ControlRecord
from router.observe.fleet_metrics import stale_adapters
from router.observe.record import PARTS, Record
from router.replica import Replica

WINDOW = 1000
_DECISIONS = 15
_ADAPTERS = 100


def overview(
    records: list[Record], replicas: list[Replica], control: ControlRecord
) -> dict[str, Any]:
    records = sorted(records, key=lambda record: -record.time)
    counted, savings = [record for record in records if record.counts][:WINDOW], Savings()
    for record in counted:
        record.add_to(savings)
    return {
        "since": counted[-1].time if counted else None,
        "savings": savings,
        "rates": savings.rates(),
        "ttft_ms": {
            "all": _spread(counted),
            "hit": _spread([record for record in counted if record.reused_tokens]),
            "miss": _spread([record for record in counted if not record.reused_tokens]),
        },
        "parts_ms": {
            part: sum(getattr(record, f"{part}_ms") for record in counted) / (len(counted) or 1)
            for part in PARTS
        },
        "failed": sum(record.outcome == "failed" for record in records),
        "replicas": [describe_replica(replica, control) for replica in replicas],
        "adapters": [
            {
                "name": name,
                "base": adapter.base,
                "version": adapter.version,
                "previous": adapter.previous,
                "replicas": sum(adapter.version in r.status.adapters for r in replicas),
            }
            for name, adapter in sorted(control.adapters.items())[:_ADAPTERS]
        ],
        "more_adapters": max(len(control.adapters) - _ADAPTERS, 0),
        "decisions": records[:_DECISIONS],
    }


def _spread(records: list[Record]) -> dict[str, float]:
    if not (times := [record.ttft_ms or 0.0 for record in records]):
        return {"requests": 0}
    p50, p90, p99 = np.percentile(times, (50, 90, 99), method="inverted_cdf").tolist()
    return {"requests": len(times), "p50": p50, "p90": p90, "p99": p99}


def describe_replica(replica: Replica, control: ControlRecord) -> dict[str, Any]:
    troubles = list(_troubles(replica, control))
    return replica.summary() | {"transports": dict(replica.status.transports), "troubles": troubles}


def _troubles(replica: Replica, control: ControlRecord) -> Iterator[str]:
    status = replica.status
    if reason := status.not_sharing:
        yield f"is not sharing: {reason}"
    if reason := replica.description.refusal:
        yield f"bypasses the store, because of {reason}"
    if reason := status.slow_transport:
        yield f"has a slow transport: {reason}. Run kvmesh doctor"
    if count := status.counters.get("verification_mismatches"):
        yield f"has found {count} wrong hit(s) by recomputing: see its log"
    if status.counters.get("disk_write_failures"):
        yield "has failed to write to its disk tier: see its log"
    if names := stale_adapters(replica, control):
        yield f"lacks the current version of {', '.join(names[:5])}"
