"""A line for each hit, loan and eviction of one store. No line holds a prompt or a token id."""

import time
from collections.abc import Sequence
from functools import partial

import msgspec

from kvstore.activity import Progress
from kvstore.identity import Identity
from kvstore.keys import BlockChain
from kvstore.line_log import LineLog
from kvstore.pool import Label
from kvstore.rules import label_of
from kvstore.tiers import Tier

_PREFIX_BYTES = 8


class AuditLog:
    def __init__(
        self, lines: LineLog, replica: str, identity: Identity, tiers: Sequence[Tier]
    ) -> None:
        self._lines, self._replica = lines, replica
        self._identity = msgspec.structs.asdict(identity)
        del self._identity["salt"]  # A gateway's may be a secret. The label has its scope.
        for tier in tiers:
            tier.pool.on_loss = partial(self._note, tier=tier.name)

    def hit(self, progress: Progress, chain: BlockChain) -> None:
        blocks = (progress.local_tokens + progress.peer_tokens) // chain.identity.block_size
        self._note(
            "hit",
            chain.keys[:blocks],
            label_of(chain.identity),
            request=progress.request,
            local_tokens=progress.local_tokens,
            peer_tokens=progress.peer_tokens,
            source=progress.source if progress.peer_tokens else None,
        )

    def lent(self, keys: Sequence[bytes], label: Label) -> None:
        self._note("lent", keys, label)

    def close(self) -> None:
        self._lines.close()

    def _note(self, event: str, keys: Sequence[bytes], label: Label, **more: object) -> None:
        if keys:
            self._lines.append(
                {
                    "time": time.time(),
                    "event": event,
                    "replica": self._replica,
                    "key_prefix": keys[0][:_PREFIX_BYTES].hex(),
                    "last_key_prefix": keys[-1][:_PREFIX_BYTES].hex(),
                    "blocks": len(keys),
                    **more,
                    "identity": self._identity | label._asdict(),
                }
            )
