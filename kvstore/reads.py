"""Reading blocks from a peer or a disk in pieces, so that transfer, check and hand-over overlap."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from kvstore.handover import Handover
from kvstore.pool import Checksums
from kvstore.ranks import DEVICE, Ranks, Written, slots_of, span
from kvstore.stubs.kvmesh_pb2 import Job, Span
from kvstore.tiers import Reservation, Run

# The most for each rank. A piece should take some milliseconds, which dwarfs the cost of its job.
_PIECE_BYTES, _DEVICE_PIECE_BYTES = 64 << 20, 512 << 20
# A read of this share of a piece is already worth two threads.
_SPLIT_SHARE = 1 / 8
_PIECES_AT_ONCE = 2
# A read from a frozen origin keeps its thread in the arena, so none may have them all.
_PIECES_FOR_EACH_ORIGIN = 6


class Arrival(NamedTuple):
    blocks: int
    """The leading ones that came in time and are sound."""
    error: str = ""
    corrupt: bool = False
    """The next block failed its checksum."""
    late: bool = False
    by_tcp: bool = False


class Reads:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._under_way: dict[asyncio.Future[Any], str] = {}
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()
        self.set_aside = 0
        """Slots of reads that were given up, and may still be written to."""

    def is_reading(self, origin: str) -> bool:
        return origin in self._under_way.values()

    async def read(
        self,
        origin: Job.Read,
        source: Sequence[Span],
        target: Reservation,
        deadline: float,
        expected: Checksums | None = None,
        handover: Handover | None = None,
    ) -> Arrival:
        """Fill the first slots of `target`. `expected` checksums are not bound to keys."""
        pieces = self._pieces(origin, source, target)
        flying: deque[asyncio.Future[Written]] = deque()
        arrival = Arrival(0)
        if handover:
            handover.expect(target.start + sum(len(slots_of(part)) for part in source))
        try:
            while not (arrival.error or arrival.corrupt):
                while len(flying) < _PIECES_AT_ONCE and (piece := next(pieces, None)):
                    flying.append(self._start(piece, deadline))
                if not flying:
                    break
                await asyncio.wait([flying[0]], timeout=deadline - time.monotonic())
                # Past the deadline, an owner may have reused its slots.
                if not flying[0].done() or time.monotonic() > deadline:
                    return arrival._replace(error="the read ran out of time", late=True)
                first = arrival.blocks
                arrival = _checked(flying.popleft().result(), first, expected)
                if handover:
                    slots = target.slots[first : arrival.blocks]
                    handover.give(Run(target.tier, target.start + first, slots))
            return arrival
        finally:
            if not all(read.done() for read in flying):
                self._give_up(target, arrival.blocks, asyncio.gather(*flying))

    def _pieces(
        self, origin: Job.Read, source: Sequence[Span], target: Reservation
    ) -> Iterator[Job.Read]:
        size = _DEVICE_PIECE_BYTES if target.tier.name == DEVICE else _PIECE_BYTES
        most, places = max(size // max(self._ranks.part_bytes), 1), target.slots
        for part in source:
            slots = slots_of(part)
            # Equal pieces in whole rounds, so that no thread is left to finish alone.
            count = _PIECES_AT_ONCE * math.ceil(len(slots) / most / _PIECES_AT_ONCE)
            whole = len(slots) < _SPLIT_SHARE * most
            for rows in filter(len, np.array_split(slots, 1 if whole else count)):
                piece = Job.Read(
                    source=span(part.space, rows),
                    target=span(target.tier.name, places[: len(rows)]),
                )
                piece.MergeFrom(origin)
                places = places[len(rows) :]
                yield piece

    def _start(self, piece: Job.Read, deadline: float) -> asyncio.Future[Written]:
        origin = piece.peer or piece.folder
        turn = self._turns.setdefault(origin, asyncio.Semaphore(_PIECES_FOR_EACH_ORIGIN))

        async def run() -> Written:
            async with turn:
                piece.seconds = deadline - time.monotonic()
                return await self._ranks.run(Job(read=piece))

        read = asyncio.create_task(run())
        self._under_way[read] = origin
        read.add_done_callback(self._under_way.pop)
        return read

    def _give_up(self, target: Reservation, first: int, reads: asyncio.Future[Any]) -> None:
        def ended(_: object) -> None:
            self.set_aside -= slots

        slots = target.set_aside(first, reads)
        self.set_aside += slots
        reads.add_done_callback(ended)


def _checked(written: Written, first: int, expected: Checksums | None) -> Arrival:
    end = first + len(written.checksums)
    if expected is not None:
        wrong = np.flatnonzero((written.checksums != expected[first:end]).any(axis=1))
        if len(wrong):
            return Arrival(first + int(wrong[0]), corrupt=True)
    return Arrival(end, written.error, by_tcp=written.by_tcp)
