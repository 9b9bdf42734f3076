"""A request in the router's hands: where its prefix is, and what it would cost on each replica."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from kvstore.cost import CostModel, Service
from router.outlook import Outlook, Work
from router.policy import Prediction, R

# Replicas of one identity have one kind of hardware, so their fits differ mostly by noise.
# Waiting for the luckiest one would leave the others idle.
_ALIKE = 2.0
_NOTHING = 0, 0.0


@dataclass(slots=True)
class Sighting:
    """A request on one replica. Replicas of one identity share the list of keys."""

    keys: Sequence[bytes]
    tokens: int
    stored: int | None = None
    """Blocks in the replica's memory tiers, by the index. None if the index cannot say."""
    on_device: int = 0
    on_disk: int = 0
    known: int = 0
    """The blocks that the last price took the replica to have."""


@dataclass(eq=False)
class Ticket(Generic[R]):
    id: str
    tenant: str
    adapter: str
    sightings: dict[R, Sighting]
    allowed: Callable[[R], bool]
    on_decided: Callable[[], None]
    """Called with `replica` set, with `retry_after` set, or with neither if none is allowed."""
    replica: R | None = None
    prediction: Prediction = field(default=Prediction(0.0, 0.0, 0))
    retry_after: int | None = None
    held: bool = False
    arrived: float = 0.0
    sent_at: float = 0.0
    tokens: int = 0
    services: list[tuple[R, Service]] = field(default_factory=list)
    seconds: float = 0.0
    """Its work on the replica that has the most of it."""
    longest_fetch: float = 0.0
    turn: tuple[R, float] | None = None
    """The replica that is free for it, and until when it gives way to other routers."""
    leader: tuple[R, Work] | None = None
    """A request that is computing this one's prefix, or has."""

    def price(self) -> None:
        """Work out what the request would cost on each replica, if that were idle."""
        fetchable, means = self._fetchable(), _mean_costs(self.sightings)
        priced: dict[tuple[bytes, tuple[int, int, int, int]], Service] = {}
        services, in_engine, keys, least, longest = [], 0, None, math.inf, 0.0
        for replica, seen in self.sightings.items():
            size, sent, costs = replica.block_size, replica.sent, replica.costs
            kind = replica.namespace
            in_engine = sent.in_engine(seen.keys, in_engine if seen.keys is keys else 0)
            keys = seen.keys
            stored = sent.match(keys) if seen.stored is None else seen.stored
            seen.known = stored if stored > in_engine else in_engine
            ready = size * (in_engine if in_engine > seen.on_device else seen.on_device)
            remote, lending = fetchable.get(kind, _NOTHING) if replica.can_fetch else _NOTHING
            case = seen.tokens, ready, size * stored, remote
            if not _alike(costs, usual := means[kind]):
                service = costs.service(*case)
            elif (known := priced.get((kind, case))) is not None:
                service = known
            else:
                service = priced[kind, case] = usual.service(*case)
            if lending and service.fetch:
                service = service._replace(fetch=service.fetch + lending)
            if seen.on_disk > seen.known:
                reading = replica.disk_read * size * (seen.on_disk - stored)
                other = costs.service(
                    seen.tokens, ready, size * seen.on_disk, 0 if lending else remote
                )
                if reading + sum(other[:3]) < sum(service[:3]):
                    service = other._replace(fetch=other.fetch + reading)
            services.append((replica, service))
            fetch, load, prefill, _ = service
            if load + prefill < least:
                least, self.tokens = load + prefill, seen.tokens
            if fetch > longest:
                longest = fetch
        self.services, self.seconds, self.longest_fetch = services, least, longest

    def _fetchable(self) -> dict[bytes, tuple[int, float]]:
        """The most tokens that a replica of each identity would lend, and its disk's seconds."""
        most: dict[bytes, tuple[int, float]] = {}
        for replica, seen in self.sightings.items():
            tokens, reading = replica.block_size * (seen.stored or 0), 0.0
            on_disk = replica.block_size * seen.on_disk
            if on_disk > tokens and replica.disk_read + replica.costs.fetch < replica.costs.a:
                tokens, reading = on_disk, replica.disk_read * (on_disk - tokens)
            best, slowest = most.get(replica.namespace, _NOTHING)
            if replica.can_fetch and (tokens > best or (tokens == best and reading < slowest)):
                most[replica.namespace] = tokens, reading
        return most


def _mean_costs(replicas: Iterable[Outlook]) -> dict[bytes, CostModel]:
    kinds: defaultdict[bytes, list[tuple[float, ...]]] = defaultdict(list)
    for replica in replicas:
        kinds[replica.namespace].append(replica.cost_row)
    return {
        kind: CostModel(*(sum(column) / len(rows) for column in zip(*rows, strict=True)))
        for kind, rows in kinds.items()
    }


def _alike(own: CostModel, usual: CostModel) -> bool:
    return (
        usual.a <= _ALIKE * own.a <= _ALIKE * _ALIKE * usual.a
        and usual.fetch <= _ALIKE * own.fetch <= _ALIKE * _ALIKE * usual.fetch
        and usual.load <= _ALIKE * own.load <= _ALIKE * _ALIKE * usual.load
    )


def share_block(one: Sequence[bytes], other: Sequence[bytes], block: int) -> bool:
    return block < len(one) and block < len(other) and one[block] == other[block]
