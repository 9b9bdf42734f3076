"""How fast blocks come from a peer or a disk, and by what transport."""

import time
from collections.abc import Sequence

from kvstore.cost import LinearFit

SHARED_MEMORY, RDMA, TCP = "shared memory", "rdma", "tcp"

_STALE_SECONDS = 10.0
_SURPRISE_FACTOR, _SURPRISE_SECONDS = 4, 0.05


class Link:
    """A fit of a read's time on the blocks that it takes from each of the source's tiers."""

    def __init__(self, tiers: int = 1) -> None:
        self._fit = LinearFit(tiers + 1)
        self._measured_at = 0.0

    def rates(self) -> list[float]:
        """Seconds for a block of each tier, and then for a read of nothing."""
        return self._fit.coefficients()

    def seconds(self, blocks: Sequence[int]) -> float:
        return sum(rate * count for rate, count in zip(self.rates(), (*blocks, 1), strict=True))

    def observe(self, blocks: Sequence[int], seconds: float, lasting: bool = False) -> None:
        self._fit.observe((*blocks, 1), seconds, lasting)
        self._measured_at = time.monotonic()

    def is_stale(self) -> bool:
        """A link that is never used would never be found to have recovered."""
        return time.monotonic() - self._measured_at > _STALE_SECONDS


def is_surprise(seconds: float, expected: float) -> bool:
    """A fit gives slow samples little weight, so a link that has slowed needs a new one."""
    return seconds > _SURPRISE_FACTOR * expected + _SURPRISE_SECONDS
