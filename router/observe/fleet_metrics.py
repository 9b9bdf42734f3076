"""Prometheus metrics of the replicas and the control record, read at each scrape.

Every router reports the same replicas, so queries take `max by (replica)` of these.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvstore.activity import BYPASSED
from kvstore.line_log import DROPPED
from router.control.record import ControlRecord
from router.observe.metrics import VERSION_LENGTH
from router.replica import Replica

_MAX_ADAPTERS = 256
_MOVES = {
    "saved": "blocks_saved",
    "fetched": "blocks_fetched",
    "lent": "blocks_lent",
    "to_disk": "blocks_to_disk",
    "from_disk": "blocks_from_disk",
}
_ERRORS = {
    "fetch": "fetch_failures",
    "checksum": "checksum_failures",
    "load": "loads_failed",
    "copy": "copy_failures",
    "disk_read": "disk_read_failures",
    "disk_write": "disk_write_failures",
    "lease_expired": "leases_expired",
    "audit_line_dropped": DROPPED,
}
_HELP = {
    "ready_replicas": "Replicas that can serve.",
    "held_requests": "Requests that are waiting at this router.",
    "redis_up": "Whether Redis answers this router.",
    "control_confirmed": "Whether this router knows that its control record is the latest.",
    "request_log_dropped_total": "Records that a slow or full disk kept out of the request log.",
    "request_hit_ratio": "kvmesh_hit_requests_total / kvmesh_requests_total, since the start.",
    "token_reuse_ratio": "Reused tokens / prompt tokens, since the start.",
    "work_saved_ratio": "The sum of C(h) / the sum of C(n), since the start.",
    "adapter_info": "The version that this router serves under each adapter's name.",
    "replica_info": "What a replica serves.",
    "replica_ready": "Whether it can serve.",
    "replica_sharing": "Whether it fetches and lends.",
    "replica_queue_seconds": "The prefill that it has yet to do.",
    "replica_requests": "Sequences in its engine.",
    "replica_blocks": "Slots of each tier. The states add up to its capacity.",
    "replica_capacity_tokens": "What each tier can hold.",
    "replica_capacity_bytes": "What each tier can hold.",
    "replica_peers": "Peers that it can read from.",
    "replica_slow_transport": "Whether it reads by TCP where something faster should work.",
    "replica_stale_adapters": "Adapters of which it has the previous version but not the current.",
    "replica_evicted_blocks_total": "Blocks that gave way to others.",
    "replica_transferred_blocks_total": "Blocks that it moved.",
    "replica_transferred_bytes_total": "The bytes of those blocks.",
    "replica_declined_fetches_total": "Reads that would have been slower than computing.",
    "replica_bypassed_requests_total": "Requests that could not use the store.",
    "replica_verifications_total": "Hits that it checked by recomputing them.",
    "replica_verification_mismatches_total": "Checks that found wrong KV.",
    "replica_errors_total": "Failures in its store. None fails a request.",
}


class Snapshot:
    """A collector. It is filled on the event loop, and may then be read on any thread."""

    def __init__(self) -> None:
        self._samples: dict[str, list[tuple[dict[str, str], float]]] = {}

    def add(self, name: str, value: float, **labels: str) -> None:
        self._samples.setdefault(name, []).append((labels, value))

    def collect(self) -> Iterator[Any]:
        for name, samples in self._samples.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"kvmesh_{name}", _HELP[name], labels=list(samples[0][0]))
            for labels, value in samples:
                family.add_metric(list(labels.values()), float(value))
            yield family

    def add_rates(self, rates: Mapping[str, float]) -> None:
        for name, value in rates.items():
            self.add(f"{name.removesuffix('_rate')}_ratio", value)

    def add_adapters(self, record: ControlRecord) -> None:
        for name in sorted(record.adapters)[:_MAX_ADAPTERS]:
            version = record.adapters[name].version[:VERSION_LENGTH]
            self.add("adapter_info", 1, adapter=name, adapter_version=version)

    def add_replica(self, replica: Replica, record: ControlRecord) -> None:
        status, identity, counters = replica.status, replica.identity, dict(replica.status.counters)

        def add(name: str, value: float, **labels: str) -> None:
            self.add(f"replica_{name}", value, replica=replica.id, **labels)

        model, version = replica.description.model, identity.weights[:VERSION_LENGTH]
        add("info", 1, model=model, model_version=version, engine=identity.engine)
        add("ready", replica.ready)
        add("sharing", replica.description.cache == "shared" and not status.not_sharing)
        add("queue_seconds", replica.queue_seconds())
        add("requests", len(status.queue), state="prefilling")
        add("requests", status.decoding, state="decoding")
        for tier in status.tiers:
            for state in ("free", "cached", "pinned"):
                add("blocks", getattr(tier, state), tier=tier.name, state=state)
            capacity = tier.free + tier.cached + tier.pinned
            add("capacity_tokens", capacity * identity.block_size, tier=tier.name)
            add("capacity_bytes", capacity * status.block_bytes, tier=tier.name)
            add("evicted_blocks_total", tier.evicted, tier=tier.name)
        for transport, peers in status.transports.items():
            add("peers", peers, transport=transport)
        add("slow_transport", bool(status.slow_transport))
        add("stale_adapters", len(stale_adapters(replica, record)))
        for move, counter in _MOVES.items():
            add("transferred_blocks_total", blocks := counters.get(counter, 0), move=move)
            add("transferred_bytes_total", blocks * status.block_bytes, move=move)
        add("declined_fetches_total", counters.get("fetches_declined", 0))
        for counter, count in counters.items():
            if counter.startswith(BYPASSED):
                add("bypassed_requests_total", count, reason=counter.removeprefix(BYPASSED))
        add("verifications_total", counters.get("verifications", 0))
        add("verification_mismatches_total", counters.get("verification_mismatches", 0))
        for kind, counter in _ERRORS.items():
            add("errors_total", counters.get(counter, 0), kind=kind)


def stale_adapters(replica: Replica, record: ControlRecord) -> list[str]:
    """Those whose last update it missed. One that it never had comes with its first request."""
    has = set(replica.status.adapters)
    return [
        name for name, a in record.adapters.items() if a.previous in has and a.version not in has
    ]
