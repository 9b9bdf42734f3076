"""`kvmesh experiment` on real replicas, with the faults that the simulator does not have."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.faults import with_faults
from testbed.fleets import KVMESH, Fleet, processes_marked, run_kvmesh
from testbed.models import random_prompt
from testbed.workloads import chats, repeats, write_lines
from tests.fleet.test_demo import OFFLINE

TENANTS = """
[tenants.acme]
api_keys = ["acme-key"]

[tenants.small]
api_keys = ["small-key"]
quota = "2 MiB"
"""
BAD_CHECKSUMS = """
import os
from kvstore import fetching
_bind = fetching.bind
fetching.bind = lambda *given: _bind(*given) ^ os.path.exists(os.environ["FAULT"])
"""
BLOCKS = ("--block-size", 128)
OFF_AND_COLD = (*BLOCKS, "--arms", "off,cold", "--warm-up", 0)


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("experiment")
    (config := folder / "kvmesh.toml").write_text(TENANTS)
    flags = ["--engine", pytestconfig.getoption("engine"), "--dtype", "float32"]
    flags += ["--host-cache", "128MiB", "--max-model-len", 1536, "--verify-share", 0]
    with Fleet(KVMESH_ADMIN_KEY="admin-key", FAULT=str(folder / "fault")) as fleet:
        fleet.start_router("--config", config)
        environment = with_faults(fleet.environment, folder / "faults", BAD_CHECKSUMS)
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags, env=environment)
        fleet.wait_ready("ab")
        yield fleet


@pytest.fixture
def measure(fleet, tmp_path):
    def measure(workload, *flags, url=fleet.url, **variables):
        if not isinstance(workload, str):
            workload = write_lines(tmp_path / "trace.jsonl", workload)
        arguments = ["experiment", workload, "--url", url, "--json", *flags]
        result = run_kvmesh(*arguments, env=fleet.environment | variables, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return measure


@contextlib.contextmanager
def gateway(fleet, hold=0.0, replicas="", edit=lambda body: body):
    """A proxy that may hold answers until `hold` seconds are up, edit requests, or pin them.

    It forwards one at a time, so what is cached does not depend on how busy this machine is.
    """
    arrivals = []

    def forward(request):
        with urllib.request.urlopen(request) as answer:
            return answer, answer.read()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body, headers = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.headers
            is_replayed = self.path == "/v1/completions" and "x-kvmesh-replica" not in headers
            if is_replayed and replicas:
                headers["x-kvmesh-replica"] = replicas[len(arrivals) % len(replicas)]
            if is_replayed:
                arrivals.append(time.monotonic())
                body = json.dumps(edit(json.loads(body))).encode()
                del headers["Content-Length"]
            request = urllib.request.Request(fleet.url + self.path, body or None, dict(headers))
            due = time.monotonic() + hold * is_replayed
            answer, content = in_turn.submit(forward, request).result()
            time.sleep(max(due - time.monotonic(), 0))
            with contextlib.suppress(ConnectionError):
                self.send_response(200)
                for name in ("Content-Type", "x-request-id"):
                    self.send_header(name, answer.headers.get(name, ""))
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with (
        ThreadPoolExecutor(1) as in_turn,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", arrivals
        finally:
            server.shutdown()


def found(figures):
    return figures["diagnosis"]["finding"], figures["diagnosis"]["cause"]


def reused(samples):
    return [sample.get("local_tokens", 0) + sample.get("peer_tokens", 0) for sample in samples]


def test_arms_neither_warm_each_other_nor_purge_the_fleet(fleet, measure, tmp_path):
    production = random_prompt(300, "production")
    fleet.complete(production, key="acme-key")
    lines = repeats(documents=1, rounds=4, blocks=3, apart_ms=300, block_size=128)
    lines[3]["tenant"] = "another"
    with gateway(fleet, replicas="aba") as (url, _):
        flags = (*BLOCKS, "--arms", "off,cold,warm,local")
        figures = measure(lines, *flags, url=url, KVMESH_API_KEY="acme-key")
    samples = figures["samples"]
    assert {name: reused(arm) for name, arm in samples.items()} == {
        "off": [0, 0, 0],
        "cold": [0, 384, 0],
        "warm": [384, 384, 0],
        "local": [0, 384, 0],
    }
    assert [arm["warm_up"]["requests"] for arm in figures["arms"].values()] == [0, 0, 1, 1]
    for sample in samples["warm"]:
        record = fleet.admin(f"/admin/requests/{sample['id']}").body
        assert (record["tenant"], record["prompt_tokens"]) == ("acme", 512)
        assert sum(sample["parts_ms"].values()) == pytest.approx(sample["ttft_ms"])
        assert sample["ttft_ms"] > record["ttft_ms"]
    assert fleet.complete(production, key="acme-key").cached >= 256
    simulating = ["simulate", tmp_path / "trace.jsonl", *BLOCKS, "--policy", "kvmesh", "--json"]
    simulated = run_kvmesh(*simulating, "--profile", fleet.url, env=fleet.environment)
    assert json.loads(simulated.stdout)["setup"]["profile"]["handling"] > 0
    (page,) = tmp_path.glob("kvmesh-experiment-*.html")
    assert json.loads(page.with_suffix(".json").read_text()) == figures


def test_a_buffering_proxy_is_found_and_does_not_slow_the_schedule(fleet, measure):
    lines = repeats(documents=1, rounds=5, blocks=5, apart_ms=150, block_size=128)
    with gateway(fleet, hold=2, replicas="a") as (url, arrivals):
        figures = measure(lines, *OFF_AND_COLD, url=url)
    assert found(figures) == ("same_ttft", "buffering")
    assert arrivals[4] - arrivals[0] < 2


def test_failed_fetches_are_blamed_on_recomputation(fleet, measure):
    lines = repeats(documents=3, rounds=2, blocks=6, apart_ms=200, block_size=128)
    with open(fleet.environment["FAULT"], "w"), gateway(fleet, replicas="ab") as (url, _):
        try:
            figures = measure(lines, *OFF_AND_COLD, url=url)
        finally:
            os.remove(fleet.environment["FAULT"])
    assert figures["arms"]["cold"]["token_shares"]["recomputed"] > 0.3
    assert found(figures) == ("same_prefill", "recomputation")


def test_a_small_quota_is_blamed_on_capacity(fleet, measure):
    lines = repeats(documents=3, rounds=2, blocks=3, apart_ms=150, block_size=128)
    with gateway(fleet, replicas="a") as (url, _):
        figures = measure(lines, *OFF_AND_COLD, url=url, KVMESH_API_KEY="small-key")
    assert found(figures) == ("little_reuse", "capacity")


def test_a_gateway_that_salts_each_request_is_not_blamed_on_the_traffic(fleet, measure):
    lines = repeats(documents=1, rounds=2, blocks=2, apart_ms=1000, block_size=128)
    with gateway(fleet, edit=lambda body: body | {"cache_salt": uuid.uuid4().hex}) as (url, _):
        assert found(measure(lines, *OFF_AND_COLD, url=url)) == ("little_reuse", "not_kept")


def test_real_requests_show_their_template_and_errors_count(measure):
    lines = chats(4, 150, 15, stamp_first=True)
    lines.append(chats(5, 150, 60, stamp_first=True)[4])
    figures = measure(lines, "--arms", "off,cold", "--warm-up", 0, "--timeout", 20)
    assert found(figures) == ("little_reuse", "templates")
    for arm in figures["arms"].values():
        assert (arm["failed"], arm["ttft_ms"]["mean"]["value"] > 4000) == (1, True)
        assert "context length" in next(iter(arm["errors"]))
    assert "does not serve logged-model" in " ".join(figures["notes"])


def test_ctrl_c_keeps_what_was_measured(fleet, tmp_path):
    lines = repeats(documents=1, rounds=2, blocks=1, apart_ms=300, block_size=128)
    trace = write_lines(tmp_path / "trace.jsonl", lines)
    command = [*KVMESH, "experiment", trace, "--url", fleet.url, "--warm-up", 0, *BLOCKS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(map(str, command), env=fleet.environment, cwd=tmp_path, **pipes) as run:
        next(line for line in run.stderr if "cache off: 2 of 2 answered" in line)
        run.send_signal(signal.SIGINT)
        output = run.communicate()[0]
    assert (run.returncode, "The run was interrupted" in output) == (130, True)
    figures = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert (figures["interrupted"], figures["arms"]["off"]["requests"]) == (True, 2)
    assert figures["arms"]["off"]["parts_ms"]["prefill"] > 0


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ([], {"KVMESH_ADMIN_KEY": ""}, "KVMESH_ADMIN_KEY"),
        (["--timeout", "0.001"], {}, "No token came for 0.001 s"),
    ],
)
def test_what_stops_a_run_is_said_in_a_line(fleet, tmp_path, flags, variables, cause):
    environment = fleet.environment | variables
    result = run_kvmesh("experiment", "--url", fleet.url, *flags, env=environment, cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert cause in result.stderr.splitlines()[-1]


def test_with_no_fleet_it_starts_the_demos_and_leaves_nothing(tiny_model, tmp_path):
    # In a network of its own, so that it cannot find a fleet of the user's at the default address.
    if not shutil.which("ip") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("needs iproute2 and network namespaces")
    marker = uuid.uuid4().hex
    variables = {"MARKER": marker, "KVMESH_HOST_CACHE": "64MiB", "KVMESH_ENGINE": "transformers"}
    variables |= {"KVMESH_MAX_MODEL_LEN": "1536", "KVMESH_URL": ""}
    result = subprocess.run(
        [*OFFLINE, *KVMESH, "experiment", "--model", tiny_model, "--requests", "6"],
        env=os.environ | variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Measured: 6 requests of multi-turn on 2 replicas" in result.stdout
    off, cold, warm = json.loads(next(tmp_path.glob("*.json")).read_text())["arms"].values()
    assert 0 == off["token_reuse"] < cold["token_reuse"] < warm["token_reuse"]
    assert processes_marked(marker) == []
