"""What was measured, request by request, on a live fleet or a simulated one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from kvmesh.experiment.arguments import ARMS
from kvmesh.experiment.workload import Workload
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel


class Parts(msgspec.Struct):
    """Milliseconds that do not overlap, and add up to the client's TTFT."""

    routing: float
    queue: float
    transfer: float
    prefill: float
    delivery: float
    """The rest: HTTP, the engine's input handling, and anything that buffers the stream."""


class Sample(msgspec.Struct, kw_only=True, omit_defaults=True):
    number: int
    """Its place in the workload, which is the same in every arm."""
    id: str = ""
    tenant: str = ""
    adapter: str = ""
    replica: str = ""
    sent: float
    """Seconds after its arm began."""
    late_ms: float = 0.0
    ttft_ms: float | None = None
    error: str | None = None
    parts_ms: Parts | None = None
    """None if it failed, or the router had no record of it."""
    tokens: int
    local_tokens: int = 0
    peer_tokens: int = 0
    recomputed_tokens: int = 0
    """After a failed fetch."""
    declined_tokens: int = 0
    """Cached in the fleet, but not fetched."""
    evicted_tokens: int = 0
    repeated_tokens: int = 0
    """Its longest prefix that an earlier request of its arm had computed."""

    @property
    def reused(self) -> int:
        return self.local_tokens + self.peer_tokens

    def origins(self) -> dict[str, int]:
        """Its prompt's tokens in order, by what became of them."""
        counts = {
            "local": self.local_tokens,
            "peer": self.peer_tokens,
            "recomputed": self.recomputed_tokens,
            "not_fetched": self.declined_tokens,
            "evicted": self.evicted_tokens,
        }
        counts["not_kept"] = max(self.repeated_tokens - sum(counts.values()), 0)
        return counts | {"new": max(self.tokens - sum(counts.values()), 0)}


@dataclass
class Arm:
    name: str
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0.0
    warm_up: list[Sample] = field(default_factory=list)
    warm_up_seconds: float = 0.0

    @property
    def label(self) -> str:
        return ARMS[self.name]

    @property
    def is_warmed(self) -> bool:
        return self.name in ("warm", "local")

    def mark_repeats(self, workload: Workload, engine_block: int) -> None:
        """Fill in `repeated_tokens`, which is what a cache of no limit would have had."""
        if self.name == "off":
            return
        computed: dict[bytes, float] = {}
        for sample in (*self.warm_up, *self.samples):
            request = workload.requests[sample.number]
            blocks = _computed_by(request, computed, sample.sent)
            # A log's tokens were only estimated, so this is a share of those that were counted.
            tokens = blocks * workload.block_size * sample.tokens // request.tokens
            sample.repeated_tokens = min(tokens, sample.tokens - 1) // engine_block * engine_block
            if sample.ttft_ms is not None:
                done = sample.sent + sample.ttft_ms / 1e3
                for key in request.keys[blocks:]:
                    computed[key] = min(done, computed.get(key, done))


def _computed_by(request: Request, computed: dict[bytes, float], when: float) -> int:
    late = (n for n, key in enumerate(request.keys) if computed.get(key, math.inf) > when)
    return next(late, len(request.keys))


@dataclass
class Run:
    workload: Workload
    fleet: str
    """In words."""
    replicas: int
    costs: CostModel
    timeout_seconds: float
    simulated: bool = False
    interrupted: bool = False
    arms: list[Arm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def failure_ms(self) -> float:
        """The longest wait there could have been. It is for a run that has ended."""
        times = [sample.ttft_ms or 0 for arm in self.arms for sample in arm.samples]
        return max([1e3 * self.timeout_seconds, *times])

    def wait_ms(self, sample: Sample) -> float:
        """A failure counts against its arm."""
        return self.failure_ms if sample.error or sample.ttft_ms is None else sample.ttft_ms


def paired(one: Sequence[Sample], other: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """The same request in two arms."""
    others = {sample.number: sample for sample in other}
    return [(sample, others[sample.number]) for sample in one if sample.number in others]
