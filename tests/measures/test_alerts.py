"""The rules and the Grafana dashboard, through Prometheus's own tool."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from testbed.metrics import needs_promtool

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus/alerts.yml"
pytestmark = needs_promtool


def promtool(*arguments):
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def traffic(version, idle, *phases):
    """After `idle` minutes, 60 requests of 100 tokens a minute. A phase is (minutes, reuse)."""
    labels = f'{{tenant="t",model="m",model_version="w",adapter="sql",adapter_version="{version}"}}'
    series = {}
    for name in ("requests", "prompt_tokens", "reused_tokens"):
        values = [0]
        for minutes, reuse in phases:
            step = {"requests": 60, "prompt_tokens": 6000}.get(name, round(6000 * reuse))
            values += [values[-1] + step * minute for minute in range(1, minutes + 1)]
        series[f"kvmesh_{name}_total{labels}"] = "_ " * idle + " ".join(map(str, values))
    return series


def on_replica(name, values, labels=""):
    """Two routers report it."""
    return {f'kvmesh_replica_{name}{{replica="a",instance="{r}"{labels}}}': values for r in "xy"}


def update(new_reuse):
    return traffic("old", 0, (60, 0.3)) | traffic("new", 60, (30, new_reuse))


def adapter(router, version):
    labels = f'instance="{router}",adapter="sql",adapter_version="{version}"'
    return {f"kvmesh_adapter_info{{{labels}}}": "1x20"}


MISMATCHES = "verification_mismatches_total"
# Each has its series, a minute, and the alerts that are firing then.
CASES = {
    "steady": (traffic("old", 0, (90, 0.6)) | on_replica(MISMATCHES, "0x90"), 90, []),
    "mismatch": (on_replica(MISMATCHES, "0x70 1x9"), 75, ["VerificationMismatch"]),
    "mismatch at the start": (on_replica(MISMATCHES, "1x9"), 1, ["VerificationMismatch"]),
    "mismatch long ago": (on_replica(MISMATCHES, "0 1x90"), 80, []),
    "jump with a version": (update(0.9), 70, ["HitsJumpedAfterVersionChange"]),
    "update without a jump": (update(0.35), 70, []),
    "jump without a version": (traffic("old", 0, (60, 0.3), (30, 0.9)), 70, []),
    "first traffic": (traffic("old", 0, (30, 0.9)), 10, []),
    "collapse": (traffic("old", 0, (90, 0.6), (30, 0.1)), 115, ["HitsCollapsed"]),
    "dip after a purge": (traffic("old", 0, (90, 0.6), (5, 0), (25, 0.6)), 105, []),
    "fetches": (on_replica("errors_total", "0+1x20", ',kind="fetch"'), 15, ["FetchesFailing"]),
    "a peer that died": (on_replica("errors_total", "0x5 2x20", ',kind="fetch"'), 13, []),
    "bypasses": (
        on_replica("bypassed_requests_total", "1+1x30", ',reason="media"'),
        20,
        ["RequestsBypassTheStore"],
    ),
    "transport": (on_replica("slow_transport", "1x9"), 6, ["SlowTransport"]),
    "stale replica": (on_replica("stale_adapters", "1x20"), 11, ["ReplicaOnOldAdapterVersion"]),
    "routers agree": (adapter("x", "new") | adapter("y", "new"), 5, []),
    "routers differ": (
        adapter("x", "new") | adapter("y", "old"),
        5,
        ["RoutersDisagreeOnAdapterVersion"],
    ),
}


def test_promtool_accepts_the_rules_and_each_alert_says_what_to_do():
    promtool("check", "rules", RULES)
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    assert all(rule["annotations"]["action"] for rule in rules if "alert" in rule)


@pytest.mark.parametrize("case", CASES)
def test_alerts_fire_on_their_faults_and_only_then(case, tmp_path):
    series, minute, firing = CASES[case]
    expected = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="KVMesh{a}"}}', "value": 1} for a in firing],
    }
    given = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [expected]}
    (path := tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]})
    )
    promtool("test", "rules", path)


def test_every_query_of_the_grafana_dashboard_parses(tmp_path):
    panels = json.loads((DEPLOY / "grafana/dashboards/kvmesh.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert queries
    rules = [
        {"record": f"query{number}", "expr": re.sub(r"\$__\w+", "5m", query)}
        for number, query in enumerate(queries)
    ]
    (path := tmp_path / "rules.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]})
    )
    promtool("check", "rules", path)
