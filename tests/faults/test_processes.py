"""The router, Ray and `kvmesh serve` itself fail, and bits flip."""

import asyncio
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvstore.index import Index
from kvstore.rpc import ReplicaCaller
from kvstore.stubs.kvmesh_pb2 import Empty
from testbed.fleets import Fleet, wait_until

REPLICAS = ["replica-0", "replica-1"]


@pytest.fixture(scope="module")
def fleet(tiny_model, flags):
    with Fleet().start_router() as fleet:
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags)
        fleet.wait_ready("ab")
        yield fleet


def test_a_router_drains_on_sigterm_and_its_successor_finds_the_caches(fleet, traffic):
    traffic.ask(fleet, "a", 0)
    with ThreadPoolExecutor(1) as client:
        body = {"model": "tiny", "prompt": "hi", "max_tokens": 300, "ignore_eos": True}
        running = client.submit(fleet.call, "/v1/completions", body)
        wait_until(lambda: any(replica["decoding"] for replica in fleet.replicas().values()))
        fleet.processes["router"].terminate()
    assert running.result().body["usage"]["completion_tokens"] == 300
    assert fleet.processes["router"].wait(30) == 0
    fleet.start("router", "router", "--port", fleet.port)
    fleet.wait_ready("ab")
    answer = traffic.ask(fleet, number=0)
    assert answer.cached == answer.record["predicted_cached_tokens"] == 512


def test_flipped_bits_never_reach_a_peer(fleet, traffic):
    async def host_tier():
        index = Index(fleet.redis.url)
        (card,) = [card for card in await index.members() if card.replica == "a"]
        await index.close()
        caller = ReplicaCaller(card, "")
        async with caller.channel:
            (rank,) = (await caller.stub.Connect(Empty(), metadata=caller.metadata)).ranks
        return rank.block_bytes, next(r for r in rank.regions if r.tier == "host")

    fleet.admin("/admin/purge", {})
    wanted = {"number": 0, "cache_salt": uuid.uuid4().hex}
    traffic.ask(fleet, "a", **wanted)
    fleet.wait_idle()
    size, tier = asyncio.run(host_tier())
    with open(f"/proc/{fleet.replicas()['a']['pid']}/mem", "r+b", buffering=0) as memory:
        for address in range(tier.address + 1003, tier.address + tier.slots * size, size):
            flipped = os.pread(memory.fileno(), 1, address)[0] ^ 0x40
            os.pwrite(memory.fileno(), bytes([flipped]), address)
    with traffic.flowing(fleet):
        assert traffic.ask(fleet, "b", **wanted).cached == 0
        wait_until(lambda: fleet.replicas()["b"]["counters"].get("checksum_failures"))
        assert traffic.ask(fleet, "a", **wanted).record["local_tokens"] == 0
    fleet.wait_idle()


def gone(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def test_a_restarted_replica_warms_up_from_its_peer_and_sigkill_leaves_no_orphan(
    tiny_model, flags, traffic
):
    with Fleet().serve(tiny_model, *flags) as fleet:
        victim = fleet.replicas()["replica-1"]["pid"]
        with traffic.flowing(fleet):
            os.kill(victim, signal.SIGKILL)
            wait_until(
                lambda: fleet.replicas().get("replica-1", {}).get("pid") not in (None, victim), 120
            )
            fleet.wait_ready(REPLICAS)
        salted = {"number": 0, "cache_salt": "warm"}
        traffic.ask(fleet, "replica-0", **salted)
        assert traffic.ask(fleet, "replica-1", **salted).record["peer_tokens"] == 512
        fleet.wait_idle()
        started = fleet.process_tree("serve")
        secrets = [started[-1].environ().get("RAY_AUTH_TOKEN"), "redis://:"]
        assert not [p for p in started for s in secrets if s and s in " ".join(p.cmdline())]
        fleet.processes["serve"].kill()
        wait_until(lambda: gone(started))


def test_serving_goes_on_when_the_ray_head_dies(tiny_model, flags, traffic, wait_sharing):
    with Fleet().serve(tiny_model, *flags) as fleet:
        started = fleet.process_tree("serve")
        (head,) = [process for process in started if process.name() == "gcs_server"]
        with traffic.flowing(fleet):
            head.kill()
            goal = traffic.answered + 40
            wait_until(lambda: traffic.answered > goal)
            wait_sharing(fleet, *REPLICAS)
        fleet.processes["serve"].terminate()
        wait_until(lambda: gone(started), 120)
