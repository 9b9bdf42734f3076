"""One policy on one workload, and what came of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvmesh.simulate.caches import LruCache
from kvmesh.simulate.clock import Clock
from kvmesh.simulate.engine import Engine, Job
from kvmesh.simulate.profile import Profile
from kvmesh.simulate.reporter import Reporter
from kvmesh.simulate.routers import MeshRouter
from kvmesh.simulate.rules import RULES, RuleRouter
from kvmesh.simulate.store import LocalStore, SharedStore
from kvmesh.simulate.trace import Request
from kvstore.activity import Progress
from kvstore.cost import CostModel, Savings
from kvstore.pool import BlockPool

SLO_SHARE = 0.9
_CAPACITY_PRECISION = 1.1
_CAPACITY_RANGE = 64


@dataclass(frozen=True)
class Setup:
    block_size: int
    replicas: int = 8
    speedup: float = 1.0
    profile: Profile = field(default_factory=Profile)
    baselines_share: bool = False
    routers: int = 1
    prediction_error: float = 0.0
    slo_seconds: float = 2.0
    seed: int = 0


def replay(
    requests: Sequence[Request],
    policy: str,
    setup: Setup,
    *,
    fetch: bool = True,
    note_held: bool = False,
) -> list[Job]:
    """Without `fetch`, kvmesh's stores have no peers."""
    clock, ours = Clock(), policy == "kvmesh"
    engines = _engines(setup, clock, ours or setup.baselines_share, fetch, requests)
    routers: Sequence[MeshRouter | RuleRouter]
    if ours:
        seeds = range(setup.seed, setup.seed + setup.routers)
        routers = [MeshRouter(engines, setup.profile, setup.block_size, clock, n) for n in seeds]
    else:
        routers = [RuleRouter(RULES[policy], engines, setup.block_size, clock, setup.seed)]
    jobs: list[Job] = []

    def arrive(number: int) -> None:
        request = requests[number]
        jobs.append(Job(request, Progress(str(number), request.tokens, arrived=clock.now)))
        if note_held:
            jobs[-1].held_blocks = max(engine.cached_blocks(request) for engine in engines)
        if number + 1 < len(requests):
            clock.at(requests[number + 1].arrival / setup.speedup, arrive, number + 1)
        routers[number % len(routers)].route(jobs[-1])

    clock.at(requests[0].arrival / setup.speedup, arrive, 0)
    clock.run()
    return jobs


def _engines(
    setup: Setup, clock: Clock, share: bool, fetch: bool, requests: Sequence[Request]
) -> list[Engine]:
    profile, size = setup.profile, setup.block_size
    # A pool's memory is allocated at once, and room for more than the whole trace is never used.
    whole = sum(len(request.keys) for request in requests)
    host, disk = (
        min(tokens // size, whole) for tokens in (profile.host_tokens, profile.disk_tokens)
    )
    engines = []
    for number in range(setup.replicas):
        reporter = Reporter(profile, clock, host, setup.prediction_error, setup.seed + number)
        store: LocalStore | SharedStore
        if share:
            pools = BlockPool(host, clock=clock.read), BlockPool(disk, clock=clock.read)
            store = SharedStore(*pools, size, profile, clock)
            reporter.peers = setup.replicas - 1 if fetch else 0
        else:
            store = LocalStore(LruCache(host), LruCache(disk), size, profile, clock)
        engines.append(Engine(profile, size, store, reporter, clock))
    shared = [engine.store for engine in engines if isinstance(engine.store, SharedStore)]
    for own in shared:
        own.peers = [peer for peer in shared if fetch and peer is not own]
    return engines


def simulate_policy(requests: Sequence[Request], policy: str, setup: Setup) -> dict[str, Any]:
    jobs = replay(requests, policy, setup)
    savings, costs = Savings(), CostModel(setup.profile.a, setup.profile.b)
    ttfts, paces = [], []
    for job in jobs:
        if job.first_token is None or job.ended is None:
            continue
        progress = job.progress
        savings.add(costs, progress.prompt_tokens, progress.local_tokens + progress.peer_tokens)
        ttfts.append(job.first_token - progress.arrived + setup.profile.handling)
        if job.request.answer_tokens > 1:
            paces.append((job.ended - job.first_token) / (job.request.answer_tokens - 1))
    return {
        "ttft_ms": _spread(ttfts),
        "tpot_ms": _spread(paces),
        **savings.rates(),
        "peer_token_share": sum(job.progress.peer_tokens for job in jobs) / savings.tokens,
        "within_slo": sum(ttft <= setup.slo_seconds for ttft in ttfts) / len(jobs),
        "refused": len(jobs) - len(ttfts),
    }


def capacity(requests: Sequence[Request], policy: str, setup: Setup, within: float) -> float:
    """The highest speed-up that keeps the SLO, given the share `within` it at the set-up's own.

    Zero if no speed-up does, and infinite if even the whole trace at once does.
    """
    good, bad = (setup.speedup, math.inf) if within >= SLO_SHARE else (0.0, setup.speedup)
    while not good or bad / good > _CAPACITY_PRECISION:
        if good >= setup.speedup * _CAPACITY_RANGE**2:
            return math.inf
        if bad <= setup.speedup / _CAPACITY_RANGE:
            return 0.0
        trial = 2 * good if bad == math.inf else math.sqrt(good * bad) or bad / 2
        result = simulate_policy(requests, policy, replace(setup, speedup=trial))
        good, bad = (trial, bad) if result["within_slo"] >= SLO_SHARE else (good, trial)
    return good


def _spread(seconds: list[float]) -> dict[str, float]:
    values = 1e3 * np.array(seconds or [0.0])
    p50, p90, p99, most = np.percentile(values, [50, 90, 99, 100]).tolist()
    return {"mean": float(values.mean()), "p50": p50, "p90": p90, "p99": p99, "max": most}
