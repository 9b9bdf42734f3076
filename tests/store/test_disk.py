import asyncio
import os
import random
import resource
import shutil
import stat
from functools import partial

import msgspec
import pytest

from kvstore.errors import KVMeshError
from kvstore.identity import Scope, owner_of
from kvstore.stubs.kvmesh_pb2 import Policy
from testbed.stores import IDENTITY, chain_of, eventually

ACME, OTHER = owner_of("tenant", "acme"), owner_of("tenant", "other")
POLICY = Policy(lineage="a", version=1, fleet_epoch=5)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def start(mesh, folder):
    return partial(mesh.join, disk_dir=str(folder), disk_blocks=32, host_blocks=16)


def chain_for(owner, blocks=8, seed=0):
    return chain_of(blocks, seed, IDENTITY.for_request(Scope(owner, 5).salt()))


def amended(**fields):
    return Policy(**{"lineage": "a", "version": 2, "fleet_epoch": 5} | fields)


async def write(node, *chains):
    for chain in chains:
        await node.compute(chain)
        await eventually(lambda: node.pinned() == 0)
        await node.store.disk.flush()


def in_files(folder, node, chain):
    """How many of the chain's blocks can be found, by their bytes or by their keys."""
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return sum(
        key in content or node.content(key, 0).numpy().tobytes()[:64] in content
        for key in chain.keys
    )


@pytest.mark.parametrize(("device_blocks", "ranks"), [(0, 1), (16, 2)])
async def test_a_restarted_replica_is_warm(start, folder, device, device_blocks, ranks):
    options = {"device": device, "device_blocks": device_blocks, "ranks": ranks}
    node = await start("a", **options)
    branch = chain_of(4)
    branch.extend([7] * 64)
    await write(node, chain_of(3), chain_of(10), branch)
    await node.close()
    node = await start("a", **options)
    assert await node.reuse(chain_of(12), early=True) == (10, 0)
    assert await node.reuse(branch) == (8, 0)
    assert await node.reuse(chain_of(10, seed=1)) == (0, 0)
    assert node.store.counters["blocks_from_disk"] == 14
    node.store.disk.tier.pool.check()
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_a_peer_fetches_what_is_only_on_disk(mesh, start, listed):
    owner, reader = await start("owner"), await mesh.join("reader")
    await eventually(lambda: len(reader.store.peers))
    await write(owner, chain := chain_of(12), chain_of(16, seed=1))
    await reader.compute(chain_of(3))
    assert owner.store.tiers.in_memory(chain.keys) == 0
    await listed(owner, chain, tier="disk")
    await listed(owner, chain, 0, tier="host")
    assert await reader.reuse(chain) == (3, 9)
    await eventually(lambda: owner.pinned() == reader.pinned() == 0)


async def test_replicas_share_a_folder_and_each_gets_its_own_blocks_back(start):
    nodes = [await start(name, cache="local") for name in "ab"]
    for seed, node in enumerate(nodes):
        await write(node, chain_of(8, seed))
        await node.close()
    b, a = [await start(name, cache="local") for name in "ba"]
    for seed, node in enumerate((a, b)):
        assert await node.reuse(chain_of(8, seed)) == (8, 0)
        assert await node.reuse(chain_of(8, 1 - seed)) == (0, 0)
    await b.close()
    renamed = await start("host-4711", cache="local")
    assert await renamed.reuse(chain_of(8, 1)) == (8, 0)


async def test_other_weights_under_the_same_name_miss(start, folder):
    await write(node := await start("a"), chain_of(8))
    await node.close()
    other = msgspec.structs.replace(IDENTITY, weights="retrained")
    node = await start("a", identity=other)
    assert await node.reuse(chain_of(8, identity=other)) == (0, 0)
    assert in_files(folder, node, chain_of(8)) == 0


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def swap_blocks(path):
    content = path.read_bytes()
    path.write_bytes(content[:8192] + content[12288:16384] + content[8192:12288] + content[16384:])


def link_elsewhere(path):
    path.rename(path.with_name("precious"))
    path.symlink_to("precious")


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "flipped bit": (lambda own: flip(own / "rank-0", 5 * 4096 + 9), 5),
    "swapped blocks": (lambda own: swap_blocks(own / "rank-0"), 2),
    "torn block": (lambda own: os.truncate(own / "rank-0", 3 * 4096 + 100), 3),
    "flipped record": (lambda own: flip(own / "catalog", 4 * 256 + 70), 4),
    "torn record": (lambda own: os.truncate(own / "catalog", 6 * 256 + 100), 6),
    "foreign catalog": (lambda own: (own / "catalog").write_bytes(random.randbytes(5000)), 0),
    "foreign header": (lambda own: (own / "header.json").write_bytes(b"\xff[1"), 0),
    "later format": (lambda own: edit(own / "header.json", b'"format":1', b'"format":2'), 0),
    "link": (lambda own: link_elsewhere(own / "rank-0"), 0),
    "folder": (lambda own: ((own / "catalog").unlink(), (own / "catalog").mkdir()), 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_costs_a_miss_and_heals(start, folder, damage):
    await write(node := await start("a"), chain := chain_of(8))
    await node.close()
    spoil, sound = DAMAGE[damage]
    spoil(next(folder.glob("*/0")))
    node = await start("a")
    assert await node.reuse(chain) == (sound, 0)
    await write(node, chain)
    await node.close()
    assert await (await start("a")).reuse(chain) == (8, 0)


async def test_files_removed_under_a_running_replica_cost_a_miss(start, folder):
    await write(node := await start("a"), chain_of(8), chain_of(16, seed=1))
    shutil.rmtree(folder)
    assert await node.reuse(chain_of(8)) == (0, 0)
    await write(node, chain_of(8))
    assert await node.reuse(chain_of(8)) == (8, 0)


async def test_a_full_disk_costs_only_the_blocks_that_do_not_fit(start, monkeypatch):
    monkeypatch.setattr("kvstore.disk._RETRY_SECONDS", 0)
    await write(node := await start("a"), chain_of(4))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit holds for every file of this process, so the log must stay out of them.
    monkeypatch.setattr("kvstore.disk.log.disabled", True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 4096 + 100, limits[1]))
    try:
        await write(node, chain_of(10))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert node.store.counters["disk_write_failures"] == 1
    assert await node.reuse(chain_of(10)) == (10, 0)
    await write(node, chain_of(5, seed=1))
    await node.close()
    node = await start("a")
    assert [await node.reuse(chain_of(10, seed)) for seed in (0, 1)] == [(4, 0), (5, 0)]


