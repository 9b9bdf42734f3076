"""Every benchmark, one after another, as one table."""

import json
import subprocess
import sys
from pathlib import Path

from measure import report

BENCHMARKS = ["keys", "startup", "ttft"]

if __name__ == "__main__":
    rows = []
    for name in BENCHMARKS:
        script = Path(__file__).with_name(f"{name}.py")
        rows += json.loads(subprocess.check_output([sys.executable, script, "--json"]))["rows"]
    report(rows)
