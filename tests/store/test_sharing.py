import asyncio
import random
import signal

import grpc
import msgspec
import numpy as np
import pytest
from redis import Redis

from kvstore.index import Index
from kvstore.links import Link
from kvstore.rpc import ReplicaCaller
from kvstore.rules import label_of
from kvstore.stubs.kvmesh_pb2 import Card, Empty, LeaseRequest, Policy
from testbed.stores import IDENTITY, chain_of, eventually


async def lease(owner, keys, seconds=30, secret="", card=None):
    caller = ReplicaCaller(card or owner.store.card, secret)
    async with caller.channel:
        request = LeaseRequest(keys=b"".join(keys), seconds=seconds)
        return await caller.stub.Lease(request, metadata=caller.metadata)


@pytest.mark.parametrize(("device_blocks", "ranks"), [(0, 1), (32, 1), (4, 1), (4, 2)])
async def test_a_peer_gets_the_owners_bytes(mesh, listed, device, device_blocks, ranks):
    owner, reader = await mesh.pair(device=device, device_blocks=device_blocks, ranks=ranks)
    for blocks, expected in ((3, (0, 3)), (20, (3, 17))):
        await owner.compute(chain_of(blocks))
        await listed(owner, chain_of(blocks))
        assert await reader.reuse(chain_of(blocks)) == expected
    assert await reader.reuse(chain_of(30)) == (20, 0)
    assert await reader.reuse(chain_of(20, seed=1)) == (0, 0)
    await eventually(lambda: owner.pinned() == reader.pinned() == 0)


async def test_blocks_pushed_off_the_device_tier_are_served_from_the_host(mesh, listed, device):
    owner, reader = await mesh.pair(device=device, device_blocks=8)
    for seed in range(3):
        await owner.compute(chain_of(8, seed))
        await eventually(lambda: owner.pinned() == 0)
    assert [tier.pool.match(chain_of(8).keys) for tier in owner.store.tiers.all] == [0, 8]
    await listed(owner, chain_of(8))
    assert await reader.reuse(chain_of(8)) == (0, 8)
    assert [tier.pool.match(chain_of(8).keys) for tier in reader.store.tiers.all][0] == 8  # noqa: RUF015


async def test_another_salt_or_identity_misses(mesh, listed):
    owner, reader = await mesh.pair()
    other = msgspec.structs.replace(IDENTITY, weights="retrained")
    stranger = await mesh.join("stranger", identity=other)
    await owner.compute(chain_of(8))
    await listed(owner, chain_of(8))
    assert await stranger.reuse(chain_of(8, identity=other)) == (0, 0)
    assert await reader.reuse(chain_of(8, identity=IDENTITY.for_request("salt"))) == (0, 0)
    assert await reader.reuse(chain_of(8)) == (0, 8)


async def test_blocks_evicted_between_lookup_and_fetch_shorten_the_prefix(mesh, listed):
    owner, reader = await mesh.pair(host_blocks=10)
    await owner.compute(chain_of(10))
    await listed(owner, chain_of(10))
    owner.store.tiers.all[0].pool.on_change = lambda keys, held: None
    await owner.compute(chain_of(4, seed=1))
    await listed(owner, chain_of(10))
    assert await reader.reuse(chain_of(10)) == (0, 6)


async def test_a_corrupt_block_is_refused_and_its_owner_drops_it(mesh, listed):
    owner, reader = await mesh.pair(ranks=2)
    await owner.compute(chain := chain_of(10))
    await listed(owner, chain)
    with owner.store.tiers.pin(chain.keys) as held:
        owner.arenas[1].tiers["host"][held.runs()[0].slots[6], 100] ^= 1
    assert await reader.reuse(chain) == (0, 6)
    assert reader.store.counters["checksum_failures"] == 1
    await listed(owner, chain, 6)


async def test_a_failed_holder_gives_way_to_the_next(mesh, listed):
    longest, reader = await mesh.pair()
    second = await mesh.join("second")
    await eventually(lambda: len(reader.store.peers) == 2)
    for node, blocks in ((longest, 12), (second, 8)):
        await node.compute(chain_of(blocks))
        await listed(node, chain_of(blocks))
    await longest.store._server.stop(None)
    assert await reader.reuse(chain_of(12)) == (0, 8)
    assert reader.store.counters["fetch_failures"] == 1


