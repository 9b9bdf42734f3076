"""Every benchmark that needs no GPU, vLLM or trace, except the soak, as one table."""

import sys

from measure import json_from, report, script

BENCHMARKS = ["keys", "index", "transfer", "startup", "ttft", "slow_link", "verification"]
BENCHMARKS += ["eviction", "policies", "router_overhead", "measuring", "interfaces"]

if __name__ == "__main__":
    rows = []
    for name in BENCHMARKS:
        print(f"Running {name}.py", file=sys.stderr)
        rows += json_from([sys.executable, script(f"{name}.py"), "--json"])[0]["rows"]
    report(rows)
