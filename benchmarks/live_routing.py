"""Two real vLLM replicas under aiperf: kvmesh beside other routers, and beside its own simulation.

The workload is conversations of a few turns, most of them about one document. The other routers
use `cache_aware` in front of plain vLLM. Run it with .venv-vllm's Python, and give the `bin`
folders of virtual environments that have aiperf, sglang-router and vllm-router.

The model has random weights and is small enough for a CPU. The rate is set from a timed turn, so
that the two replicas would be busy for the share `--load` of the time.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from measure import report
from transformers import AutoTokenizer

from kvmesh.simulate.profile import RECORDS_PATH, profile_of_fleet
from kvmesh.simulate.run import Setup, simulate_policy
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace
from kvstore.children import child_process
from kvstore.network import free_port
from testbed.fleets import START_SECONDS, Fleet, wait_until
from testbed.models import REAL_MODEL, random_prompt, save_random_model
from testbed.vllm_servers import Server
from testbed.workloads import conversations, write_lines

BLOCK = 128
TURNS = 2.1
WARM_UP = (300, 1000)
ENGINE_FLAGS = ["--kv-cache-memory-bytes", "1G"]
MAX_LENGTH = ["--max-model-len", 8192, "--dtype", "float32"]
PEERS = {"sglang-router": "sglang_router", "vllm-router": "vllm_router"}


def workload(path, seconds, rate, first_id):
    """Each arm has the same schedule and other text, so that none finds another's cache."""
    lines = conversations(
        round(rate * seconds / TURNS),
        seconds,
        first_blocks=4,
        document_blocks=16,
        document_share=0.8,
        think_seconds=8,
        answer_tokens=8,
        block_size=BLOCK,
        longest=48,
    )
    for line in lines:
        line["hash_ids"] = [first_id + block for block in line["hash_ids"]]
    return write_lines(path, lines)


def send(aiperf, url, trace):
    """aiperf's TTFT statistics, in ms."""
    folder = trace.with_suffix("")
    command = [
        aiperf / "aiperf",
        "profile",
        "--model",
        "model",
        "--tokenizer",
        REAL_MODEL,
        "--url",
        url,
    ]
    command += ["--endpoint-type", "completions", "--streaming", "--input-file", trace]
    command += ["--custom-dataset-type", "mooncake_trace", "--fixed-schedule"]
    command += ["--isl-block-size", BLOCK, "--extra-inputs", "ignore_eos:true", "--ui", "none"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", folder]
    command += ["--workers-max", 1, "--record-processors", 1, "--use-server-token-count"]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    result = json.loads((folder / "profile_export_aiperf.json").read_text())
    sent = len(trace.read_text().splitlines())
    assert result["request_count"]["avg"] == sent, "some requests failed"
    return result["time_to_first_token"]


def warm(fleet, **options):
    for length in WARM_UP:
        fleet.complete(random_prompt(length, str(options)), **options)


def save_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokenizer.save_pretrained(save_random_model(folder, vocab_size=len(tokenizer)))
    return folder


def time_turn(fleet):
    """The usual request: a cached history, a block and a half that is new, and a short answer."""
    history, seconds = random_prompt(19 * BLOCK, "history"), []
    for turn in range(4):
        started = time.monotonic()
        fleet.complete(history + random_prompt(3 * BLOCK // 2, turn), "a", max_tokens=9)
        seconds.append(time.monotonic() - started)
    return sorted(seconds)[1]


def run_kvmesh(aiperf, model, trace, seconds, load):
    with Fleet("model").start_router() as fleet:
        for name in "ab":
            flags = ["--engine", "vllm", "--host-cache", "1GiB", *MAX_LENGTH, "--", *ENGINE_FLAGS]
            fleet.start_worker(name, model, *flags)
        fleet.wait_ready("ab")
        for name in "ab":
            warm(fleet, replica=name)
        rate = 2 * load / time_turn(fleet)
        live = send(aiperf, fleet.url, workload(trace, seconds, rate, 0)) | {"rate": rate}
        live["split"] = [len(trace.read_text().splitlines())]
        for name, replica in fleet.replicas().items():
            print(name, replica["counters"], file=sys.stderr)
        records = fleet.admin(RECORDS_PATH).body["records"]
        profile = profile_of_fleet(list(fleet.replicas().values()), records)
    print(profile, file=sys.stderr)
    requests = read_trace(trace, BLOCK, tokeniser(None)).requests()
    return live, simulate_policy(requests, "kvmesh", Setup(BLOCK, 2, profile=profile))["ttft_ms"]


@contextlib.contextmanager
def plain_replicas(model):
    with Server("model") as first, Server("model") as second:
        for server in (first, second):
            server.launch(model, *MAX_LENGTH, *ENGINE_FLAGS, stdout=sys.stderr)
        for server in (first, second):
            server.wait_served()
            warm(server)
        yield [first, second]


@contextlib.contextmanager
def peer_router(folder, package, urls):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [folder / "python", "-m", f"{package}.launch_router", "--policy", "cache_aware"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *urls]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]

    def has_both():
        with contextlib.suppress(OSError):
            workers = urllib.request.urlopen(f"{url}/workers").read().decode()
            return all(worker in workers for worker in urls)

    with child_process(list(map(str, command)), stdout=sys.stderr):
        wait_until(has_both, START_SECONDS)
        yield url


def describe(name, ttft):
    print(name, ttft, file=sys.stderr)
    result = f"mean {ttft['avg']:,.0f} ms, p50 {ttft['p50']:,.0f}, p99 {ttft['p99']:,.0f}"
    return [f"{name}, TTFT of {' + '.join(map(str, ttft['split']))} requests", result, ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("aiperf", *PEERS):
        parser.add_argument(f"--{name}", metavar="BIN", type=Path, required=name == "aiperf")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--load", type=float, default=0.5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    peers = {name: vars(arguments)[package] for name, package in PEERS.items()}
    peers = {name: folder for name, folder in peers.items() if folder}
    with tempfile.TemporaryDirectory() as scratch:
        model, trace = save_model(Path(scratch, "model")), Path(scratch, "0.jsonl")
        ours, simulated = run_kvmesh(
            arguments.aiperf, model, trace, arguments.seconds, arguments.load
        )
        traces = (
            workload(Path(scratch, f"{arm}.jsonl"), arguments.seconds, ours["rate"], arm * 10**6)
            for arm in range(1, 1 + len(peers))
        )
        print("simulated", simulated, file=sys.stderr)
        agreement = f"{simulated['mean']:,.0f} ms, {simulated['mean'] / ours['avg']:.2f} of live"
        rows = [describe("kvmesh", ours), ["kvmesh, simulated mean", agreement, "0.75 to 1.25"]]
        with plain_replicas(model) if peers else contextlib.nullcontext() as servers:
            for name, folder in peers.items():
                before = [server.metric("request_success_total") for server in servers]
                with peer_router(folder, PEERS[name], [server.url for server in servers]) as url:
                    theirs = send(arguments.aiperf, url, next(traces))
                after = [server.metric("request_success_total") for server in servers]
                theirs["split"] = [round(b - a) for a, b in zip(before, after, strict=True)]
                ratio = f"{ours['avg'] / theirs['avg']:.2f}"
                rows += [describe(name, theirs), [f"kvmesh / {name}, mean", ratio, "<= 0.5"]]
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
