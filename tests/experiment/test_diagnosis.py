"""Each diagnosis, from a workload and simulated hardware that are built to cause it."""

import pytest

from testbed.workloads import chats, conversations, repeats

HOT = repeats(documents=2, rounds=20, blocks=15, apart_ms=1000)
SMALL_CACHES = {"engine_tokens": 9000, "host_tokens": 0}


def found(figures):
    return figures["diagnosis"]["finding"], figures["diagnosis"]["cause"]


def test_a_cache_that_works_is_said_to(simulated):
    figures = simulated(HOT)
    assert found(figures) == ("helped", None)
    off, cold, warm, local = figures["arms"].values()
    assert [arm["request_hit_rate"] for arm in (off, cold, warm, local)] == [0, 28 / 30, 1, 1]
    assert [arm["warm_up"]["requests"] for arm in (off, cold, warm, local)] == [0, 0, 10, 10]
    assert 1 < cold["against_off"]["value"] < warm["against_off"]["low"]
    assert warm["work_saved"] < warm["token_reuse"] == 15 / 16


def test_a_high_hit_rate_that_saves_nothing_is_little_reuse(simulated):
    lines = repeats(documents=40, rounds=1, blocks=15, apart_ms=1000)
    figures = simulated([line | {"hash_ids": [0, *line["hash_ids"][1:]]} for line in lines])
    assert figures["arms"]["warm"]["request_hit_rate"] > 0.9
    assert found(figures) == ("little_reuse", "traffic")
    (reason,) = figures["no_benefit"]["by_reason"]
    assert (reason["name"], reason["requests"]) == ("most of its prompt was new", 30)


def test_a_timestamp_at_the_top_is_blamed_on_the_template(simulated):
    figures = simulated(chats(20, 1000, 400, stamp_first=True))
    assert found(figures) == ("little_reuse", "templates")
    assert "lines 1 and " in figures["diagnosis"]["advice"]
    assert found(simulated(chats(20, 1000, 400, stamp_first=False))) == ("helped", None)


def test_eviction_is_blamed_on_capacity(simulated):
    lines = repeats(documents=10, rounds=4, blocks=15, apart_ms=1000)
    figures = simulated(lines, **SMALL_CACHES)
    assert found(figures) == ("little_reuse", "capacity")
    assert figures["no_benefit"]["by_reason"][0]["name"] == "its prefix had been evicted"
    assert found(simulated(lines)) == ("helped", None)


def test_fetches_that_the_cost_model_declines_are_named(simulated):
    # Each document is asked for twice in a row, and round robin parts the two.
    lines = repeats(documents=20, rounds=2, blocks=15, apart_ms=0)
    lines = [line | {"timestamp": n % 20 * 2000 + n // 20 * 1000} for n, line in enumerate(lines)]
    over = {"policy": "round-robin", "replicas": 40}
    slow = simulated(lines, "--baselines-share", "--link", "1GB", **over)
    assert found(slow) == ("same_prefill", "not_fetched")
    quick = simulated(lines, "--baselines-share", **over)
    assert found(quick)[0] == "helped"
    assert quick["arms"]["local"]["token_reuse"] == 0 < quick["arms"]["warm"]["token_reuse"]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"overhead": 0.5, "a": 1e-6, "b": 0, "step_tokens": 8192}, ("same_prefill", "cost_model")),
        ({"engine_cache": False, "load": 29e-6}, ("same_ttft", "transfer")),
        ({"a": 1e-8, "b": 0, "min_step": 0, "kv_read": 0}, ("same_ttft", "routing")),
        ({"handling": 2.0}, ("same_ttft", "buffering")),
    ],
)
def test_hardware_that_wastes_a_hit_is_named(simulated, profile, expected):
    assert found(simulated(HOT, **profile)) == expected


def test_waiting_for_long_answers_is_blamed_on_the_queue(simulated):
    lines = repeats(documents=4, rounds=10, blocks=15, apart_ms=1000, answer_tokens=2000)
    assert found(simulated(lines, replicas=1, engine_tokens=11000)) == ("same_ttft", "queue")


def test_a_rule_that_piles_a_hot_prefix_on_one_replica_is_named(simulated):
    lines = repeats(documents=1, rounds=40, blocks=15, apart_ms=1000, answer_tokens=1000)
    figures = simulated(lines, policy="sglang", replicas=8, engine_tokens=11000)
    assert found(figures) == ("same_ttft", "imbalance")


def test_a_gain_that_rests_on_one_request_is_not_claimed(simulated):
    lines = repeats(documents=7, rounds=2, blocks=15, apart_ms=1000)[:8]
    lines[3:7] = [
        line | {"input_length": 512, "hash_ids": [-100 - n]} for n, line in enumerate(lines[3:7])
    ]
    assert found(simulated(lines)) == ("unclear", None)


@pytest.mark.parametrize("policy", ["kvmesh", "dynamo"])
def test_the_parts_of_a_simulated_ttft_add_up(simulated, policy):
    lines = conversations(100, 10, tenants=3, adapters=12, think_seconds=2)
    figures = simulated(lines, policy=policy, engine_tokens=100_000, host_tokens=150_000)
    assert figures["arms"]["off"]["token_reuse"] == 0
    assert min(figures["arms"]["warm"]["parts_ms"][part] for part in ("queue", "transfer")) > 0
    for samples in figures["samples"].values():
        for sample in samples:
            assert min(sample["parts_ms"].values()) >= 0
            assert sum(sample["parts_ms"].values()) == pytest.approx(sample["ttft_ms"])
