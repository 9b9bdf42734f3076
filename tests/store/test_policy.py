"""A store obeys the controller's policy."""

import asyncio

from kvstore.identity import Scope, owner_of
from kvstore.stubs.kvmesh_pb2 import Policy
from testbed.stores import IDENTITY, chain_of, eventually

ACME, GLOBEX = owner_of("tenant", "acme"), owner_of("tenant", "globex")


def chain(owner, blocks=8, adapter="", seed=0, epoch=0):
    return chain_of(blocks, seed, IDENTITY.for_request(Scope(owner, 0, epoch).salt(), adapter))


def slots_with_bytes(node):
    return [int(tier.any(dim=1).sum()) for tier in node.arenas[0].tiers.values()]


async def test_a_purge_zeroes_every_tier_once_readers_have_finished(mesh):
    node = await mesh.join("node", device_blocks=32)
    for owner in (ACME, GLOBEX):
        await node.compute(chain(owner))
    await eventually(lambda: node.pinned() == 0)
    reading = await node.store.restore(chain(ACME))
    erased = node.store.configure(Policy(tenant_epochs={ACME: 1}))
    await asyncio.sleep(0)
    assert await node.reuse(chain(ACME)) == (0, 0)
    assert slots_with_bytes(node) == [16, 16]
    reading.pinned.release()
    await erased
    assert slots_with_bytes(node) == [8, 8]
    assert await node.reuse(chain(GLOBEX)) == (8, 0)


async def test_a_request_that_began_before_a_purge_stores_nothing(mesh):
    node = await mesh.join("node")
    saving = asyncio.create_task(node.compute(chain(ACME)))
    await asyncio.sleep(0)
    await node.store.configure(Policy(tenant_epochs={ACME: 1}))
    await saving
    await node.compute(chain(ACME, seed=1))
    assert slots_with_bytes(node) == [0]
    await node.compute(chain(ACME, epoch=1))
    assert await node.reuse(chain(ACME, epoch=1)) == (8, 0)


async def test_a_policy_that_arrives_late_does_not_undo_a_newer_one(mesh):
    node = await mesh.join("node")
    await node.store.configure(Policy(lineage="one", version=2, tenant_epochs={ACME: 1}))
    await node.store.configure(Policy(lineage="one", version=1))
    await node.compute(chain(ACME))
    assert slots_with_bytes(node) == [0]


async def test_a_replaced_adapters_blocks_are_evicted_first(mesh):
    node = await mesh.join("node", host_blocks=16)
    for adapter in ("", "old"):
        await node.compute(chain(ACME, adapter=adapter))
    await node.reuse(chain(ACME, adapter="old"))
    await node.store.configure(Policy(retired_adapters=["old"]))
    await node.compute(chain(ACME, adapter="new"))
    held = [(await node.reuse(chain(ACME, adapter=adapter)))[0] for adapter in ("", "old", "new")]
    assert held == [8, 0, 8]
