import numpy as np
import pytest

from kvmesh.experiment import statistics
from kvmesh.experiment.samples import Arm, Parts, Run, Sample
from kvmesh.experiment.summary import summarise
from kvmesh.experiment.workload import Workload
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel


def answered(number, ms, tokens=1000, reused=0):
    parts = Parts(0, 0, 0, ms, 0)
    return Sample(
        number=number, sent=number, ttft_ms=ms, parts_ms=parts, tokens=tokens, local_tokens=reused
    )


def figures_of(**arms):
    requests = [Request(s.sent, s.tokens, 1, []) for s in next(iter(arms.values()))]
    run = Run(Workload("made up", requests, 16), "no fleet", 1, CostModel(1, 1 / 1024), 60)
    run.arms = [Arm(name, samples) for name, samples in arms.items()]
    return summarise(run)


def test_the_three_rates_can_differ_a_hundredfold():
    samples = [answered(n, 1, *((128, 16) if n < 90 else (8192, 0))) for n in range(100)]
    figures = figures_of(warm=samples)
    rates = [figures["arms"]["warm"][r] for r in ("request_hit_rate", "token_reuse", "work_saved")]
    assert rates == pytest.approx([0.9, 0.0154, 0.00344], rel=2e-3)
    assert figures["diagnosis"]["finding"] == "incomplete"


def test_an_arm_cannot_look_quick_by_failing_its_slow_requests():
    off = [answered(n, 1000 if n % 4 else 5000) for n in range(40)]
    warm = [
        answered(n, 10, reused=992) if n % 4 else Sample(number=n, sent=n, tokens=1000, error="No.")
        for n in range(40)
    ]
    figures = figures_of(off=off, warm=warm)
    arm = figures["arms"]["warm"]
    assert (arm["failed"], arm["request_hit_rate"], arm["curve"][-1][1]) == (10, 0.75, 0.75)
    assert arm["ttft_ms"]["p90"]["value"] == 60_000
    assert arm["against_off"]["high"] < 1
    assert figures["diagnosis"]["finding"] == "failures"
    assert figures["no_benefit"]["by_reason"][0]["name"] == "it failed"


def test_a_few_failures_that_cancel_the_gain_are_the_finding():
    off = [answered(n, 100) for n in range(100)]
    warm = [answered(n, 10, reused=992) for n in range(99)]
    warm.append(Sample(number=99, sent=99, tokens=1000, error="No."))
    assert figures_of(off=off, warm=warm)["diagnosis"]["finding"] == "failures"


def test_requests_with_no_record_are_neither_failures_nor_misses():
    samples = [Sample(number=n, sent=n, tokens=9, ttft_ms=5) for n in range(3)]
    figures = figures_of(off=samples, warm=samples)
    assert (figures["diagnosis"]["finding"], figures["by_outcome"]) == ("incomplete", [])


def test_a_warm_arm_that_was_cut_short_leaves_the_verdict_to_the_cold_one():
    off = [answered(n, 1000) for n in range(20)]
    cold = [answered(n, 100, reused=900) for n in range(20)]
    figures = figures_of(off=off, cold=cold, warm=cold[:2])
    assert (figures["subject"], figures["diagnosis"]["finding"]) == ("cold", "helped")


def test_a_gain_with_no_reuse_is_not_put_down_to_the_cache():
    off, warm = ([answered(n, ms + n) for n in range(20)] for ms in (1000, 500))
    figures = figures_of(off=off, warm=warm)
    assert figures["diagnosis"]["finding"] == "little_reuse"
    assert "changed between the arms" in figures["notes"][0]
    assert figures_of(off=off, warm=off)["notes"] == []


def test_intervals_cover_the_truth_though_neighbours_are_alike():
    random, covered = np.random.default_rng(0), 0
    for _ in range(60):
        times = np.repeat(random.exponential(size=200), 2)
        _, low, high = statistics.mean(times)
        covered += low < 1 < high
    assert 53 <= covered < 60


def test_a_percentile_beyond_the_samples_has_no_upper_bound():
    assert statistics.percentile(range(101), 90).value == 90
    assert statistics.percentile(range(101), 90).high > 90
    assert statistics.percentile(range(101), 99).high is None
