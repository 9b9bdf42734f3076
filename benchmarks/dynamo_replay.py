"""The simulator's token reuse beside that of Dynamo's own replay, on the same trace and caches.

PYTHON is that of a virtual environment with ai-dynamo and ai-dynamo-runtime 1.6.0.
"""

import argparse
import os
import subprocess
from pathlib import Path

from measure import report

from kvmesh.simulate.profile import Profile
from kvmesh.simulate.run import Setup, simulate_policy
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace

REPLICAS, ENGINE_TOKENS, SPEEDUP, BLOCK = 8, 400_000, 2, 512
RULES = {
    "round-robin": ("round_robin", 1),
    "dynamo": ("kv_router", 1),
    "dynamo-tuned": ("kv_router", 16),
}
REPLAY = f"""
import sys
from dynamo._core import KvRouterConfig
from dynamo.replay.api import run_trace_replay
trace, mode, scale = sys.argv[1:]
engine = {{"block_size": {BLOCK}, "num_gpu_blocks": {ENGINE_TOKENS // BLOCK}}}
summary = run_trace_replay(
    trace,
    extra_engine_args={{"engine": engine}},
    router_mode=mode,
    router_config=KvRouterConfig(prefill_load_scale=float(scale)) if mode == "kv_router" else None,
    num_workers={REPLICAS},
    arrival_speedup_ratio={SPEEDUP},
    trace_block_size={BLOCK},
).summary
print(summary["prefix_cache_reused_ratio"])
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    requests = read_trace(arguments.trace, BLOCK, tokeniser(None)).requests()
    setup = Setup(BLOCK, REPLICAS, SPEEDUP, Profile(engine_tokens=ENGINE_TOKENS, host_tokens=0))
    rows = []
    for name, (mode, scale) in RULES.items():
        command = [arguments.python, "-c", REPLAY, arguments.trace, mode, str(scale)]
        theirs = float(
            subprocess.check_output(command, env=os.environ | {"DYN_LOG": "warn"}).split()[-1]
        )
        ours = simulate_policy(requests, name, setup)["token_reuse"]
        result = f"{ours:.2%} / {theirs:.2%} = {ours / theirs:.2f}"
        rows.append([f"{name}, simulated reuse / Dynamo's replay", result, "0.9 to 1.1"])
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
