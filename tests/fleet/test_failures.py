"""The cache is an optimisation: losing a part of it costs time and nothing else."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.fleets import Fleet, wait_until


@pytest.fixture(scope="module")
def flags(pytestconfig):
    engine = pytestconfig.getoption("engine")
    return ["--engine", engine, "--dtype", "float32", "--host-cache", "256MiB"]


@pytest.fixture(scope="module")
def fleet(tiny_model, flags):
    with Fleet().start_router() as fleet:
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags)
        fleet.wait_ready("ab")
        yield fleet


def test_with_the_owner_frozen_the_request_is_computed(fleet, reference, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a")
    fleet.wait_idle()
    owner = fleet.process_tree("a")
    for process in owner:
        process.suspend()
    answer = fleet.complete(prompt, "b")
    for process in owner:
        process.resume()
    assert (answer.cached, answer.tokens) == (0, reference.generate(prompt, 8)[0])
    wait_until(lambda: fleet.replicas()["b"]["counters"].get("fetch_failures"))
    fleet.wait_ready("ab")


def test_a_killed_owner_costs_a_recompute_and_comes_back_empty(
    fleet, reference, new_prompt, tiny_model, flags
):
    prompt, lost, running = new_prompt(), new_prompt(), new_prompt(3000)
    for warm in (prompt, lost, running[:2000]):
        fleet.complete(warm, "a")
    with ThreadPoolExecutor(2) as clients:
        clients.submit(fleet.complete, new_prompt(8000), "b")
        wait_until(lambda: fleet.replicas()["b"]["prefilling"])
        interrupted = clients.submit(fleet.complete, running, max_tokens=200)
        wait_until(lambda: fleet.replicas()["a"]["decoding"])
        for process in fleet.process_tree("a"):
            process.kill()
    assert (interrupted.result().record["replica"], interrupted.result().record["attempts"]) == (
        "b",
        2,
    )
    assert interrupted.result().tokens[:8] == reference.generate(running, 8)[0]
    answer = fleet.complete(prompt)
    assert (answer.cached, answer.tokens) == (0, reference.generate(prompt, 8)[0])

    fleet.start_worker("a", tiny_model, *flags)
    fleet.wait_ready("ab")
    again = fleet.complete(lost, "a")
    assert (again.cached, again.record["predicted_cached_tokens"]) == (0, 0)
    assert fleet.complete(prompt, "a").record["peer_tokens"] == 512
    fleet.wait_idle()


@pytest.mark.parametrize("stop", [signal.SIGSTOP, signal.SIGKILL])
def test_with_redis_stopped_local_caches_serve(fleet, reference, new_prompt, stop):
    prompt, kept = new_prompt(), new_prompt(2050)
    fleet.complete(prompt, "a")
    fleet.complete(kept, "b")
    fleet.redis.process.send_signal(stop)
    computed = fleet.complete(prompt, "b")
    assert (computed.cached, computed.tokens) == (0, reference.generate(prompt, 8)[0])
    remembered = fleet.complete(kept)
    assert (remembered.record["replica"], remembered.cached) == ("b", 2048)
    assert fleet.call("/health").status == 200
    fleet.redis.process.send_signal(signal.SIGCONT)
