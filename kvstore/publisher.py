"""Keeps a tier's entries in the index in step with its pool, off every request's path."""

import asyncio
import contextlib
from collections.abc import Sequence
from itertools import islice

from kvstore.index import HEARTBEAT_SECONDS, Index, IndexUnavailableError
from kvstore.rules import Rules
from kvstore.stubs.kvmesh_pb2 import Card
from kvstore.tasks import wait_for
from kvstore.tiers import Tier

# Redis serves nobody else during a batch.
_BATCH = 4096


class Publisher:
    def __init__(self, index: Index, card: Card, tier: Tier, rules: Rules) -> None:
        self._index, self._rules = index, rules
        self._card = card
        self.tier = tier
        self._changes: dict[bytes, bool] = {}
        self._changed = asyncio.Event()
        self._version = 0
        self._in_step = False
        self._restrictions = rules.restrictions
        tier.pool.on_change = self._note

    async def run(self) -> None:
        while True:
            self._changed.clear()
            with contextlib.suppress(IndexUnavailableError):
                await self._flush()
            await wait_for(self._changed, HEARTBEAT_SECONDS)

    def wake(self) -> None:
        self._changed.set()

    def _note(self, keys: Sequence[bytes], held: bool) -> None:
        self._changes.update(dict.fromkeys(keys, held))
        self._changed.set()

    async def _flush(self) -> None:
        if not self._index.available:
            self._changes, self._in_step = {}, False
            return
        while True:
            fresh = not self._in_step or self._restrictions != self._rules.restrictions
            self._restrictions = self._rules.restrictions
            if fresh:
                self._changes = dict.fromkeys(self.tier.pool.held_keys(), True)
            batch = {key: self._changes.pop(key) for key in list(islice(self._changes, _BATCH))}
            if any(self._restrictions):
                batch = {key: held and self._is_shared(key) for key, held in batch.items()}
            self._version += 1
            self._in_step = await self._index.update(
                self._card, self.tier.name, self._version, batch, fresh
            )
            if self._in_step and not self._changes:
                return

    def _is_shared(self, key: bytes) -> bool:
        label = self.tier.pool.label_of(key)
        return label is not None and self._rules.shares(label)
