"""Which node a replica goes to, and how much of it the replica gets. No I/O."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvstore.errors import KVMeshError


class Node(NamedTuple):
    id: str
    host: str
    cpus: float
    gpus: float


class Claim(NamedTuple):
    """What Ray reserves for a replica, all on one node, so that its ranks are together."""

    cpus: float
    gpus: float

    def __str__(self) -> str:
        needs = [
            f"{n:g} free {kind}(s)" for n, kind in zip(self, ("core", "GPU"), strict=True) if n
        ]
        return " and ".join(needs) or "a core and no GPU"


def gpus_each(replicas: int, gpus: float, ranks: int) -> float:
    """On a machine that one fleet has to itself: one for each rank, or a share of one."""
    if not gpus:
        return 0
    if ranks == 1:
        return 1 / math.ceil(replicas / gpus)
    if replicas * ranks > gpus:
        raise KVMeshError(
            f"{replicas} replica(s) of {ranks} GPUs need more than the {gpus:.0f} here: "
            "lower --replicas or the parallel sizes."
        )
    return ranks


def in_rays_units(amount: float) -> float:
    """Ray counts in ten-thousandths, and rounding up would leave the last replica out."""
    return math.floor(amount * 1e4) / 1e4


def suitable(nodes: Sequence[Node], claim: Claim) -> list[Node]:
    """A node with no cores is a head, or a driver's. A replica would use a GPU that it saw."""
    nodes = [node for node in nodes if claim.gpus or not node.gpus]
    return [n for n in nodes if n.cpus and n.cpus >= claim.cpus and n.gpus >= claim.gpus]


def emptiest(nodes: Sequence[Node], claim: Claim, placed: Counter[str]) -> Node | None:
    """The node with the fewest of this fleet's replicas for its size, of those with room."""

    def has_room(node: Node) -> bool:
        replicas = placed[node.id] + 1
        fits = replicas * claim.gpus <= node.gpus + 1e-9
        return fits and replicas * claim.cpus <= node.cpus

    def load(node: Node) -> tuple[float, float]:
        size = node.gpus if claim.gpus else node.cpus
        return placed[node.id] / size, -size

    return min(filter(has_room, suitable(nodes, claim)), key=load, default=None)


def expected_on(node: Node, nodes: Sequence[Node], replicas: int) -> int:
    """How many of the fleet's replicas a node gets once they are all placed."""
    return math.ceil(replicas * node.cpus / sum(each.cpus for each in nodes) - 1e-9)
