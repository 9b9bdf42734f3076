from collections import Counter

import pytest

from kvmesh.cluster.placement import Claim, Node, emptiest, expected_on, gpus_each, in_rays_units
from kvstore.errors import KVMeshError

HEAD = Node("head", "192.0.2.1", 0, 0)
SMALL, LARGE = Node("small", "192.0.2.2", 8, 3), Node("large", "192.0.2.3", 16, 8)


def fill(claim, replicas, nodes=(HEAD, SMALL, LARGE)):
    placed = Counter()
    while placed.total() < replicas and (node := emptiest(nodes, claim, placed)):
        placed[node.id] += 1
    return placed


def test_replicas_spread_by_the_nodes_sizes_and_avoid_one_with_no_cores():
    nodes = [node._replace(gpus=0) for node in (HEAD, SMALL, LARGE)]
    assert fill(Claim(0, 0), 2, nodes) == {"small": 1, "large": 1}
    assert fill(Claim(0, 0), 6, nodes) == {"small": 2, "large": 4}
    assert [expected_on(node, [SMALL, LARGE], 6) for node in (SMALL, LARGE)] == [2, 4]


def test_a_replica_that_reserves_no_gpu_keeps_off_nodes_that_have_some():
    assert fill(Claim(0, 0), 2, [SMALL._replace(gpus=0), LARGE]) == {"small": 2}


def test_a_replicas_ranks_are_never_split_between_nodes():
    assert fill(Claim(0, 4), 9) == {"large": 2}
    assert fill(Claim(0, 2), 9) == {"small": 1, "large": 4}
    assert fill(Claim(8, 1), 9) == {"small": 1, "large": 2}


@pytest.mark.parametrize(
    ("replicas", "gpus", "ranks", "each"),
    [(2, 0, 1, 0), (2, 4, 1, 1), (3, 2, 1, 0.5), (6, 1, 1, 0.1666), (2, 4, 2, 2)],
)
def test_all_the_replicas_of_a_private_machine_fit_its_gpus(replicas, gpus, ranks, each):
    assert in_rays_units(gpus_each(replicas, gpus, ranks)) == each
    assert fill(Claim(0, each), replicas, [Node("", "", 1, gpus)]).total() == replicas


def test_too_many_ranks_for_a_private_machine_are_refused():
    with pytest.raises(KVMeshError, match="need more than the 4 here"):
        gpus_each(3, 4, ranks=2)
