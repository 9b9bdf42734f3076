"""The rules that other routers publish.

Where a rule's source leaves room, it gets the benefit: an exact view of each replica's caches with
no delay, and its own decisions counted at once.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.clock import Clock
from kvmesh.simulate.engine import Engine, Job
from kvmesh.simulate.reporter import HOP_SECONDS
from kvmesh.simulate.trace import Request
from kvstore.pool import leading

# SGLang's router keeps 2**26 characters of prompts for each worker.
_SGLANG_TREE_TOKENS = 1 << 24


class Tracked:
    """One replica, and the requests that this router has open on it."""

    def __init__(self, engine: Engine, block_size: int) -> None:
        self.engine, self.block_size = engine, block_size
        self.requests = 0
        self.sent = 0
        self.prefilling: dict[Job, int] = {}
        """With the tokens that were cached when each was routed."""
        self.active_blocks: Counter[bytes] = Counter()
        self.tree = LruCache(_SGLANG_TREE_TOKENS // block_size)

    def cached(self, request: Request) -> int:
        return min(self.engine.cached_blocks(request) * self.block_size, request.tokens)

    def queued(self) -> list[tuple[int, int]]:
        """Each waiting prompt's length, and how much of it is cached or computed by now."""
        return [
            (job.request.tokens, job.progress.computed if job.blocks else cached)
            for job, cached in self.prefilling.items()
        ]


Rule = Callable[[Request, Sequence[Tracked]], Sequence[float]]
"""Scores the replicas. The lowest wins, and ties are broken at random."""


def round_robin(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    return [replica.sent * len(replicas) + place for place, replica in enumerate(replicas)]


def least_loaded(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    return [replica.requests for replica in replicas]


def sglang(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    loads = least_loaded(request, replicas)
    if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
        return loads
    matches = [replica.tree.match(request.keys) * replica.block_size for replica in replicas]
    if max(matches) <= 0.3 * request.tokens:
        return loads
    # Among equal matches, the least loaded.
    return [load / (max(loads) + 1) - match for match, load in zip(matches, loads, strict=True)]


def llm_d(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    queues = [len(replica.prefilling) for replica in replicas]
    longest, spread = max(queues), max(queues) - min(queues)
    scores = []
    for replica, queue in zip(replicas, queues, strict=True):
        memory = replica.engine.reporter.activity.kv_tokens
        free = 1 - min(replica.engine.pages.used() * replica.block_size / memory, 1)
        idle = (longest - queue) / spread if spread else 1
        scores.append(-(3 * replica.cached(request) / request.tokens + 2 * idle + 2 * free))
    return scores


def dynamo(weight: float, request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    """A prompt's uncached blocks count in full until its first token. Shared ones count once."""
    scores = []
    for replica in replicas:
        queued = sum(job.request.tokens - cached for job, cached in replica.prefilling.items())
        prefill = (queued + request.tokens - replica.cached(request)) / replica.block_size
        new = len(request.keys) - leading(request.keys, replica.active_blocks)
        scores.append(weight * prefill + len(replica.active_blocks) + new)
    return scores


def lmetric(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    return [
        (sum(tokens - done for tokens, done in r.queued()) + request.tokens - r.cached(request) + 1)
        * (r.requests + 1)
        for r in replicas
    ]


def conductor(request: Request, replicas: Sequence[Tracked]) -> Sequence[float]:
    size = replicas[0].block_size
    stored = [min(r.engine.store.match(request.keys) * size, request.tokens) for r in replicas]
    scores = []
    for replica, own in zip(replicas, stored, strict=True):
        engine, costs = replica.engine, replica.engine.reporter.costs
        in_engine = min(engine.pages.match(request.keys) * size, request.tokens)
        remote = max(stored) if engine.store.peers else 0
        service = costs.service(request.tokens, in_engine, own, remote)
        queue = sum(costs.prefill(tokens, done) for tokens, done in replica.queued())
        scores.append(queue + service.fetch + service.load + service.prefill)
    return scores


RULES: dict[str, Rule] = {
    "round-robin": round_robin,
    "least-loaded": least_loaded,
    "sglang": sglang,
    "llm-d": llm_d,
    "dynamo": partial(dynamo, 1),
    "dynamo-tuned": partial(dynamo, 16),
    "lmetric": lmetric,
    "conductor": conductor,
}


class RuleRouter:
    """Sends each request on at once."""

    def __init__(
        self, rule: Rule, engines: Sequence[Engine], block_size: int, clock: Clock, seed: int
    ) -> None:
        self._rule, self._clock, self._random = rule, clock, random.Random(seed)
        self._replicas = [Tracked(engine, block_size) for engine in engines]

    def route(self, job: Job) -> None:
        request = job.request
        scores = self._rule(request, self._replicas)
        least = min(scores)
        best = [r for r, score in zip(self._replicas, scores, strict=True) if score == least]
        replica = self._random.choice(best)
        replica.requests += 1
        replica.sent += 1
        counts_fetch = self._rule is conductor and replica.engine.store.peers
        holders = self._replicas if counts_fetch else [replica]
        replica.prefilling[job] = max(holder.cached(request) for holder in holders)
        replica.active_blocks.update(request.keys)
        if self._rule is sglang:
            replica.tree.insert(request.keys)

        def first_token() -> None:
            del replica.prefilling[job]

        def end() -> None:
            replica.requests -= 1
            for key in request.keys:
                replica.active_blocks[key] -= 1
                if not replica.active_blocks[key]:
                    del replica.active_blocks[key]

        job.on_first_token, job.on_end = first_token, end
        self._clock.after(HOP_SECONDS, replica.engine.submit, job)
