"""What verification lets pass and what it catches, and how long an adapter update takes.

Honest checks run under concurrent load, so that batching and chunking differ between a hit and
its recomputation. Then a worker that leaves the adapter out of its keys is given ever closer
versions of one adapter.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

from measure import median_ms, report

from kvstore.identity import OPEN_TENANT, owner_of
from testbed.adapters import save_random_adapter
from testbed.faults import ADAPTER_LEFT_OUT, with_faults
from testbed.fleets import Fleet, under_load, wait_until
from testbed.models import random_prompt, save_random_model

NUDGES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)


def counters(fleet, name):
    return [replica["counters"].get(name, 0) for replica in fleet.replicas().values()]


def honest_checks(fleet, wanted):
    block, seeds = fleet.replicas()["a"]["identity"]["block_size"], itertools.count()

    def prompt_then_hit(client):
        prompt = random_prompt(random.randint(1, 2) * block + random.randint(1, 15), next(seeds))
        model = random.choice([fleet.model, "adapter"])
        # The first part is computed alone and then decoded onwards, as in a chat.
        cut = random.randint(max(len(prompt) - 20, 1), len(prompt))
        prompt = (
            prompt[:cut]
            + fleet.complete(
                prompt[:cut], "a", model=model, max_tokens=len(prompt) - cut + 1
            ).tokens
        )
        fleet.complete(prompt, random.choice("ab"), model=model, max_tokens=1)

    with under_load(prompt_then_hit, clients=2):
        while (done := sum(counters(fleet, "verifications"))) < wanted:
            print(f"{done} of {wanted} checks", file=sys.stderr)
            fleet.admin("/admin/verify", {})
    return [
        [f"alarms in {done} honest checks", sum(counters(fleet, "verification_mismatches")), "0"],
        [
            "worst honest error",
            f"{max(counters(fleet, 'verification_noise_percent'))}% of the tolerance",
            "",
        ],
    ]


def update_time(fleet, model, folder):
    versions, times = [save_random_adapter(model, folder / f"v{n}", n) for n in range(6)], []
    for version in versions:
        started = time.perf_counter()
        fleet.load_adapter("adapter", version)
        times.append(time.perf_counter() - started)
    return [
        [
            "adapter update, two replicas",
            f"{median_ms(times)}, at most {1e3 * max(times):.0f}",
            "< 2 s",
        ]
    ]


def smallest_caught(fleet, model, folder):
    fleet.load_adapter("adapter", save_random_adapter(model, folder / "first", 0))
    caught = "none"
    for nudge in NUDGES:
        fleet.load_adapter("other", save_random_adapter(model, folder / str(nudge), 0, nudge))
        fleet.admin("/admin/purge", {})
        prompt = random_prompt(130, nudge)
        for name in ("adapter", "other"):
            fleet.complete(prompt, model=name, max_tokens=1)
        found = fleet.admin("/admin/verify", {}).body["replicas"]["careless"]["mismatches"]
        # The audit's own prompt mixes the base model in, so only this prompt's salt counts.
        if not any(owner_of("tenant", OPEN_TENANT) in mismatch["identity"] for mismatch in found):
            break
        caught = f"{nudge:.1%} of its B matrices"
        wait_until(lambda: fleet.replicas()["careless"]["not_sharing"])
        fleet.admin("/admin/sharing", {"on": True})
    return [["smallest change of an adapter caught", caught, ""]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a tiny random Llama by default")
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--checks", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    flags = ["--engine", arguments.engine, "--dtype", arguments.dtype, "--enable-lora"]
    flags += ["--host-cache", "256MiB", "--verify-share", 0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = arguments.model or save_random_model(folder / "model", intermediate_size=256)
        with Fleet().start_router() as fleet:
            for name in "ab":
                fleet.start_worker(name, model, *flags)
            fleet.wait_ready("ab")
            rows = update_time(fleet, model, folder) + honest_checks(fleet, arguments.checks)
        with Fleet().start_router() as fleet:
            environment = with_faults(fleet.environment, folder / "faults", ADAPTER_LEFT_OUT)
            fleet.start_worker("careless", model, *flags, env=environment)
            fleet.wait_ready(["careless"])
            rows += smallest_caught(fleet, model, folder)
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
