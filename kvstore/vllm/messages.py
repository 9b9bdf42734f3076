"""What the connector's two sides tell each other through vLLM."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvstore.remote_arena import ArenaTicket
from kvstore.vllm.adapters import AdapterLoad


@dataclass
class RankReport(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From each rank, once."""

    machine: str
    device: str
    refusal: str = ""
    arena: ArenaTicket | None = None
    attention_backend: str = ""
    page_layout: str = ""
    kv_dtype: str = ""
    flops: float = 0.0


@dataclass
class Plan(base.KVConnectorMetadata):  # type: ignore[misc]
    """To the ranks, with each step."""

    step: int
    failed_loads: list[str]
    """vLLM recomputes a request only when its ranks report the failure."""


@dataclass
class Receipt(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """From the ranks, with each step's output."""

    step: int
    adapter_loads: list[AdapterLoad]

    def aggregate(self, other: "Receipt") -> "Receipt":
        return Receipt(min(self.step, other.step), self.adapter_loads + other.adapter_loads)
