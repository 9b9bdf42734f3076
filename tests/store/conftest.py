import pytest

from kvstore.index import Index
from testbed.stores import Mesh, eventually


@pytest.fixture
async def mesh(redis):
    async with Mesh(redis.url) as mesh:
        yield mesh


@pytest.fixture
async def index(redis):
    index = Index(redis.url, patience=1)
    yield index
    await index.close()


@pytest.fixture
def listed(index):
    """Waits until the index credits a node with exactly this many blocks of a chain."""

    async def wait(node, chain, blocks=None, tier=None):
        card, wanted = node.store.card, len(chain.keys) if blocks is None else blocks

        async def agrees():
            await index.members()
            held = (await index.lookup_tiers(chain.keys, [card])).get(card.incarnation)
            return held and (held[tier] if tier else max(held.values())) == wanted

        await eventually(agrees)

    return wait
