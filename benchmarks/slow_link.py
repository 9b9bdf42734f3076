"""TTFT when a peer has the prompt but the link to it is slower than prefill, against no cache.

The fleet runs in a network namespace whose loopback is shaped, and NIXL may use only TCP.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from collections import defaultdict

from measure import isolated, median_ms, paired_ratio, report

from kvmesh.client import FleetClient
from kvstore.checkpoint import locate_model
from testbed.fleets import Fleet
from testbed.models import REAL_MODEL, random_prompt

TOKENS = 258


async def measure(fleet, rounds):
    times, fetched = defaultdict(list), 0
    async with FleetClient(fleet.url) as client:
        for turn in range(rounds):
            body = {"model": "model", "prompt": random_prompt(TOKENS, turn), "max_tokens": 2}
            await client.timed_completion(body, "holder")
            for arm in ("reader", "off")[:: -1 if turn % 2 else 1]:
                timed = await client.timed_completion(body, arm)
                times[arm].append(timed.ttft)
                fetched += timed.cached_tokens > 0
    declined = fleet.replicas()["reader"]["counters"].get("fetches_declined", 0)
    return [
        ["slow link, with a peer that has the prompt", median_ms(times["reader"]), ""],
        ["slow link, with no cache", median_ms(times["off"]), ""],
        ["slow link, the ratio", paired_ratio(times["reader"], times["off"]), "<= 1.05"],
        ["slow link, fetches made / declined", f"{fetched} / {declined}", ""],
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--mbit", type=int, default=40, help="the link's speed")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--shaped", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.shaped:
        shape = f"tc qdisc add dev lo root tbf rate {arguments.mbit}mbit burst 256k latency 1s"
        again = [sys.executable, *sys.argv, "--shaped", "--model", locate_model(arguments.model)]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        sys.exit(subprocess.run(isolated(again, shape), env=offline, check=False).returncode)
    with Fleet("model", UCX_TLS="tcp").start_router() as fleet:
        caches = {"holder": "shared", "reader": "shared", "off": "off"}
        for name, cache in caches.items():
            fleet.start_worker(name, arguments.model, "--engine", "transformers", "--cache", cache)
        fleet.wait_ready(list(caches))
        report(asyncio.run(measure(fleet, arguments.rounds)), arguments.json)


if __name__ == "__main__":
    main()