async def test_a_restarted_worker_gets_no_credit_for_its_old_blocks(mesh, listed, index):
    old, reader = await mesh.pair()
    await old.compute(chain := chain_of(8))
    await listed(old, chain)
    # As after a crash, its entries stay in Redis.
    old.store._index.available, old.store._index.withdraw = False, lambda card: asyncio.sleep(0)
    await old.close()
    new = await mesh.join("owner", grpc_port=int(old.store.card.address.rpartition(":")[2]))
    held = await index.lookup(chain.keys, [old.store.card, new.store.card])
    assert held == {old.store.card.incarnation: 8, new.store.card.incarnation: 0}
    with pytest.raises(grpc.aio.AioRpcError, match="incarnation has ended"):
        await lease(new, chain.keys, card=old.store.card)
    assert await reader.reuse(chain) == (0, 0)
    await new.compute(chain)
    await listed(new, chain)
    await eventually(lambda: len(reader.store.peers) == 1)
    assert await reader.reuse(chain) == (0, 8)


async def test_leased_blocks_stay_until_the_lease_expires(mesh):
    owner = await mesh.join("owner", host_blocks=4)
    await owner.compute(chain_of(4))
    assert (await lease(owner, chain_of(4).keys, seconds=0.5)).lease
    await owner.compute(chain_of(4, seed=1))
    assert await owner.reuse(chain_of(4)) == (4, 0)
    await eventually(lambda: owner.pinned() == 0)
    await owner.compute(chain_of(4, seed=1))
    assert await owner.reuse(chain_of(4, seed=1)) == (4, 0)


async def test_a_prefix_that_is_leased_again_and_again_keeps_no_other_lease_alive(mesh):
    owner = await mesh.join("owner")
    first, later = chain_of(4), chain_of(3, seed=1)
    for chain, seconds in ((first, 30), (later, 0.1), (first, 30)):
        await owner.compute(chain)
        await lease(owner, chain.keys, seconds)
    await eventually(lambda: owner.pinned() == 4)


async def test_small_blocks_travel_in_large_descriptors_after_much_eviction(mesh, listed):
    owner, reader = await mesh.pair(host_blocks=400)
    lengths = random.Random(0)
    for seed in range(1, 100):
        await (owner, reader)[seed % 2].compute(chain_of(lengths.randrange(20, 120), seed))
    await owner.compute(chain := chain_of(120))
    await listed(owner, chain)
    transport, runs = reader.arenas[0]._transport, []
    describe = transport._descriptors
    transport._descriptors = lambda *given: runs.append(given[2]) or describe(*given)
    assert await reader.reuse(chain) == (0, 120)
    assert np.concatenate(runs).mean() > 4


async def test_a_read_that_outlasts_its_lease_is_discarded_and_set_aside(mesh, listed):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(8))
    await listed(owner, chain)
    thaw = hold_reads(reader)
    assert await reader.reuse(chain) == (0, 0)
    assert reader.pinned() == reader.store.status().set_aside == 8
    thaw.set()
    await eventually(lambda: reader.pinned() == 0 and len(reader.store.peers))
    assert await reader.reuse(chain) == (0, 8)


async def test_cancelling_a_fetch_at_any_point_leaks_nothing(mesh, listed):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(40))
    await listed(owner, chain)
    for delay in range(12):
        task = asyncio.create_task(reader.store.restore(chain))
        await asyncio.sleep(delay * 0.0003)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result().pinned.release()
        reader.store.tiers.drop(chain.keys[:1])
    await eventually(lambda: owner.pinned() == reader.pinned() == 0)
    assert await reader.reuse(chain) == (0, 40)


async def test_concurrent_requests_fetch_once(mesh, listed):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(20))
    await listed(owner, chain)
    prefixes = await asyncio.gather(*(reader.store.restore(chain) for _ in range(5)))
    assert [prefix.blocks for prefix in prefixes] == [20] * 5
    assert owner.store.counters["blocks_lent"] == 20


async def test_a_prompt_larger_than_the_pool_reuses_what_fits(mesh, listed):
    owner, reader = await mesh.join("owner"), await mesh.join("reader", host_blocks=8)
    await eventually(lambda: len(owner.store.peers))
    await owner.compute(chain := chain_of(100))
    await listed(owner, chain, 64)
    assert await reader.reuse(chain) == (0, 8)
    assert await reader.reuse(chain) == (8, 0)


