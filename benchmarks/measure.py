"""Statistics and output that the benchmarks share."""

import json
import os
import platform
import re
import statistics
from pathlib import Path

import numpy as np

from kvmesh.tables import table


def paired_ratio(ours, baseline):
    """The median of the pairs' ratios, with a 95% bootstrap interval."""
    ratios = np.array(ours) / np.array(baseline)
    resampled = np.median(np.random.default_rng(0).choice(ratios, (10_000, len(ratios))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{np.median(ratios):.3f}x ({low:.3f} to {high:.3f}, {len(ratios)} pairs)"


def median_ms(seconds):
    return f"{1e3 * statistics.median(seconds):,.1f} ms"


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def report(rows, as_json=False):
    """Rows of (measure, result, target)."""
    if as_json:
        print(json.dumps({"hardware": hardware(), "rows": rows}))
    else:
        print(f"\n{hardware()}\n\n{table(['measure', 'result', 'target'], rows)}")
