"""Finding out what each replica holds of a request, and booking it on the best."""

import asyncio
from dataclasses import dataclass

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


async def locate(
    index: Index, replicas: list[Replica], prompt: Prompt, body_bytes: int, salt: str
) -> Whereabouts:
    groups: dict[tuple[bytes, Prompter], list[Replica]] = {}
    for replica in replicas:
        groups.setdefault((replica.card.identity, replica.prompter), []).append(replica)
    found = Whereabouts({}, {})
    for group in groups.values():
        if body_bytes <= _INLINE_BYTES:
            chain = _chain(group[0], prompt, salt)
        else:
            chain = await asyncio.to_thread(_chain, group[0], prompt, salt)
        found.chains |= dict.fromkeys(group, chain)
        found.held |= await index.lookup(chain.reusable(), [replica.card for replica in group])
    return found


def _chain(replica: Replica, prompt: Prompt, salt: str) -> BlockChain:
    limit = replica.description.max_model_len
    tokens = replica.prompter.tokens(prompt, limit * _CHARACTERS_PER_TOKEN)
    return BlockChain(replica.identity.for_request(salt), tokens[:limit])