async def test_nothing_is_fetched_that_is_quicker_to_compute(mesh, listed):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(8))
    await listed(owner, chain)
    reader.set_prefill_speed(1e-9)
    assert await reader.reuse(chain) == (0, 0)
    reader.set_prefill_speed(1.0)
    assert await reader.reuse(chain) == (0, 8)


async def test_owners_publish_again_after_redis_is_flushed(mesh, listed, redis):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(8))
    await listed(owner, chain)
    with Redis.from_url(redis.url) as client:
        client.flushall()
    await listed(owner, chain)
    await eventually(lambda: len(reader.store.peers))
    assert await reader.reuse(chain) == (0, 8)


async def test_a_frozen_redis_costs_peer_hits_only_until_it_thaws(mesh, listed, redis):
    owner, reader = await mesh.pair(host_blocks=8)
    await owner.compute(evicted := chain_of(8, seed=1))
    await listed(owner, evicted)
    redis.process.send_signal(signal.SIGSTOP)
    await owner.compute(chain := chain_of(8))
    assert (await owner.reuse(chain), await reader.reuse(chain)) == ((8, 0), (0, 0))
    redis.process.send_signal(signal.SIGCONT)
    await listed(owner, chain)
    await listed(owner, evicted, 0)
    await eventually(lambda: reader.store._index.available)
    assert await reader.reuse(chain) == (0, 8)


async def test_a_lookup_finds_each_holders_length(index):
    keys, lengths = chain_of(40).keys, random.Random(0).choices([0, 1, 2, 17, 18, 39, 40], k=80)
    cards = [Card(incarnation=str(number), tiers=["host"]) for number in range(len(lengths))]
    for card, length in zip(cards, lengths, strict=True):
        await index.update(card, "host", 1, dict.fromkeys(keys[:length], True), fresh=True)
    assert list((await index.lookup(keys, cards)).values()) == lengths


async def test_memory_is_described_only_to_holders_of_the_secret(mesh, redis):
    owner = await mesh.join("owner", secret="right")
    caller = ReplicaCaller(owner.store.card, "wrong")
    async with caller.channel:
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await caller.stub.Connect(Empty(), metadata=caller.metadata)
    assert not (await lease(owner, chain_of(1).keys, secret="right")).spans


@pytest.mark.parametrize("corrupt", [None, 17])
async def test_pieces_reach_the_engine_while_later_ones_travel(
    mesh, listed, monkeypatch, device, corrupt
):
    monkeypatch.setattr("kvstore.reads._PIECE_BYTES", 3 * 4096)
    monkeypatch.setattr("kvstore.arena._SPLIT_BYTES", 1)
    owner, reader = await mesh.pair(device=device)
    await owner.compute(chain := chain_of(30))
    await reader.compute(chain_of(2))
    await listed(owner, chain)
    if corrupt:
        with owner.store.tiers.pin(chain.keys) as held:
            owner.arenas[0].tiers["host"][held.runs()[0].slots[corrupt], 0] ^= 1
    jobs, run = [], reader.arenas[0].run
    reader.arenas[0].run = lambda job: jobs.append(job.WhichOneof("kind")) or run(job)
    assert await reader.reuse(chain, early=True) == (2, (corrupt or 30) - 2)
    assert "read" in jobs[jobs.index("copy") :]
    await eventually(lambda: owner.pinned() == reader.pinned() == 0)


async def test_a_hit_in_the_host_tier_goes_back_up_to_the_device(mesh, device):
    node = await mesh.join("node", device=device, device_blocks=8)
    for seed in range(2):
        await node.compute(chain_of(8, seed))
        await eventually(lambda: node.pinned() == 0)
    fastest = node.store.tiers.all[0].pool
    assert fastest.match(chain_of(8).keys) == 0
    assert await node.reuse(chain_of(8)) == (8, 0)
    await eventually(lambda: fastest.match(chain_of(8).keys) == 8)
    assert await node.reuse(chain_of(8)) == (8, 0)


async def test_a_link_that_has_become_slower_than_prefill_is_left_alone(mesh, listed):
    owner, reader = await mesh.pair()
    for seed in range(2):
        await owner.compute(chain_of(8, seed))
        await listed(owner, chain_of(8, seed))
    reader.slow_down_reads(0.15)
    (peer,) = reader.store.peers.usable()
    peer.link = Link()
    assert await reader.reuse(chain_of(8)) == (0, 8)
    await peer.connecting
    reader.set_prefill_speed(0.0005)
    assert await reader.reuse(chain_of(8, seed=1)) == (0, 0)
    assert reader.store.counters["fetches_declined"] == 1


