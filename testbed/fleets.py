"""Fleets of real processes, started as a user would start them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from kvmesh.private_redis import private_redis
from kvstore.children import child_process
from kvstore.network import free_port

KVMESH = [sys.executable, "-m", "kvmesh"]
START_SECONDS = 280


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(0.05)
    return result


class Reply(NamedTuple):
    status: int
    headers: dict
    body: object


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int
    record: dict


class Fleet(contextlib.ExitStack):
    """A router's address, and the processes behind it. They stop when the block ends."""

    def __init__(self, model="tiny", **environment):
        super().__init__()
        self.model, self.port = model, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.state_home = self.enter_context(tempfile.TemporaryDirectory(prefix="kvmesh-state-"))
        self.environment = os.environ | {"XDG_STATE_HOME": self.state_home} | environment
        self.processes, self.tls = {}, None

    def start(self, name, *arguments, prefix=(), **options):
        command = [*prefix, *KVMESH, *map(str, arguments)]
        options = {"env": self.environment} | options
        self.processes[name] = self.enter_context(child_process(command, 30, **options))
        return self.processes[name]

    def serve(self, source, *flags, replicas=2, **options):
        """`kvmesh serve`: Ray, Redis, the replicas and the router."""
        named = ["--served-model-name", self.model, "--replicas", replicas, "--port", self.port]
        self.start("serve", "serve", source, *named, *flags, **options)
        self.wait_ready([f"replica-{number}" for number in range(replicas)])
        return self

    def start_router(self, *flags, redis=None):
        """Redis and `kvmesh router`, for workers to join with no Ray."""
        self.redis = redis or self.enter_context(private_redis())
        self.environment["KVMESH_REDIS"] = self.redis.url
        self.start("router", "router", "--port", self.port, *flags)
        return self

    def start_worker(self, name, source, *flags, **options):
        named = ["--served-model-name", self.model, "--replica-id", name, "--threads", 1]
        return self.start(name, "worker", source, *named, *flags, **options)

    def wait_ready(self, names):
        """Until these replicas serve, and each can read from the others of its identity."""

        def ready():
            for name, process in self.processes.items():
                if name in (*names, "serve", "router") and process.poll() is not None:
                    raise RuntimeError(f"{name} exited with {process.returncode}")
            with contextlib.suppress(OSError):
                found = [r for r in self.replicas().values() if r["ready"] and r["id"] in names]
                sharing = [r["identity"] for r in found if r["cache"] == "shared"]
                return len(found) == len(names) and all(
                    r["peers"] >= sharing.count(r["identity"]) - 1
                    for r in found
                    if r["cache"] == "shared"
                )

        wait_until(ready, START_SECONDS)

    def call(self, path, body=None, headers=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers),
                timeout=START_SECONDS,
                context=self.tls,
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, dict(response.headers), json.load(response))

    def admin(self, path, body=None):
        key = self.environment.get("KVMESH_ADMIN_KEY")
        return self.call(path, body, {"Authorization": f"Bearer {key}"} if key else None)

    def load_adapter(self, name, source, **fields):
        body = {"lora_name": name, "lora_path": str(source)} | fields
        reply = self.admin("/v1/load_lora_adapter", body)
        assert reply.status == 200, reply.body
        return reply.body["version"]

    def command(self, *arguments, status=0):
        """Run `kvmesh ...` against this fleet, and return all that it printed."""
        result = run_kvmesh(*arguments, "--url", self.url, env=self.environment)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def headers(self, key):
        """A tenant's, with the admin key beside it so that requests can be pinned."""
        admin_key = self.environment.get("KVMESH_ADMIN_KEY", "")
        return {"Authorization": f"Bearer {key}", "x-kvmesh-admin-key": admin_key}

    def replicas(self):
        return {
            replica["id"]: replica
            for replica in self.admin("/admin/replicas").body.get("replicas", ())
        }

    def complete(self, prompt, replica=None, key=None, **fields):
        """Eight greedy tokens, unless `fields` say otherwise."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
        body |= {"logprobs": 0, "ignore_eos": True, "return_token_ids": True} | fields
        headers = (self.headers(key) if key else {}) | (
            {"x-kvmesh-replica": replica} if replica else {}
        )
        reply = self.call("/v1/completions", body, headers)
        assert reply.status == 200, reply.body
        choice, usage = reply.body["choices"][0], reply.body["usage"]
        return Answer(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            usage["prompt_tokens_details"]["cached_tokens"],
            self.admin(f"/admin/requests/{reply.headers['x-request-id']}").body,
        )

    def signal(self, name, number):
        """To a worker and its engine's processes."""
        for process in self.process_tree(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait_idle(self):
        """Until no request runs and every slot has come back."""
        wait_until(
            lambda: (
                not any(
                    replica["prefilling"] + replica["decoding"] + replica["blocks"]["pinned"]
                    for replica in self.replicas().values()
                    if replica["ready"]
                )
            )
        )

    def process_tree(self, name):
        root = psutil.Process(self.processes[name].pid)
        return [root, *root.children(recursive=True)]


@contextlib.contextmanager
def under_load(request, clients=3):
    """Calls `request(client)` over and over while the block runs. Any failure is raised."""
    stop = threading.Event()

    def keep_sending(client):
        while not stop.is_set():
            request(client)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(keep_sending, client) for client in range(clients)]
        try:
            yield
        finally:
            stop.set()
        for client in running:
            client.result()


def run_kvmesh(*arguments, **options):
    command = [*KVMESH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS, **options)


def processes_marked(marker):
    """Live processes with `marker` in their environment, whoever their parent now is."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marker.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def temporary_files(processes):
    """The kvmesh folders that these processes name or use, and the shared memory that they map."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            named = [process.cwd(), *process.cmdline(), *process.environ().values()]
            named += [link.laddr for link in process.net_connections("unix")]
            found.update(re.findall(r"/tmp/kvmesh-(?!state)\w{8}\b", " ".join(named)))
            found.update(re.findall(r"/\S+/kvmesh-redis-\w{8}", process.cwd()))
            found.update(m.path for m in process.memory_maps() if m.path.startswith("/dev/shm/"))
    return [path for path in found if os.path.exists(path)]
