import json

import pytest

from kvmesh import options
from kvmesh.cli import parser
from kvmesh.simulate.command import simulate
from testbed.workloads import write_lines


@pytest.fixture
def simulated(tmp_path):
    """Runs `kvmesh simulate --report`, and gives the figures. The page is report.html."""

    def run(lines, *flags, policy="kvmesh", replicas=2, name="trace.jsonl", **profile):
        (tmp_path / "profile.json").write_text(json.dumps(profile))
        flags = [write_lines(tmp_path / name, lines), *flags, "--policy", policy]
        flags += ["--replicas", replicas, "--profile", tmp_path / "profile.json"]
        flags += ["--report", tmp_path / "report.html"]
        simulate(options.resolve(parser().parse_args(["simulate", *map(str, flags)])))
        return json.loads((tmp_path / "report.json").read_text())

    return run
