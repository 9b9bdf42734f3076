"""What a store says of where a prefix came from, and of what it missed."""

from kvstore.activity import Progress
from kvstore.identity import Scope, owner_of
from testbed.stores import BLOCK, IDENTITY, chain_of, eventually


async def report(node, chain, in_engine=0):
    progress, prefix = Progress("request", len(chain)), await node.store.restore(chain, in_engine)
    with prefix.pinned:
        prefix.note_search(progress, BLOCK)
        prefix.note_load(progress, in_engine, prefix.blocks, BLOCK)
    progress.local_tokens = max(prefix.blocks, in_engine) * BLOCK - progress.peer_tokens
    return progress.report(progress.arrived)


def blocks(tiers):
    return {tier: tokens // BLOCK for tier, tokens in tiers.items()}


async def test_each_block_is_credited_to_the_tier_that_held_it(mesh, listed):
    owner, reader = await mesh.pair(device_blocks=16)
    await owner.compute(chain := chain_of(10))
    await listed(owner, chain, tier="host")
    await reader.compute(chain_of(3))
    found = await report(reader, chain, in_engine=1)
    assert (blocks(found.local_tiers), blocks(found.peer_tiers)) == ({"device": 2}, {"device": 7})
    assert (found.source, found.recomputed_tokens, found.declined_tokens) == ("owner", 0, 0)


async def test_blocks_read_from_disk_are_local(mesh, tmp_path):
    node = await mesh.join("a", disk_blocks=64, disk_dir=str(tmp_path))
    await node.compute(chain := chain_of(10))
    await eventually(lambda: node.store.counters["blocks_to_disk"] == 10)
    node.store.tiers.memory[-1].pool.drop([chain.keys[4]])
    assert blocks((await report(node, chain)).local_tiers) == {"host": 4, "disk": 6}


async def test_what_a_failed_fetch_left_is_told_from_what_was_not_worth_fetching(mesh, listed):
    owner, reader = await mesh.pair()
    await owner.compute(chain := chain_of(10))
    await listed(owner, chain)
    reader.set_prefill_speed(1e-12)
    found = await report(reader, chain)
    assert (found.peer_tokens, found.recomputed_tokens, found.declined_tokens) == (0, 0, 160)
    reader.set_prefill_speed(1.0)
    with owner.store.tiers.pin(chain.keys) as held:
        owner.arenas[0].tiers["host"][held.runs()[0].slots[6], 100] ^= 1
    found = await report(reader, chain)
    assert (found.peer_tokens, found.recomputed_tokens, found.declined_tokens) == (96, 64, 0)


def test_a_trials_salt_stays_in_its_scope():
    scope = Scope(owner_of("tenant", "acme"), 10**19, 10**19)
    salts = [scope.salt("own", mode) for mode in ("shared", "local", "off", "off")]
    assert {Scope.of_salt(salt) for salt in salts} == {scope}
    assert len({IDENTITY.for_request(salt).namespace() for salt in salts}) == 4
    assert max(map(len, salts)) <= 128
