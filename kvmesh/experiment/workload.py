"""The one sequence of requests that every arm replays."""

import math
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import msgspec

from kvmesh.simulate.trace import Request
from kvstore.errors import KVMeshError
from router.conversation import Prompt

# Lines and sentences, as they are in JSON text. Short ones repeat by chance.
_BREAKS = re.compile(rb'\\n|[.!?] |"')
_LEAST_PIECE = 24


class Displaced(NamedTuple):
    share: float
    lines: tuple[int, int] | None
    """The two lines of the log that show it best."""


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[Request]
    block_size: int
    warm_up: int = 0
    """So many of the earliest requests only warm caches. The rest are measured."""
    scale: float = 1.0
    speedup: float = 1.0

    @property
    def earlier(self) -> range:
        return range(self.warm_up)

    @property
    def measured(self) -> range:
        return range(self.warm_up, len(self.requests))

    def seconds(self, numbers: range) -> float:
        if not numbers:
            return 0.0
        return self.requests[numbers[-1]].arrival - self.requests[numbers[0]].arrival

    def scaled(self, factor: float) -> Self:
        """Shorter prompts and answers with the same sharing. A log's text cannot be kept."""
        size = max(math.floor(self.block_size / factor), 1)
        factor = self.block_size / size
        requests = [
            request._replace(
                tokens=math.ceil(request.tokens / factor),
                answer_tokens=math.ceil(request.answer_tokens / factor),
                logged=None,
            )
            for request in self.requests
        ]
        return replace(self, requests=requests, block_size=size, scale=self.scale * factor)

    def faster(self, speedup: float) -> Self:
        requests = [r._replace(arrival=r.arrival / speedup) for r in self.requests]
        return replace(self, requests=requests, speedup=self.speedup * speedup)

    def split(self, share: float, most: int | None = None, seconds: float | None = None) -> Self:
        """Keep what gives `most` measured requests, or `seconds` of them, after the warm-up."""
        count = len(self.requests)
        if seconds is not None:
            count = bisect_right(self.requests, seconds / (1 - share), key=lambda r: r.arrival)
        warm_up = int(count * share)
        if most is not None and count - warm_up > most:
            warm_up = int(most * share / (1 - share))
            count = warm_up + most
        if count == warm_up:
            raise KVMeshError(f"{self.name} has no requests left to measure.")
        return replace(self, requests=self.requests[:count], warm_up=warm_up)

    def displaced(self) -> Displaced:
        """How much of a log's text was sent before, yet not as part of a shared prefix."""
        first_line: dict[tuple[object, ...], int] = {}
        blocks: set[bytes] = set()
        total, lost, most, lines = 0, 0.0, 0.0, None
        for request in self.requests:
            if not (logged := request.logged):
                continue
            text = msgspec.json.encode([logged.body.get(name) for name in Prompt.__struct_fields__])
            scope = request.tenant, request.adapter, request.model
            seen: Counter[int] = Counter()
            for piece in _BREAKS.split(text):
                if len(piece) >= _LEAST_PIECE:
                    seen[first_line.setdefault((*scope, hash(piece)), logged.line)] += len(piece)
            del seen[logged.line]
            shared = sum(key in blocks for key in request.keys) / max(len(request.keys), 1)
            blocks.update(request.keys)
            moved = max(seen.total() - shared * len(text), 0)
            total, lost = total + len(text), lost + moved
            if moved > most:
                most, lines = moved, (seen.most_common(1)[0][0], logged.line)
        return Displaced(lost / (total or 1), lines)
