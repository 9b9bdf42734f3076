"""What a router knows of one replica."""

from typing import Any

import msgspec

from kvstore.cost import CostModel
from kvstore.identity import Identity
from kvstore.pool import BlockPool
from kvstore.stubs.kvmesh_pb2 import Card, Description, Status
from router.prompts import Prompter

_MAX_REMEMBERED_BLOCKS = 1 << 16


class Replica:
    def __init__(
        self, card: Card, description: Description, prompter: Prompter, status: Status
    ) -> None:
        self.id, self.card, self.description = card.replica, card, description
        self.identity = msgspec.json.decode(description.identity, type=Identity)
        self.prompter = prompter
        self.ready = False
        self.unreported: dict[str, float] = {}
        """Seconds of prefill that this router has sent and no status has shown yet."""
        self.update(status)
        capacity = max(self._blocks()["capacity"], description.engine_blocks)
        self.sent = BlockPool(min(capacity, _MAX_REMEMBERED_BLOCKS))
        """Prefixes sent here. It covers the engine's own cache, and Redis being away."""

    def update(self, status: Status) -> None:
        self.status = status
        self.costs = CostModel(**{field.name: value for field, value in status.costs.ListFields()})
        for request in (*status.queue, *(report.request for report in status.reports)):
            self.unreported.pop(request, None)

    def queue_seconds(self) -> float:
        return sum(self.status.queue.values()) + sum(self.unreported.values())

    def summary(self) -> dict[str, Any]:
        status, description = self.status, self.description
        return {
            "id": self.id,
            "ready": self.ready,
            "pid": description.pid,
            "blocks": self._blocks(),
            "tiers": {tier.name: _counts([tier]) for tier in status.tiers},
            "set_aside": status.set_aside,
            "incarnation": self.card.incarnation,
            "url": description.url,
            "model": description.model,
            "device": description.device,
            "cache": description.cache,
            "identity": self.identity,
            "peers": status.peers,
            "prefilling": len(status.queue),
            "decoding": status.decoding,
            "queue_ms": 1e3 * self.queue_seconds(),
            "costs": self.costs,
            "counters": dict(status.counters),
        }

    def _blocks(self) -> dict[str, int]:
        return _counts(list(self.status.tiers))


def _counts(tiers: list[Status.Tier]) -> dict[str, int]:
    counts = {name: sum(getattr(t, name) for t in tiers) for name in ("free", "cached", "pinned")}
    return {"capacity": sum(counts.values()), **counts}
