"""Finding out what each replica holds of a request, and booking it on the best."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kvstore.index import Index
from kvstore.keys import BlockChain
from router.policy import Candidate, Prediction, choose
from router.prompts import Prompt, Prompter
from router.replica import Replica

# Past this, the prompt is too long for the engine or the rest does not affect the choice.
_CHARACTERS_PER_TOKEN = 16
# A thread costs more than tokenising a body this small.
_INLINE_BYTES = 2048


@dataclass
class Whereabouts:
    """A request's keys under each identity in the fleet, and who holds how many."""

    chains: dict[Replica, BlockChain]
    held: dict[str, int]

    def choose(self, replicas: list[Replica]) -> tuple[Replica, Prediction]:
        fetchable: dict[bytes, int] = {}
        for replica in self.chains:
            identity, held = replica.card.identity, self.held.get(replica.card.incarnation, 0)
            fetchable[identity] = max(fetchable.get(identity, 0), held)
        candidates = [self._candidate(r, fetchable[r.card.identity]) for r in replicas]
        best, prediction = choose(candidates, max(len(self.chains[r]) for r in replicas))
        return replicas[best], prediction

    def _candidate(self, replica: Replica, fetchable: int) -> Candidate:
        keys, size = self.chains[replica].reusable(), replica.identity.block_size
        local = max(self.held.get(replica.card.incarnation, 0), replica.sent.match(keys))
        return Candidate(
            replica.costs,
            replica.queue_seconds(),
            local * size,
            fetchable * size if replica.status.peers else 0,
            replica.status.decoding,
        )


class Query(NamedTuple):
    """What the choice of replica needs to know of a request."""

    id: str
    tenant: str
    route: str
    body: bytes
    """As the engine will get it."""
    salt: str
    adapter: str = ""


class Booking(NamedTuple):
    replica: Replica
    prediction: Prediction
    prompt_tokens: int


class Placer:
    def __init__(self, index: Index) -> None:
        self._index = index

    async def locate(self, query: Query, replicas: list[Replica]) -> Whereabouts:
        groups: dict[tuple[bytes, Prompter], list[Replica]] = {}
        for replica in replicas:
            groups.setdefault((replica.card.identity, replica.prompter), []).append(replica)
        found = Whereabouts({}, {})
        for group in groups.values():
            if len(query.body) <= _INLINE_BYTES:
                chain = _chain(group[0], query)
            else:
                chain = await asyncio.to_thread(_chain, group[0], query)
            found.chains |= dict.fromkeys(group, chain)
            found.held |= await self._index.lookup(chain.reusable(), [r.card for r in group])
        return found

    @contextlib.asynccontextmanager
    async def book(
        self, query: Query, found: Whereabouts, allowed: Callable[[Replica], bool]
    ) -> AsyncIterator[Booking | None]:
        """The request counts against the replica until the block ends.

        `allowed` is asked at the moment of choosing. None if it rules out every located replica.
        """
        if not (choices := [replica for replica in found.chains if allowed(replica)]):
            yield None
            return
        replica, prediction = found.choose(choices)
        replica.unreported[query.id] = prediction.service
        replica.sent.insert(found.chains[replica].keys)
        try:
            yield Booking(replica, prediction, len(found.chains[replica]))
        finally:
            replica.unreported.pop(query.id, None)


def _chain(replica: Replica, query: Query) -> BlockChain:
    limit = replica.description.max_model_len
    prompt = msgspec.json.decode(query.body, type=Prompt)
    tokens = replica.prompter.tokens(prompt, limit * _CHARACTERS_PER_TOKEN)
    return BlockChain(replica.identity.for_request(query.salt, query.adapter), tokens[:limit])
