"""The store's counters, in vLLM's log and its /metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

from kvstore.activity import BYPASSED


def bypass_counter(reason: str) -> str:
    return BYPASSED + reason


class Stats(metrics.KVConnectorStats):  # type: ignore[misc]
    """`data` is how much each counter has grown."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(data=dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(metrics.KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._events = self._counter_cls(
            name="vllm:kvmesh_events",
            documentation="What the kvmesh store did: blocks saved, fetched, lent, and failures.",
            labelnames=[*self._labelnames, "event"],
        )
        self._bypassed = self._counter_cls(
            name="vllm:kvmesh_bypassed_requests",
            documentation="Requests that did not use the kvmesh store, by reason.",
            labelnames=[*self._labelnames, "reason"],
        )
        for engine in self.per_engine_labelvalues:
            self.observe(
                dict.fromkeys(("blocks_saved", "blocks_fetched", "blocks_loaded"), 0), engine
            )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for name, growth in transfer_stats_data.items():
            counter = self._bypassed if name.startswith(BYPASSED) else self._events
            counter.labels(*labels, name.removeprefix(BYPASSED)).inc(growth)