@pytest.mark.parametrize(("allowed", "found"), [("all", "shared memory"), ("tcp", "tcp")])
async def test_a_fallback_to_tcp_is_reported(mesh, monkeypatch, allowed, found):
    monkeypatch.setenv("UCX_TLS", allowed)
    _, reader = await mesh.pair(block_bytes=1 << 16)
    status = reader.store.status()
    assert status.transports == {found: 1}
    assert ("from owner by TCP" in status.slow_transport) == (found == "tcp")


async def test_a_slow_answer_is_not_an_outage_and_a_lost_script_is_not_a_miss(index, redis):
    keys, cards = chain_of(4).keys, [Card(incarnation="a", tiers=["host"])]
    await index.update(cards[0], "host", 1, dict.fromkeys(keys, True), fresh=True)

    async def answers():
        await index.members()
        return await index.lookup(keys, cards) == {"a": 4}

    redis.process.send_signal(signal.SIGSTOP)
    hasty = Index(redis.url, patience=0.001)
    assert (await hasty.lookup(keys, cards), hasty.available) == ({}, True)
    await hasty.close()
    redis.process.send_signal(signal.SIGCONT)
    await eventually(answers)
    with Redis.from_url(redis.url) as client:
        client.script_flush()
    await eventually(answers)
    found = await asyncio.gather(*(index.lookup(keys[n:], cards) for n in range(4)))
    assert [held["a"] for held in found] == [4, 3, 2, 1]
    redis.process.send_signal(signal.SIGSTOP)
    await index.lookup(keys, cards)
    await eventually(lambda: not index.available)


def hold_reads(node, most=0):
    """Reads of more than `most` blocks end only once the event that this returns is set."""
    thaw, run = asyncio.Event(), node.arenas[0].run

    async def held(job):
        outcome = await run(job)
        await (thaw.wait() if len(job.read.source.slots) > 8 * most else asyncio.sleep(0))
        return outcome

    node.arenas[0].run = held
    return thaw


async def test_a_fetch_under_way_at_a_purge_leaves_nothing(mesh, listed):
    owner, reader = await mesh.pair()
    await reader.store.configure(Policy(lineage="a", version=1, fleet_epoch=1))
    await owner.compute(chain := chain_of(8, identity=IDENTITY.for_request("a gateway's salt")))
    await listed(owner, chain)
    thaw, fetch = hold_reads(reader), asyncio.create_task(reader.reuse(chain))
    await eventually(lambda: owner.pinned())
    await reader.store.configure(Policy(lineage="a", version=2, fleet_epoch=2))
    thaw.set()
    assert await fetch == (0, 0)
    assert not reader.arenas[0].tiers["host"].any()


async def test_a_trial_read_leaves_none_of_the_peers_bytes(mesh):
    await (await mesh.join("owner")).compute(chain_of(8))
    reader = await mesh.join("reader")
    assert len(reader.store.peers) == 1
    assert not reader.arenas[0].tiers["host"].any()


async def test_a_short_prompt_does_not_wait_for_a_long_fetch(mesh, listed):
    owner, reader = await mesh.pair()
    reader.set_prefill_speed(0.005)
    await owner.compute(chain := chain_of(40))
    await listed(owner, chain)
    thaw, long = hold_reads(reader, most=2), asyncio.create_task(reader.store.restore(chain))
    await eventually(lambda: owner.pinned())
    await reader.reuse(chain_of(2))
    assert not long.done()
    thaw.set()
    assert (await long).blocks == 40


async def test_what_a_device_tier_has_no_room_for_goes_to_the_host(mesh, listed):
    owner, reader = await mesh.pair(device_blocks=16)
    for node in (owner, reader):
        node.store.tiers.all[0].pool.quotas = {label_of(IDENTITY).owner: 5}
    await owner.compute(chain := chain_of(12))
    await listed(owner, chain)
    assert await reader.reuse(chain, early=True) == (0, 12)


async def test_blocks_survive_staging_between_the_engine_and_the_host(mesh, listed):
    owner, reader = await mesh.pair()
    for arena in (*owner.arenas, *reader.arenas):
        arena.copies_as_gpu, arena._chunk = True, 3
    host = reader.store.tiers.all[0].pool
    host.release(host.reserve(64)[np.arange(64) % 3 > 0])
    await owner.compute(chain := chain_of(10))
    await listed(owner, chain)
    assert await reader.reuse(chain) == (0, 10)
