"""Statistics and output that the benchmarks share."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from kvmesh.experiment.statistics import bootstrap
from kvmesh.tables import table


def paired_ratio(ours, baseline):
    """The median of the pairs' ratios, with a 95% bootstrap interval."""
    ratio, low, high = bootstrap(
        lambda a, b: np.median(a / b, axis=-1), ours, baseline, resamples=10_000
    )
    interval = "" if low is None else f"{low:.3f} to {high:.3f}, "
    return f"{ratio:.3f}x ({interval}{len(ours)} pairs)"


def median_ms(seconds):
    return f"{1e3 * statistics.median(seconds):,.1f} ms"


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


async def timed_async(work):
    started = time.perf_counter()
    result = await work
    return time.perf_counter() - started, result


def speed(size, seconds):
    """The median, in GB/s."""
    return round(size / statistics.median(seconds) / 1e9, 2)


def script(name):
    return str(Path(__file__).with_name(name))


def isolated(command, setup="true"):
    """The command, in a network namespace that has only loopback."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    line = f'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && {setup} && exec "$@"'
    return [*unshare, "sh", "-c", line, "sh", *map(str, command)]


def json_from(command, **options):
    """The last line that a command prints, and the lines before it."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed with status {done.returncode}.")
    lines = done.stdout.splitlines()
    last = max(number for number, line in enumerate(lines) if line.startswith("{"))
    return json.loads(lines[last]), lines[:last]


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def report(rows, as_json=False, **figures):
    """Rows of (measure, result, target). `figures` are for machines only."""
    if as_json:
        print(json.dumps(figures | {"hardware": hardware(), "rows": rows}))
    else:
        print(f"\n{hardware()}\n\n{table(['measure', 'result', 'target'], rows)}")