async def test_a_smaller_tier_keeps_what_fits(start, folder):
    await write(node := await start("a"), chain_of(12))
    await node.close()
    assert await (await start("a", disk_blocks=5)).reuse(chain_of(12)) == (5, 0)
    assert next(folder.glob("*/0/rank-0")).stat().st_size == 5 * 4096


@pytest.mark.parametrize("owner_is", ["up", "down", "gone for good"])
async def test_a_purge_erases_a_tenants_files(start, folder, owner_is):
    node, neighbour = await start("a"), await start("b", cache="local")
    await node.store.configure(POLICY)
    await write(node, purged := chain_for(ACME), kept := chain_for(OTHER))
    assert in_files(folder, node, purged) == 8
    if owner_is != "up":
        await node.close()
    if owner_is == "down":
        node = await start("a")
    hearer = neighbour if owner_is == "gone for good" else node
    await hearer.store.configure(amended(tenant_epochs={ACME: 1}))
    assert in_files(folder, node, purged) == 0
    await node.close()
    node = await start("a")
    assert (await node.reuse(purged), await node.reuse(kept)) == ((0, 0), (8, 0))


@pytest.mark.parametrize(("epoch", "left"), [(5, 8), (6, 0)])
async def test_a_gateways_blocks_wait_for_news_of_purges(start, folder, epoch, left):
    node = await start("a")
    await node.store.configure(POLICY)
    await write(node, chain := chain_of(8, identity=IDENTITY.for_request("a gateway's salt")))
    await node.close()
    node = await start("a")
    assert await node.reuse(chain) == (0, 0)
    await node.store.configure(amended(fleet_epoch=epoch))
    assert (await node.reuse(chain), in_files(folder, node, chain)) == ((left, 0), left)


async def test_quotas_and_switches_hold_on_disk(mesh, start, listed):
    owner, reader = await start("owner"), await mesh.join("reader")
    await eventually(lambda: len(reader.store.peers))
    await owner.store.configure(amended(quotas={ACME: 8 * 4096}))
    await write(owner, chain_for(ACME, seed=1), chain := chain_for(ACME), chain_for(OTHER, 16))
    assert owner.store.disk.tier.pool.usage() == {ACME: 8, OTHER: 16}
    await listed(owner, chain, tier="disk")
    await owner.store.configure(amended(version=3, unshared_owners=[ACME]))
    assert await reader.reuse(chain) == (0, 0)
    await listed(owner, chain, 0)
    assert await owner.reuse(chain) == (8, 0)


async def test_a_disk_slower_than_prefill_is_left_alone_until_it_recovers(start, monkeypatch):
    node = await start("a", host_blocks=8)
    await write(node, *(chain_of(8, seed) for seed in range(3)))
    run = node.arenas[0].run
    node.slow_down_reads(0.3)
    assert await node.reuse(chain_of(8)) == (8, 0)
    node.set_prefill_speed(0.001)
    assert await node.reuse(chain_of(8, seed=1)) == (0, 0)
    node.arenas[0].run = run
    monkeypatch.setattr("kvstore.links._STALE_SECONDS", 0)

    async def hits():
        return await node.reuse(chain_of(8, seed=1)) == (8, 0)

    await eventually(hits)


async def test_a_disk_that_hangs_holds_up_one_request(start):
    node = await start("a", host_blocks=16)
    await write(node, chain_of(4), chain_of(16, seed=1))
    node.set_prefill_speed(0.005)
    thaw, run = asyncio.Event(), node.arenas[0].run

    async def hung(job):
        await (thaw.wait() if job.HasField("read") else asyncio.sleep(0))
        return await run(job)

    node.arenas[0].run = hung
    assert [await node.reuse(chain_of(4)) for _ in range(2)] == [(0, 0)] * 2
    assert node.store.status().set_aside == 4
    thaw.set()
    await eventually(lambda: node.pinned() == 0)
    node.set_prefill_speed(1.0)
    assert await node.reuse(chain_of(4)) == (4, 0)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"disk_blocks": 0}, "needs both"),
        ({"disk_blocks": 0, "disk_bytes": 100}, "at least one block"),
        ({"disk_blocks": 1 << 50}, "lower --disk-cache"),
        ({"disk_dir": __file__}, "set --disk-dir"),
    ],
)
async def test_a_tier_that_cannot_be_made_is_refused_by_name(start, options, advice):
    with pytest.raises(KVMeshError, match=advice):
        await start("a", **options)
