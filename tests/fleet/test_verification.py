"""Workers whose keys are deliberately wrong. The tests build on each other's fleet, in order."""

import pytest

from testbed.faults import ADAPTER_LEFT_OUT, NO_PROBE, WEIGHTS_LEFT_OUT, with_faults
from testbed.fleets import Fleet, wait_until
from testbed.models import save_random_model


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture(scope="module")
def fleet():
    with Fleet().start_router() as fleet:
        yield fleet


@pytest.fixture
def start(fleet, engine_flags, tmp_path):
    def start(name, source, *faults):
        environment = with_faults(fleet.environment, tmp_path / name, WEIGHTS_LEFT_OUT, *faults)
        fleet.start_worker(name, source, *engine_flags, "--verify-share", 1, env=environment)

    return start


def replica(fleet, name):
    try:
        return fleet.replicas().get(name, {})
    except OSError:
        return {}


def wait_for(fleet, name, **wanted):
    wait_until(lambda: replica(fleet, name).items() >= ({"ready": True} | wanted).items(), 120)


def epoch(fleet):
    return fleet.admin("/admin/replicas").body["epoch"]


def test_a_third_replica_outvotes_a_faulty_first(fleet, start, tiny_model, retrained, new_prompt):
    start("faulty", retrained)
    start("second", tiny_model)
    wait_for(fleet, "second", not_sharing="its probe disagrees with faulty")
    wait_for(fleet, "faulty")
    prompt = new_prompt()
    fleet.complete(prompt, "faulty")
    assert fleet.complete(prompt, "second").cached == 0

    start("third", tiny_model, ADAPTER_LEFT_OUT)
    wait_for(fleet, "third", not_sharing=None, peers=1)
    wait_for(fleet, "second", not_sharing=None, peers=1)
    wait_for(fleet, "faulty", not_sharing="its probe disagrees with second, third")
    fleet.complete(prompt := new_prompt(), "second")
    assert [fleet.complete(prompt, name).cached for name in ("third", "faulty")] == [512, 0]
    assert "faulty is not sharing: its probe disagrees" in fleet.command("status")
    fleet.processes["faulty"].terminate()


def test_honest_hits_are_sampled_and_raise_no_alarm(fleet, new_prompt):
    before = epoch(fleet)

    def checked():
        fleet.complete(prompt := new_prompt(), "second")
        fleet.complete(prompt, "second")
        return replica(fleet, "second")["counters"].get("verifications", 0) >= 5

    wait_until(checked, 120)
    assert "verification_mismatches" not in replica(fleet, "second")["counters"]
    assert epoch(fleet) == before


def test_an_adapter_left_out_of_the_key_is_caught_by_a_sample(fleet, adapters, new_prompt):
    for name, (folder, _) in zip("xy", adapters, strict=True):
        fleet.load_adapter(name, folder)
    before = epoch(fleet)

    def caught():
        prompt = new_prompt()
        for model in "xy":
            fleet.complete(prompt, "third", model=model)
        return epoch(fleet) > before

    wait_until(caught, 120)
    wait_until(lambda: "failed verification" in (replica(fleet, "third")["not_sharing"] or ""))
    shown = fleet.command("status")
    assert "third is not sharing: its KV failed verification" in shown
    assert "third has found" in shown
    fleet.wait_idle()
    fleet.admin("/admin/purge", {})
    fleet.command("sharing", "on")
    wait_for(fleet, "third", not_sharing=None)


def test_verify_warns_of_adapters_that_reuse_each_other(fleet):
    fleet.processes["second"].terminate()
    wait_until(lambda: [name for name, r in fleet.replicas().items() if r["ready"]] == ["third"])
    shown = fleet.command("verify", status=1)
    assert "Warning: y reused" in shown
    assert "third was served wrong KV by third: key" in shown


def test_weights_changed_behind_their_digest_stop_their_source(fleet, start, retrained, new_prompt):
    start("changed", retrained, NO_PROBE)
    wait_for(fleet, "changed", peers=1)
    fleet.admin("/admin/sharing", {"on": True})
    wait_for(fleet, "third", peers=1, not_sharing=None)

    def caught():
        fleet.complete(new_prompt(), "third")  # Real work, which pays for a check.
        fleet.complete(prompt := new_prompt(), "changed")
        fleet.complete(prompt, "third")
        return replica(fleet, "changed")["not_sharing"]

    assert "failed verification" in wait_until(caught, 120)
    assert replica(fleet, "third")["not_sharing"] is None
    fleet.complete(prompt := new_prompt(), "changed")
    assert fleet.complete(prompt, "third").cached == 0
