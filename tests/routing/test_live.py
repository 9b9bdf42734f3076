"""The router's decisions on a real fleet."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.fleets import Fleet, run_kvmesh
from testbed.models import random_prompt
from testbed.workloads import conversations, write_lines

MAX_HELD = 12


@pytest.fixture(scope="module")
def fleet(tiny_model, pytestconfig):
    flags = ["--engine", pytestconfig.getoption("engine"), "--dtype", "float32"]
    with Fleet().start_router("--max-held", MAX_HELD) as fleet:
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags, "--host-cache", "256MiB")
        fleet.wait_ready("ab")
        yield fleet


def at_once(send, prompts):
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(send, prompts))


def test_a_burst_on_a_new_prefix_computes_it_once_and_then_uses_both_replicas(fleet):
    document = random_prompt(3072, "document")
    prompts = [document + random_prompt(200, f"question {n}") for n in range(MAX_HELD)]
    answers = at_once(fleet.complete, prompts)
    assert sorted(answer.cached for answer in answers) == [0] + [3072] * (MAX_HELD - 1)
    assert {answer.record["replica"] for answer in answers} == {"a", "b"}


def test_past_a_bounded_queue_the_answer_is_429_and_the_rest_are_served(fleet):
    def send(prompt):
        return fleet.call("/v1/completions", {"model": "tiny", "prompt": prompt, "max_tokens": 1})

    replies = at_once(send, [random_prompt(1500, f"flood {n}") for n in range(4 * MAX_HELD)])
    refused = [reply for reply in replies if reply.status == 429]
    assert refused and all(int(reply.headers["Retry-After"]) >= 1 for reply in refused)
    assert sum(reply.status == 200 for reply in replies) == len(replies) - len(refused) > MAX_HELD
    fleet.wait_idle()
    assert send([5, 6, 7]).status == 200


def test_a_live_fleets_profile_can_be_simulated(fleet, tmp_path):
    trace = write_lines(tmp_path / "trace.jsonl", conversations(3, 10, first_blocks=2, longest=6))
    done = run_kvmesh("simulate", trace, "--profile", fleet.url, "--policy", "kvmesh", "--json")
    result = json.loads(done.stdout)
    assert result["setup"]["profile"]["name"] == "tiny on cpu, measured"
    assert result["policies"]["kvmesh"]["ttft_ms"]["mean"] > 0
