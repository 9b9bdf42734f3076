"""The router restarts, and bits flip."""

import asyncio
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore.index import Index
from kvstore.rpc import ReplicaCaller
from kvstore.stubs.kvmesh_pb2 import Empty
from testbed.fleets import Fleet, wait_until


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
