"""Copying fetched blocks into the engine while later ones still travel."""

import asyncio
from collections.abc import Sequence

from kvstore.tasks import run_to_end
from kvstore.tiers import Run, Tiers


class Handover:
    """An engine that gives pages only for a known length waits for `promised`, then opens it."""

    def __init__(self, tiers: Tiers, pages: Sequence[int] | None = None) -> None:
        self.longest = 0
        """The longest prefix that any source is thought to hold."""
        self.promised = 0
        """Set while a read of all that is under way. A failure may leave the prefix shorter."""
        self.done = range(0)
        self._tiers, self._pages, self._wanted = tiers, pages or (), range(len(pages or ()))
        self._waiting: list[Run] = []
        self._copies: list[tuple[Run, asyncio.Task[bool]]] = []

    def open(self, pages: Sequence[int], start: int, end: int) -> None:
        """Blocks `start` to `end` may go to `pages`, until the restore ends."""
        self._pages, self._wanted = pages, range(start, end)
        waiting, self._waiting = self._waiting, []
        for run in waiting:
            self.give(run)

    def expect(self, end: int) -> None:
        if end >= self.longest:
            self.promised = end

    def give(self, run: Run) -> None:
        """These blocks have been checked."""
        if not self._wanted:
            self._waiting.append(run)
            return
        start = max(run.start, self._wanted.start)
        slots = run.slots[start - run.start : max(self._wanted.stop - run.start, 0)]
        if len(slots):
            run = Run(run.tier, start, slots)
            self._copies.append((run, asyncio.create_task(self._tiers.hand_over(run, self._pages))))

    async def finish(self) -> None:
        """Call this before the slots that were given are released."""
        copies, self._copies, self._waiting, self.promised = self._copies, [], [], 0
        if copies:
            await run_to_end(asyncio.wait([copy for _, copy in copies]))
        for run, copy in copies:
            if copy.result():
                first = self.done.start if self.done.stop == run.start else run.start
                self.done = range(first, run.start + len(run.slots))
