"""Real stores under random interleavings of requests, leases, policies and crashes."""

import asyncio
import itertools

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from redis import Redis

from kvstore.identity import Scope, owner_of
from kvstore.index import Index
from kvstore.keys import BlockChain
from kvstore.rpc import ReplicaCaller
from kvstore.stubs.kvmesh_pb2 import LeaseRequest, Policy
from testbed.stores import BLOCK, IDENTITY, Mesh, eventually

OWNERS = [owner_of("tenant", name) for name in "ab"]
LONGEST, AT_ONCE = 6, 5
NODES, TENANTS = st.integers(0, 1), st.sampled_from(OWNERS)
PATHS = st.lists(st.integers(0, 1), min_size=1, max_size=LONGEST)


class Stores(RuleBasedStateMachine):
    def __init__(self, redis_url):
        super().__init__()
        self.loop, self.mesh, self.redis_url = asyncio.Runner(), Mesh(redis_url), redis_url
        self.policy, self.adapter = Policy(lineage="one"), "0"
        self.requests, self.chains = [[], []], []
        self.nodes = [self.loop.run(self._join(number)) for number in (0, 1)]

    async def _join(self, number):
        node = await self.mesh.join(str(number), host_blocks=12, device_blocks=4 * number)
        await node.store.configure(self.policy)
        return node

    def _chain(self, owner, path):
        salt = Scope(owner, 0, self.policy.tenant_epochs.get(owner, 0)).salt()
        tokens = [step for step in path for _ in range(BLOCK)]
        self.chains.append(BlockChain(IDENTITY.for_request(salt, self.adapter), [*tokens, 0]))
        return self.chains[-1]

    async def _serve(self, node, chain, pages):
        """What an engine does. Any block that it is given must be the right one."""
        (kv,) = node.kv
        prefix = await node.store.restore(chain)
        with prefix.pinned:
            kv[pages] = 0
            assert await node.store.load(prefix, pages)
        for block, (page, key) in enumerate(zip(pages, chain.keys, strict=False)):
            assert block >= prefix.blocks or torch.equal(kv[page], node.content(key, 0))
            kv[page] = node.content(key, 0)
        await node.store.save(chain, len(chain.keys), pages)

    @rule(number=NODES, owner=TENANTS, path=PATHS)
    def request(self, number, owner, path):
        taken = {task.get_name() for task in self.requests[number] if not task.done()}
        if free := [
            page for page in range(0, AT_ONCE * LONGEST, LONGEST) if str(page) not in taken
        ]:
            first = free[0]
            work = self._serve(
                self.nodes[number], self._chain(owner, path), [*range(first, first + LONGEST)]
            )
            self.requests[number].append(self.loop.get_loop().create_task(work, name=str(first)))
            self.wait(0)

    @rule(number=NODES, owner=TENANTS, path=PATHS)
    def request_on_both(self, number, owner, path):
        self.request(number, owner, path)
        self.wait(0.01)
        self.request(1 - number, owner, path)

    @rule(seconds=st.sampled_from([0, 0.001, 0.01]))
    def wait(self, seconds):
        self.loop.run(asyncio.sleep(seconds))

    @rule(number=NODES)
    def cancel(self, number):
        for task in self.requests[number][-2:]:
            task.cancel()

    @rule(number=NODES, owner=TENANTS, path=PATHS)
    def lease_and_vanish(self, number, owner, path):
        async def lease():
            caller = ReplicaCaller(self.nodes[number].store.card, "")
            request = LeaseRequest(keys=b"".join(self._chain(owner, path).keys), seconds=0.05)
            async with caller.channel:
                await caller.stub.Lease(request, metadata=caller.metadata)

        self.loop.run(lease())

    @rule(owner=TENANTS, change=st.sampled_from(["purge", "adapter", "quota", "sharing"]))
    def update(self, owner, change):
        self.policy = policy = Policy.FromString(self.policy.SerializeToString())
        policy.version += 1
        if change == "purge":
            policy.tenant_epochs[owner] += 1
        elif change == "adapter":
            policy.retired_adapters[:], self.adapter = [self.adapter], str(1 - int(self.adapter))
        elif change == "quota":
            policy.quotas[owner] = 5 * 4096
        else:
            policy.unshared_owners[:] = [] if policy.unshared_owners else [owner]

        async def configure():
            for node in self.nodes:
                node.store.configure(policy)

        self.loop.run(configure())

    @rule()
    def lose_the_index(self):
        with Redis.from_url(self.redis_url) as client:
            client.flushall()

    @rule(number=NODES)
    def crash(self, number):
        async def restart():
            old = self.nodes[number]
            for task in self.requests[number]:
                task.cancel()
            await asyncio.gather(*self.requests[number], return_exceptions=True)
            old.store._index.withdraw = lambda card: asyncio.sleep(0)
            await old.close()
            self.nodes[number] = await self._join(number)

        self.loop.run(restart())

    @invariant()
    def is_sound(self):
        for node, requests in zip(self.nodes, self.requests, strict=True):
            for tier in node.store.tiers.all:
                tier.pool.check()
            for task in requests:
                if task.done() and not task.cancelled():
                    task.result()

    async def _settles(self):
        await eventually(lambda: all(task.done() for tasks in self.requests for task in tasks))
        await eventually(lambda: not any(node.pinned() for node in self.nodes))
        index = Index(self.redis_url)
        self.mesh.push_async_callback(index.close)
        for node, chain in itertools.product(self.nodes, self.chains):
            scope, card = Scope.of_salt(chain.identity.salt), node.store.card
            held = node.store.tiers.match(chain.keys)
            assert not held or scope.tenant_epoch == self.policy.tenant_epochs.get(scope.owner, 0)
            wanted = {card.incarnation: 0 if scope.owner in self.policy.unshared_owners else held}

            async def converged(chain=chain, card=card, wanted=wanted):
                await index.members()
                return await index.lookup(chain.keys, [card]) == wanted

            await eventually(converged)

    def teardown(self):
        with self.loop:
            try:
                self.loop.run(self._settles())
                self.is_sound()
            finally:
                self.loop.run(self.mesh.aclose())


def test_no_interleaving_gives_a_wrong_block_a_leak_or_a_stale_index(redis):
    run_state_machine_as_test(
        lambda: Stores(redis.url),
        settings=settings(
            max_examples=12,
            phases=[Phase.generate],
            stateful_step_count=40,
            suppress_health_check=list(HealthCheck),
        ),
    )
