"""Mixed tenants and adapters with a fault every few seconds, and every answer checked.

Replica a is frozen but never killed, so that its memory can be followed from start to end.
"""

import argparse
import http.client
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from measure import report
from redis import Redis

from kvmesh.private_redis import private_redis
from router.observe.journal import KEPT
from testbed.adapters import adapted_reference, save_random_adapter
from testbed.fleets import Fleet, under_load
from testbed.models import Reference, save_random_model
from testbed.traffic import ANSWER_TOKENS, CheckedTraffic

HANG_SECONDS = 60
TENANTS = ("acme", "globex", "initech")


class Soak:
    def __init__(self, fleet, model, folder, flags):
        self.fleet, self.model, self.flags = fleet, model, flags
        self.random, self.counts, self.slowest = random.Random(0), Counter(), 0.0
        fleet.start_router()
        for name in "ab":
            fleet.start_worker(name, model, *flags)
        self.adapters = [save_random_adapter(model, folder / str(seed), seed) for seed in (1, 2, 3)]
        references = [Reference(model), *(adapted_reference(model, a) for a in self.adapters)]
        expected = [CheckedTraffic(reference) for reference in references]
        fleet.wait_ready("ab")
        self.keys = [fleet.admin("/admin/keys", {"tenant": name}).body["key"] for name in TENANTS]
        versions = [None, *(fleet.load_adapter("tuned", adapter) for adapter in self.adapters)]
        self.expected = dict(zip(versions, expected, strict=True))

    def fill_records(self):
        """The router's memory grows until it has as many records as it keeps."""
        body = {"model": self.fleet.model, "prompt": "hi", "max_tokens": 1}
        headers = self.fleet.headers(self.keys[0])
        with ThreadPoolExecutor(16) as clients:
            for _ in range(KEPT):
                clients.submit(self.fleet.call, "/v1/completions", body, headers)

    def request(self, client):
        time.sleep(random.expovariate(4))
        prompts = self.expected[None].prompts
        number = min(int(random.expovariate(0.3)), len(prompts) - 1)
        body = {"model": random.choice([self.fleet.model, "tuned"]), "prompt": prompts[number]}
        body |= {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
        headers = self.fleet.headers(random.choice(self.keys))
        started = time.monotonic()
        reply = self.fleet.call("/v1/completions", body | {"return_token_ids": True}, headers)
        self.slowest = max(self.slowest, seconds := time.monotonic() - started)
        self.counts["hangs"] += seconds > HANG_SECONDS
        if reply.status != 200:
            print(reply.body, file=sys.stderr)
            self.counts["refused"] += 1
            return
        right = self.expected[reply.headers.get("x-kvmesh-adapter")].answers[number]
        self.counts["answers"] += 1
        self.counts["hits"] += reply.body["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        if wrong := (tokens := reply.body["choices"][0]["token_ids"]) != right:
            suits = [str(v)[:12] for v, e in self.expected.items() if e.answers[number] == tokens]
            record = self.fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
            print(f"Wrong: {tokens} for {right}, as under {suits}: {record}", file=sys.stderr)
        self.counts["wrong"] += wrong

    def fault(self):
        faults = [self.freeze_redis, self.restart_redis, self.flush_redis, self.purge]
        faults += [self.update_adapter, self.toggle_sharing, self.disconnect] * 2
        # With both replicas out, refusing would be the right answer.
        if sum(replica["ready"] for replica in self.fleet.replicas().values()) == 2:
            faults += [self.freeze_worker] * 2 + [self.kill_worker] * (self.random.random() < 0.5)
        fault = self.random.choice(faults)
        self.counts["faults"] += 1
        self.counts["kills"] += fault == self.kill_worker
        fault()

    def freeze_worker(self):
        self.fleet.signal(name := self.random.choice("ab"), signal.SIGSTOP)
        time.sleep(self.random.choice([0.5, 2, 8]))
        self.fleet.signal(name, signal.SIGCONT)

    def kill_worker(self):
        self.fleet.signal("b", signal.SIGKILL)
        self.fleet.start_worker("b", self.model, *self.flags)

    def freeze_redis(self):
        self.fleet.redis.process.send_signal(signal.SIGSTOP)
        time.sleep(self.random.choice([0.5, 3]))
        self.fleet.redis.process.send_signal(signal.SIGCONT)

    def restart_redis(self):
        self.fleet.redis.process.kill()
        time.sleep(1)
        address = urlsplit(self.fleet.redis.url)
        self.fleet.redis = self.fleet.enter_context(private_redis(address.port, address.password))

    def flush_redis(self):
        with Redis.from_url(self.fleet.redis.url) as client:
            client.flushall()

    def purge(self):
        self.fleet.admin("/admin/purge", {"tenant": self.random.choice(TENANTS)})

    def update_adapter(self):
        self.fleet.load_adapter("tuned", self.random.choice(self.adapters))

    def toggle_sharing(self):
        for on in (False, True):
            self.fleet.admin("/admin/sharing", {"on": on})

    def disconnect(self):
        body = {"model": "tuned", "prompt": self.expected[None].prompts[0], "max_tokens": 2000}
        connection = http.client.HTTPConnection("127.0.0.1", self.fleet.port)
        connection.request(
            "POST", "/v1/completions", json.dumps(body), self.fleet.headers(self.keys[0])
        )
        time.sleep(self.random.choice([0.002, 0.02, 0.2]))
        connection.close()

    def memory(self):
        """In MiB."""
        sizes = {
            label: sum(process.memory_info().rss for process in self.fleet.process_tree(name))
            for label, name in (("worker", "a"), ("router", "router"))
        }
        with Redis.from_url(self.fleet.redis.url) as client:
            sizes["Redis"] = client.info("memory")["used_memory"]
        return {label: size / 2**20 for label, size in sizes.items()}

    def leaked_slots(self):
        self.fleet.wait_ready("ab")
        try:
            self.fleet.wait_idle()
        except TimeoutError:
            print(self.fleet.replicas(), file=sys.stderr)
        return sum(replica["blocks"]["pinned"] for replica in self.fleet.replicas().values())

    def run(self, seconds):
        self.fill_records()
        samples, started = [], time.monotonic()
        with under_load(self.request, clients=2):
            while (elapsed := time.monotonic() - started) < seconds:
                self.fault()
                time.sleep(self.random.uniform(1, 4))
                if elapsed > seconds * (len(samples) + 1) / 4 - 15:
                    samples.append(self.memory())
                    print(f"{elapsed:.0f} s: {dict(self.counts)}", file=sys.stderr)
        counts = self.counts
        return [
            ["faults", f"{counts['faults']}, with {counts['kills']} kills", ""],
            ["answers checked", f"{counts['answers']}, with {counts['hits']} hits", ""],
            ["wrong answers", counts["wrong"], "0"],
            ["refused", counts["refused"], ""],
            ["hangs", f"{counts['hangs']} (slowest {self.slowest:.1f} s)", "0"],
            ["leaked slots", self.leaked_slots(), "0"],
            *(
                [
                    f"{label} MiB at each quarter",
                    ", ".join(f"{s[label]:.1f}" for s in samples[:4]),
                    "flat",
                ]
                for label in samples[0]
            ),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    flags = ["--engine", arguments.engine, "--dtype", "float32", "--enable-lora"]
    flags += ["--host-cache", "32MiB", "--max-lora-rank", 8]
    with tempfile.TemporaryDirectory() as scratch, Fleet(KVMESH_ADMIN_KEY="admin") as fleet:
        model = save_random_model(Path(scratch, "model"))
        rows = Soak(fleet, model, Path(scratch), flags).run(60 * arguments.minutes)
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
