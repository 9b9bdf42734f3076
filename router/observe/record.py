"""What happened to one request. docs/metrics.md defines the fields. None holds any of a prompt."""

from typing import Any, Literal

import msgspec

from kvstore.cost import Savings
from kvstore.identity import CacheMode

Outcome = Literal["ok", "cancelled", "refused", "failed"]
PARTS = ("retry", "routing", "queue", "transfer", "prefill", "delivery")
"""A record's `PART_ms` fields do not overlap, and add up to its `ttft_ms`."""


class Record(msgspec.Struct, kw_only=True, gc=False):
    id: str
    time: float = 0.0
    tenant: str
    route: str = ""
    stream: bool = False
    cache: CacheMode | None = None
    """What its x-kvmesh-cache header asked for. Such a request is a trial, outside the rates."""
    model: str
    base_model: str = ""
    model_version: str | None = None
    adapter: str | None = None
    template_version: str | None = None
    prefix_group: str | None = None

    replica: str | None = None
    reason: str | None = None
    """Why that replica."""
    attempts: int = 0
    outcome: Outcome | None = None
    status: int | None = None
    failure: str | None = None
    """Why an attempt failed, where that is known."""
    bypass: str | None = None

    prompt_tokens: int = 0
    output_tokens: int | None = None
    local_tokens: int = 0
    peer_tokens: int = 0
    local_tiers: dict[str, int] = {}
    peer_tiers: dict[str, int] = {}
    source: str | None = None
    """The replica that the peer tokens came from."""
    predicted_cached_tokens: int = 0
    held_tokens: int = 0
    """The most that the router took any replica to hold."""
    recomputed_tokens: int = 0
    declined_tokens: int = 0
    evicted_tokens: int = 0
    work_ms: float = 0.0
    saved_work_ms: float = 0.0

    retry_ms: float = 0.0
    routing_ms: float = 0.0
    queue_ms: float | None = None
    transfer_ms: float | None = None
    prefill_ms: float | None = None
    delivery_ms: float | None = None
    ttft_ms: float | None = None
    predicted_ttft_ms: float = 0.0

    block_size: int | None = None
    block_ids: list[int] | None = None

    @property
    def reused_tokens(self) -> int:
        return self.local_tokens + self.peer_tokens

    @property
    def counts(self) -> bool:
        """Whether it belongs in the rates: real traffic, whose prefill has been reported."""
        return self.cache is None and self.prefill_ms is not None

    def add_to(self, savings: Savings) -> None:
        savings.add_priced(self.prompt_tokens, self.reused_tokens, self.work_ms, self.saved_work_ms)

    def parts(self) -> dict[str, float]:
        return {part: getattr(self, f"{part}_ms") or 0.0 for part in PARTS}


def trace_line(record: Record) -> dict[str, Any] | None:
    """The request in Mooncake's format, if it has block ids and is real traffic that was served."""
    if record.block_ids is None or not record.counts:
        return None
    return {
        "timestamp": round(1e3 * record.time, 3),
        "input_length": record.prompt_tokens,
        "output_length": record.output_tokens or 1,
        "hash_ids": record.block_ids[: record.prompt_tokens // (record.block_size or 1)],
        "tenant": record.tenant,
        "adapter": record.adapter,
        "block_size": record.block_size,
    }
