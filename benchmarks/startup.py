"""How long `kvmesh serve` takes to be ready, and what it uses while idle."""

import argparse
import time

from measure import report

from kvstore.checkpoint import locate_model
from testbed.fleets import Fleet
from testbed.models import REAL_MODEL

IDLE_SECONDS = 20


def measure(model):
    locate_model(model)
    with Fleet() as fleet:
        started = time.monotonic()
        fleet.serve(model, "--engine", "transformers")
        ready = time.monotonic() - started
        for replica in fleet.replicas():
            fleet.complete("Warm up. " * 20, replica)
        processes = fleet.process_tree("serve")

        def cpu_seconds():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds() - before) / IDLE_SECONDS
    return [
        ["two replicas ready", f"{ready:.1f} s", "<= 30"],
        [f"idle, all {len(processes)} processes", f"{idle:.1%} of a core", "< 10%"],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    report(measure(arguments.model), arguments.json)
