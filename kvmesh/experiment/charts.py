"""The geometry of the report's distributions, which share one logarithmic axis of time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LEAST_MS = 0.1
_MARGIN = 1.15
_TICK_WIDTH = 52
_TICK_SETS = ((1, 2, 5), (1, 3), (1,))


@dataclass(frozen=True)
class Plot:
    width: int
    height: int
    least: float
    most: float

    @classmethod
    def around(cls, times: Iterable[float], width: int, height: int) -> "Plot":
        times = [max(ms, _LEAST_MS) for ms in times] or [1.0]
        least = min(times) / _MARGIN
        return cls(width, height, least, max(max(times) * _MARGIN, 10 * least))

    def x(self, ms: float) -> float:
        along = math.log(max(ms, self.least) / self.least) / math.log(self.most / self.least)
        return round(self.width * along, 1)

    def y(self, share: float) -> float:
        return round(self.height * (1 - share), 1)

    def ticks(self) -> list[float]:
        """As many round times as there is room to label."""
        powers = range(math.floor(math.log10(self.least)), math.ceil(math.log10(self.most)))
        room = self.width // _TICK_WIDTH
        for digits in _TICK_SETS:
            round_times = (digit * 10.0**power for power in powers for digit in digits)
            ticks = [ms for ms in round_times if self.least <= ms <= self.most]
            if len(ticks) <= room:
                break
        return ticks[:: math.ceil(len(ticks) / room) or 1]

    def path(self, curve: Sequence[Sequence[float]]) -> str:
        """Steps up at each sample. It stays below the top by the share that failed."""
        steps = "".join(f"H{self.x(ms)}V{self.y(share)}" for ms, share in curve)
        return f"M0 {self.height}{steps}H{self.width}"
