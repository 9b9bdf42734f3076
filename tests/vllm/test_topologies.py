"""Replicas of one Llama that differ in how they are split, or in their dtype."""

import pytest

from testbed.fleets import Fleet

SMALL = ["--kv-cache-memory-bytes", "64M"]
SPLIT = ["--dtype", "float32", "--", *SMALL, "--tensor-parallel-size", 2]
REPLICAS = {
    "split": SPLIT,
    "split-too": SPLIT,
    "whole": ["--dtype", "float32", "--", *SMALL],
    "half": ["--dtype", "bfloat16", "--", *SMALL],
}


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Fleet().start_router() as fleet:
        for name, flags in REPLICAS.items():
            fleet.start_worker(
                name, tiny_model, "--engine", "vllm", "--host-cache", "64MiB", *flags
            )
        fleet.wait_ready(list(REPLICAS))
        yield fleet
        fleet.wait_idle()


def test_two_ranks_share_with_two_ranks(fleet, reference, new_prompt):
    prompt = new_prompt()
    cold, local, peer = (fleet.complete(prompt, name) for name in ("split", "split", "split-too"))
    assert (cold.cached, local.cached, peer.record["peer_tokens"]) == (0, 512, 512)
    assert (peer.tokens, peer.logprobs) == (local.tokens, local.logprobs)
    assert peer.tokens == reference.generate(prompt, 8)[0]


def test_another_topology_or_dtype_misses(fleet, new_prompt):
    prompt = new_prompt()
    assert [fleet.complete(prompt, name).cached for name in ("whole", "split", "half")] == [0, 0, 0]
    replicas = fleet.replicas()
    assert {name: replicas[name]["cache"] for name in REPLICAS} == dict.fromkeys(REPLICAS, "shared")
