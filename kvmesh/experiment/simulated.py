"""The experiment's arms on a simulated fleet."""

import sys
from dataclasses import replace

from kvmesh.experiment.arguments import ARMS, TIMEOUT_SECONDS, WARM_UP_SHARE
from kvmesh.experiment.samples import Arm, Parts, Run, Sample
from kvmesh.experiment.workload import Workload
from kvmesh.simulate.engine import Job
from kvmesh.simulate.reporter import HOP_SECONDS
from kvmesh.simulate.run import Setup, replay
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel

# To Redis and back, and on to the replica. Any more was a wait in the router's queue.
_ROUTING_SECONDS = 3 * HOP_SECONDS


def simulate_arms(name: str, requests: list[Request], policy: str, setup: Setup) -> Run:
    workload = Workload(name, requests, setup.block_size).faster(setup.speedup).split(WARM_UP_SHARE)
    profile, setup = setup.profile, replace(setup, speedup=1.0)
    fleet = f"{setup.replicas} simulated replicas of {profile.name}, routed by {policy}"
    costs = CostModel(profile.a, profile.b)
    run = Run(workload, fleet, setup.replicas, costs, TIMEOUT_SECONDS, simulated=True)
    shares = setup.replicas > 1 and (policy == "kvmesh" or setup.baselines_share)
    run.arms = [Arm(name) for name in ARMS if shares or name != "local"]
    for arm in run.arms:
        print(f"Simulating for the report: {arm.label}", file=sys.stderr)
        _simulate(arm, workload, policy, setup)
    return run


def _simulate(arm: Arm, workload: Workload, policy: str, setup: Setup) -> None:
    def jobs_of(requests: list[Request]) -> list[Job]:
        return replay(requests, policy, setup, fetch=arm.name != "local", note_held=True)

    earlier = workload.requests[: workload.warm_up] if arm.is_warmed else []
    if earlier:  # As on a live fleet, measuring begins once the warm-up has been answered.
        arm.warm_up_seconds = max(job.ended or job.progress.arrived for job in jobs_of(earlier))
    measured = workload.requests[workload.warm_up :]
    shift = arm.warm_up_seconds - measured[0].arrival
    measured = [request._replace(arrival=request.arrival + shift) for request in measured]
    if arm.name == "off":
        # Blocks that nobody else has, and not none, since some rules count load in blocks.
        measured = [
            request._replace(keys=[b"%d.%b" % (number, key) for key in request.keys])
            for number, request in enumerate(measured)
        ]
    jobs = jobs_of(earlier + measured)
    replicas = dict.fromkeys(job.engine for job in jobs if job.engine)
    names = {engine: f"replica-{number}" for number, engine in enumerate(replicas)}
    samples = [
        _sample(job, number, names[job.engine] if job.engine else "", setup)
        for number, job in enumerate(jobs, workload.warm_up - len(earlier))
    ]
    arm.warm_up, arm.samples = samples[: len(earlier)], samples[len(earlier) :]
    arm.seconds = max(job.ended or job.progress.arrived for job in jobs) - arm.warm_up_seconds
    arm.mark_repeats(workload, 1)
    for sample in arm.samples:  # A simulated cache keeps everything, until it evicts it.
        sample.evicted_tokens = sample.origins()["not_kept"]


def _sample(job: Job, number: int, replica: str, setup: Setup) -> Sample:
    request, progress = job.request, job.progress
    sample = Sample(
        number=number,
        tenant=request.tenant,
        adapter=request.adapter,
        replica=replica,
        sent=progress.arrived,
        tokens=request.tokens,
    )
    if job.first_token is None:
        sample.error = "The router's queue was full."
        return sample
    routing = min(job.submitted - progress.arrived, _ROUTING_SECONDS)
    queue = max(job.started - progress.arrived - routing - job.transfer_seconds, 0)
    prefill, handling = job.first_token - job.started, setup.profile.handling
    seconds = routing, queue, job.transfer_seconds, prefill, handling
    sample.parts_ms = Parts(*(1e3 * part for part in seconds))
    sample.ttft_ms = 1e3 * (job.first_token - progress.arrived + handling)
    sample.local_tokens, sample.peer_tokens = progress.local_tokens, progress.peer_tokens
    held = min(job.held_blocks * setup.block_size, request.tokens - 1)
    sample.declined_tokens = max(held - sample.reused, 0)
    return sample
