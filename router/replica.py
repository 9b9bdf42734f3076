"""What a router knows of one replica."""

from typing import Any

import msgspec

from kvstore.identity import Identity
from kvstore.stubs.kvmesh_pb2 import Card, Description, Status
from router.outlook import Outlook
from router.prompts import Prompter


class Replica(Outlook):
    def __init__(
        self, card: Card, description: Description, prompter: Prompter, status: Status
    ) -> None:
        self.id, self.card, self.description = card.replica, card, description
        self.identity = msgspec.json.decode(description.identity, type=Identity)
        self.prompter = prompter
        super().__init__(
            status,
            namespace=card.identity,
            block_size=self.identity.block_size,
            engine_blocks=description.engine_blocks,
            shortest_first=description.shortest_first,
            step_tokens=description.step_tokens,
        )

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
            "refusal": description.refusal or None,
            "max_model_len": description.max_model_len,
            "identity": self.identity,
            "peers": status.peers,
            "prefilling": len(status.queue),
            "decoding": status.decoding,
            "queue_ms": 1e3 * self.queue_seconds(),
            "costs": self.costs,
            "disk_read": self.disk_read,
            "kv_tokens": status.kv_tokens,
            "running_tokens": status.running_tokens,
            "engine_blocks": description.engine_blocks,
            "step_tokens": description.step_tokens,
            "shortest_first": description.shortest_first,
            "counters": dict(status.counters),
        }

    def _blocks(self) -> dict[str, int]:
        return _counts(list(self.status.tiers))


def _counts(tiers: list[Status.Tier]) -> dict[str, int]:
    counts = {name: sum(getattr(t, name) for t in tiers) for name in ("free", "cached", "pinned")}
    return {"capacity": sum(counts.values()), **counts}
