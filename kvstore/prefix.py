"""What a restore found, and where each part of it came from."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvstore.activity import Progress
from kvstore.pool import Label
from kvstore.tiers import Pinned


class Origin(NamedTuple):
    """The blocks before `end` that no earlier origin covers."""

    end: int
    tier: str
    peer: str = ""


@dataclasses.dataclass
class Prefix:
    """Verified blocks in this replica's own store. The caller releases `pinned`."""

    pinned: Pinned
    keys: Sequence[bytes]
    label: Label
    origins: Sequence[Origin] = ()
    handed_over: range = range(0)
    """Blocks that are in the engine's pages already."""
    attempted: int = 0
    """How long it would be if every read had succeeded."""
    offered: int = 0
    """The longest that a peer or the disk held, worth reading or not."""

    @property
    def blocks(self) -> int:
        return self.pinned.blocks

    def note_search(self, progress: Progress, block_size: int) -> None:
        """An engine may search again after a failure, which must still show."""
        attempted = max(self.attempted, self.blocks) * block_size
        progress.attempted_tokens = max(progress.attempted_tokens, attempted)
        progress.offered_tokens = max(progress.offered_tokens, self.offered * block_size)

    def note_load(self, progress: Progress, start: int, end: int, block_size: int) -> None:
        """The engine has taken blocks `start` to `end`."""
        progress.local_tiers, progress.peer_tiers = {}, {}
        for origin, blocks in self._parts(start, end):
            tiers = progress.peer_tiers if origin.peer else progress.local_tiers
            tiers[origin.tier] = tiers.get(origin.tier, 0) + blocks * block_size
            progress.source = origin.peer or progress.source
        progress.peer_tokens = sum(progress.peer_tiers.values())

    def _parts(self, start: int, end: int) -> Iterator[tuple[Origin, int]]:
        for origin in self.origins:
            if (blocks := min(origin.end, end) - start) > 0:
                yield origin, blocks
                start += blocks
