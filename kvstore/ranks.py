"""The directory's side of the seam between a store's two halves."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kvstore.keys import KEY_BYTES
from kvstore.pool import Checksums, Slots
from kvstore.stubs.kvmesh_pb2 import ArenaInfo, Arenas, Job, Outcome, Span

ENGINE, DEVICE, HOST, DISK = "engine", "device", "host", "disk"


class ArenaPort(Protocol):
    """One rank's arena, in this process or another."""

    info: ArenaInfo

    async def run(self, job: Job) -> Outcome:
        """Returns only once the job has stopped touching memory."""


class Written(NamedTuple):
    checksums: Checksums
    """Of the leading blocks that every rank wrote."""
    error: str
    sketch: bytes
    by_tcp: bool


class Ranks:
    """All of an engine's arenas as one. A slot has a part in each."""

    def __init__(self, ports: Sequence[ArenaPort]) -> None:
        self._ports = ports
        self.arenas = Arenas(ranks=[port.info for port in ports])
        self.part_bytes = [rank.block_bytes for rank in self.arenas.ranks]

    def __len__(self) -> int:
        return len(self._ports)

    def capacities(self) -> dict[str, int]:
        """Slots in each tier of memory, fastest first. Where ranks differ, the least counts."""
        slots = [{r.tier: r.slots for r in rank.regions} for rank in self.arenas.ranks]
        least = {tier: min(s.get(tier, 0) for s in slots) for tier in (DEVICE, HOST) if slots}
        return {tier: count for tier, count in least.items() if count}

    async def run(self, job: Job) -> Written:
        outcomes = await asyncio.gather(*(port.run(job) for port in self._ports))
        parts = [np.frombuffer(outcome.checksums, np.uint64) for outcome in outcomes]
        whole = min(map(len, parts))
        error = next((outcome.error for outcome in outcomes if outcome.error), "")
        sketch = b"".join(outcome.sketch for outcome in outcomes)
        by_tcp = any(outcome.by_tcp for outcome in outcomes)
        return Written(np.stack([part[:whole] for part in parts], axis=1), error, sketch, by_tcp)


def span(space: str, slots: Slots | Sequence[int]) -> Span:
    return Span(space=space, slots=np.asarray(slots, np.int64).tobytes())


def slots_of(span: Span) -> Slots:
    return np.frombuffer(span.slots, np.int64)


def bind(checksums: Checksums, keys: Sequence[bytes]) -> Checksums:
    """Tie checksums to their keys, so that a sound block in the wrong place fails too.

    Binding again undoes it.
    """
    words = np.frombuffer(b"".join(keys[: len(checksums)]), np.uint64)
    return checksums ^ words[:: KEY_BYTES // 8, None]
