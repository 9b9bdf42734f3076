"""`kvmesh scale`, `kvmesh doctor` and SIGKILL, in that order, on one fleet with a private Ray."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from testbed.fleets import Fleet, alive, temporary_files, under_load, wait_until

pytestmark = pytest.mark.timeout(600)
OLD, NEW = "replica-0", "replica-1"


@pytest.fixture(scope="module")
def fleet(tiny_model, engine_flags, tmp_path_factory):
    with Fleet(TMPDIR=str(tmp_path_factory.mktemp("temporary"))) as fleet:
        yield fleet.serve(tiny_model, *engine_flags, replicas=1)


@pytest.fixture
def load(fleet, reference, new_prompt):
    prompt = new_prompt(40)
    right = reference.generate(prompt, 2)[0]

    def ask(client):
        assert fleet.complete(prompt, max_tokens=2).tokens == right

    return under_load(ask, clients=1)


def test_a_new_replicas_first_request_for_a_hot_prefix_is_a_hit(fleet, load, reference, new_prompt):
    hot = new_prompt(2050)
    fleet.complete(hot, OLD)
    with load:
        assert "has 2 replica(s)" in fleet.command("scale", 2)
        answer = fleet.complete(hot, NEW)
    assert (answer.record["peer_tokens"], answer.record["source"]) == (2048, OLD)
    assert answer.tokens == reference.generate(hot, 8)[0]


def test_the_doctor_measures_the_links_and_fails_when_nothing_can_share(fleet):
    report = json.loads(fleet.command("doctor", "--json"))
    found = {finding["check"]: finding for finding in report["findings"]}
    assert report["ok"]
    assert found.keys() >= {"redis", "gpu", "model", "links", "speed", "memory"}
    assert found["links"]["found"].startswith("2 by shared memory, measured at")
    assert [(link["replica"], link["error"]) for link in fleet.replicas()[NEW]["links"]] == [
        (OLD, "")
    ]
    fleet.admin("/admin/sharing", {"on": False})
    wait_until(lambda: all(replica["not_sharing"] for replica in fleet.replicas().values()))
    assert "To do: Run `kvmesh sharing on`" in fleet.command("doctor", status=1)
    fleet.admin("/admin/sharing", {"on": True})


def test_scaling_down_drains_first(fleet, load, new_prompt):
    leaving = psutil.Process(fleet.replicas()[NEW]["pid"])
    its_processes = [leaving, *leaving.children(recursive=True)]
    with load, ThreadPoolExecutor(2) as clients:
        running = clients.submit(fleet.complete, new_prompt(20), NEW, max_tokens=600)
        wait_until(lambda: fleet.replicas()[NEW]["running_tokens"] > 100)
        scaling = clients.submit(fleet.admin, "/admin/scale", {"replicas": 1})
        pinned = {"model": "tiny", "prompt": "hi", "max_tokens": 1}, {"x-kvmesh-replica": NEW}
        wait_until(lambda: fleet.call("/v1/completions", *pinned).status == 503)
        assert not running.done()
        assert fleet.admin("/admin/scale", {"replicas": 3}).status == 409
        assert (scaling.result().status, len(running.result().tokens)) == (200, 600)
    assert list(fleet.replicas()) == [OLD]
    wait_until(lambda: not alive(its_processes))


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, None, 10**30])
def test_a_bad_count_is_refused(fleet, count):
    assert fleet.admin("/admin/scale", {"replicas": count}).status == 400


def test_sigkill_leaves_no_process_folder_or_shared_memory(fleet, adapters):
    fleet.load_adapter("sql", adapters[0][0])
    temporary = Path(fleet.environment["TMPDIR"])
    started = fleet.process_tree("serve")
    files = [*temporary_files(started), *temporary.rglob("kvmesh-*")]
    assert all(any(part in str(file) for file in files) for part in ("-redis-", "-adapters-"))
    secrets = {process.environ().get("RAY_AUTH_TOKEN") for process in started} - {None}
    assert secrets
    assert not [p for p in started for s in (*secrets, "redis://:") if s in " ".join(p.cmdline())]
    fleet.processes["serve"].kill()
    wait_until(lambda: not alive(started), 15)
    assert list(filter(os.path.exists, files)) == []
    assert [path for path in temporary.rglob("*") if not path.is_dir()] == []
