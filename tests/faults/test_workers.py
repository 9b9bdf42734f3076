"""Workers and engines that die, freeze or are told to stop, with KV moving over TCP."""

import http.client
import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.faults import signal_at_read, with_faults
from testbed.fleets import Fleet, wait_until


@pytest.fixture(scope="module")
def trigger(tmp_path_factory):
    return tmp_path_factory.mktemp("trigger") / "armed"


@pytest.fixture(scope="module")
def running(tiny_model, flags, trigger):
    with Fleet(UCX_TLS="tcp").start_router() as fleet:
        reader = with_faults(fleet.environment, trigger.with_name("site"), signal_at_read(trigger))
        fleet.start_worker("b", tiny_model, *flags, env=reader)
        yield fleet


@pytest.fixture
def fleet(running, tiny_model, flags, wait_sharing):
    """Replica a is the victim. It is started again if the last test ended it."""
    if "a" not in running.processes or running.processes["a"].poll() is not None:
        running.start_worker("a", tiny_model, *flags)
    running.wait_ready("ab")
    wait_sharing(running)
    yield running
    running.wait_idle()
    for replica in running.replicas().values():
        blocks = replica["blocks"]
        if replica["ready"]:
            assert (blocks["free"] + blocks["cached"], replica["set_aside"]) == (
                blocks["capacity"],
                0,
            )


def start_stream(fleet, max_tokens):
    body = {"model": "tiny", "prompt": "hi", "max_tokens": max_tokens, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port, timeout=120)
    connection.request(
        "POST", "/v1/completions", json.dumps(body | {"stream": True}), {"x-kvmesh-replica": "a"}
    )
    return connection.getresponse()


def last_event(stream):
    with stream:
        return stream.read().decode().strip().rpartition("data: ")[2]


@pytest.mark.parametrize("when", ["before", "during", "after"])
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_an_owner_that_fails_around_a_transfer_costs_only_time(
    fleet, traffic, trigger, wait_sharing, fault, when
):
    wanted = {"number": 0, "cache_salt": uuid.uuid4().hex}
    traffic.ask(fleet, "a", **wanted)
    fleet.wait_idle()
    if when == "before":
        fleet.signal("a", fault)
    else:
        pids = " ".join(str(process.pid) for process in fleet.process_tree("a"))
        trigger.write_text(f"{when} {fault.value} {pids}")
    with ThreadPoolExecutor(1) as client:
        fetching = client.submit(traffic.ask, fleet, "b", **wanted)
        wait_until(lambda: not trigger.exists())
        with traffic.flowing(fleet):
            assert fetching.result().cached == (512 if when == "after" else 0)
            wait_until(lambda: not fleet.replicas().get("a", {}).get("ready"))
            if fault == signal.SIGKILL:
                fleet.processes["a"].wait()
                return
            assert bool(fleet.replicas()["b"]["set_aside"]) == (when == "during")
            # Its write lands only now, after the reader has reused every slot that it could.
            fleet.signal("a", signal.SIGCONT)
            fleet.wait_ready("ab")
            for number in range(len(traffic.prompts)):
                traffic.ask(fleet, "b", number)
    wait_sharing(fleet)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_failed_engine_ends_its_streams_with_an_error(fleet, traffic, fault):
    engine = fleet.process_tree("a")
    engine = engine[1:] or engine  # The built-in engine is the worker's own process.
    with traffic.flowing(fleet):
        stream = start_stream(fleet, 8000)
        for process in engine:
            process.send_signal(fault)
        assert "failed in mid-answer" in json.loads(last_event(stream))["error"]["message"]
        if fault == signal.SIGKILL:
            assert fleet.processes["a"].wait(60) != 0
        else:
            fleet.signal("a", signal.SIGCONT)
            fleet.wait_ready("ab")


def test_sigterm_lets_running_answers_finish(fleet, traffic):
    with traffic.flowing(fleet):
        stream = start_stream(fleet, 150)
        fleet.processes["a"].terminate()
        assert last_event(stream) == "[DONE]"
        assert fleet.processes["a"].wait(60) == 0
