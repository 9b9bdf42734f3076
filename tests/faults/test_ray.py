"""Under `kvmesh serve`, replicas are killed, and last of all Ray's head."""

import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.fleets import Fleet, alive, temporary_files, wait_until

REPLICAS = ["replica-0", "replica-1"]
# Ray's default is 60.
HEADLESS_SECONDS = 15


@pytest.fixture(scope="module")
def fleet(tiny_model, flags):
    with Fleet(RAY_gcs_rpc_server_reconnect_timeout_s=str(HEADLESS_SECONDS)) as fleet:
        yield fleet.serve(tiny_model, *flags)


def wait_restarted(fleet, old):
    wait_until(lambda: fleet.replicas().get(old["id"], old)["pid"] != old["pid"], 180)
    fleet.wait_ready(REPLICAS)


def test_ray_restarts_a_killed_replica_and_it_warms_up_from_its_peer(fleet, traffic):
    victim, wanted = fleet.replicas()["replica-1"], {"number": 0, "cache_salt": uuid.uuid4().hex}
    with traffic.flowing(fleet):
        os.kill(victim["pid"], signal.SIGKILL)
        wait_restarted(fleet, victim)
    traffic.ask(fleet, "replica-0", **wanted)
    assert traffic.ask(fleet, "replica-1", **wanted).record["peer_tokens"] == 512
    fleet.wait_idle()


def test_a_replica_drains_on_sigterm_and_comes_back(fleet):
    victim = fleet.replicas()["replica-1"]
    with ThreadPoolExecutor(1) as client:
        running = client.submit(fleet.complete, "hi", "replica-1", max_tokens=300)
        wait_until(lambda: fleet.replicas()["replica-1"]["decoding"])
        os.kill(victim["pid"], signal.SIGTERM)
    assert len(running.result().tokens) == 300
    wait_restarted(fleet, victim)


def test_serving_goes_on_without_the_head_until_ray_ends_the_workers(fleet, traffic, wait_sharing):
    started = fleet.process_tree("serve")
    files = temporary_files(started)
    (head,) = [process for process in started if process.name() == "gcs_server"]
    with traffic.flowing(fleet):
        head.kill()
        wait_until(lambda: not alive([head]))
        goal = traffic.answered + 20
        wait_until(lambda: traffic.answered > goal)
        wait_sharing(fleet, *REPLICAS)
    assert fleet.processes["serve"].wait(HEADLESS_SECONDS + 90) != 0
    wait_until(lambda: not alive(started), 15)
    assert list(filter(os.path.exists, files)) == []
