"""kvmesh's router beside the published rules, simulated on 8 replicas of the reference set-up.

With no trace it uses a generated one, with 40 tenants and 100 adapters.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measure import report

from kvmesh.simulate.rules import RULES
from kvmesh.simulate.run import Setup, simulate_policy
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace
from testbed.workloads import conversations, write_lines


def describe(result):
    ttft = result["ttft_ms"]
    return (
        f"{ttft['mean']:,.0f} / {ttft['p99']:,.0f} / {ttft['max']:,.0f} ms, "
        f"{result['tpot_ms']['mean']:.1f} ms a token, {result['token_reuse']:.1%} reuse"
    )


def mean(result):
    return result["ttft_ms"]["mean"]


def measure(path, speedup):
    trace = read_trace(path, None, tokeniser(None))
    requests, setup = trace.requests(), Setup(trace.block_size, speedup=speedup)
    rows = [[f"{path.stem} at {speedup:g}x, simulated", "TTFT mean / p99 / max", ""]]

    def run(label, policy, **changes):
        result = simulate_policy(requests, policy, replace(setup, **changes))
        rows.append([label, describe(result), ""])
        print(*rows[-1], file=sys.stderr)
        return result

    ours = run("kvmesh", "kvmesh")
    run("kvmesh, every cost 30% wrong", "kvmesh", prediction_error=0.3)
    run("kvmesh, four routers", "kvmesh", routers=4)
    for store, share in (("local caches", False), ("kvmesh's store", True)):
        others = {name: run(f"{name}, {store}", name, baselines_share=share) for name in RULES}
        best = min(others, key=lambda name: mean(others[name]))
        for name in dict.fromkeys([best] if share else ["sglang", best]):
            other = others[name]
            p99 = other["ttft_ms"]["p99"] / ours["ttft_ms"]["p99"]
            pace = other["tpot_ms"]["mean"] / ours["tpot_ms"]["mean"]
            ratios = f"mean {mean(other) / mean(ours):.2f}x, p99 {p99:.2f}x, a token {pace:.2f}x"
            rows.append([f"lead over {name}, {store}", ratios, ""])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", metavar="TRACE", type=Path, nargs="?")
    parser.add_argument("--speedup", type=float, default=1)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace = arguments.trace or write_lines(
            Path(scratch, "generated.jsonl"), conversations(1800, 300, tenants=40, adapters=100)
        )
        report(measure(trace, arguments.speedup), arguments.json)
