"""Every command and route, on a fleet of two tiny replicas: at a usual size, then ten times that.

The model is tiny so that the times are kvmesh's own. `experiment` and `demo` last as long as
their workloads, and startup.py times `serve`.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import uuid
from pathlib import Path

import aiohttp
from measure import report, timed

from kvmesh.client import FleetClient
from testbed.adapters import save_random_adapter
from testbed.fleets import Fleet, run_kvmesh
from testbed.models import save_random_model
from testbed.workloads import conversations, write_lines

USUAL = {
    "tenants": 100,
    "adapters": 4,
    "tokens": 700,
    "streams": 16,
    "records": 1000,
    "conversations": 400,
}
ADMIN = {"Authorization": "Bearer admin"}
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256}


class Sweep:
    def __init__(self, fleet, model, folder):
        self.fleet, self.model, self.folder = fleet, model, folder
        self.times, self.keys, self.adapters, self.sent = {}, [], [], 0

    def note(self, name, seconds):
        self.times.setdefault(name, []).append(seconds)
        print(f"{name}: {1e3 * seconds:.1f} ms", file=sys.stderr)

    async def ask(self, path, body=None):
        url, method = self.fleet.url + path, "GET" if body is None else "POST"
        async with self.session.request(method, url, json=body) as answer:
            content = await answer.read()
            assert answer.ok, (path, content)
            return content

    async def route(self, path, body=None, name="", times=3):
        """`body` may be a function, for one that differs each time."""
        clock, seconds = asyncio.get_running_loop().time, []
        for _ in range(times):
            sent, started = body() if callable(body) else body, clock()
            content = await self.ask(path, sent)
            seconds.append(clock() - started)
        self.note(name or f"{'GET' if body is None else 'POST'} {path}", statistics.median(seconds))
        return content

    def command(self, name, *arguments):
        self.note(f"kvmesh {name}", timed(lambda: self.fleet.command(*name.split(), *arguments)))

    def offline(self, name, *arguments):
        def run():
            done = run_kvmesh(*name.split(), *arguments, env=self.fleet.environment)
            assert done.returncode == 0, done.stderr

        self.note(f"kvmesh {name}", timed(run))

    async def grow(self, size):
        def tenant():
            return {"tenant": f"tenant-{len(self.keys)}"}

        while len(self.keys) < size["tenants"] - 3:
            self.keys.append(json.loads(await self.ask("/admin/keys", tenant()))["key"])
        await self.route("/admin/keys", tenant)
        while (number := len(self.adapters)) < size["adapters"]:
            self.adapters.append(save_random_adapter(self.model, self.folder / str(number), number))
            loading = {"lora_name": f"adapter-{number}", "lora_path": str(self.adapters[-1])}
            if number + 1 < size["adapters"]:
                await self.ask("/v1/load_lora_adapter", loading)
        await self.route("/v1/load_lora_adapter", loading, times=1)

        async def send_some():
            while self.sent < size["records"]:
                self.sent += 1
                key = {"Authorization": f"Bearer {self.keys[self.sent % len(self.keys)]}"}
                body = {"model": "tiny", "prompt": f"{self.sent:<20}", "max_tokens": 1}
                url = self.fleet.url + "/v1/completions"
                async with self.session.post(url, json=body, headers=key) as answer:
                    assert answer.ok, await answer.text()

        await asyncio.gather(*(send_some() for _ in range(32)))

    async def generate(self, size):
        def text():
            return (uuid.uuid4().hex * size["tokens"])[: size["tokens"]]

        def chat():
            messages = [{"role": "user", "content": text()}]
            return {"model": "tiny", "messages": messages, "max_tokens": 1}

        await self.route("/v1/chat/completions", chat, "chat, a miss")
        await self.route("/v1/chat/completions", (cached := chat()), "chat, a hit", times=5)
        body = {"model": "adapter-0", "prompt": text(), "max_tokens": 1}
        await self.route("/v1/completions", body, "completion under an adapter, a hit", times=5)
        if self.fleet.replicas()["replica-0"]["identity"]["engine"] == "vllm":
            await self.route("/v1/messages", cached, "POST /v1/messages, a hit")
            asking = {"model": "tiny", "input": cached["messages"], "max_output_tokens": 1}
            await self.route("/v1/responses", asking, "POST /v1/responses, a hit")
            await self.route("/tokenize", {"model": "tiny", "prompt": text()})
        body = {"model": "tiny", "max_tokens": 32, "ignore_eos": True, "temperature": 0}
        async with FleetClient(self.fleet.url, "admin") as client:
            streams = [body | {"prompt": f"{number}"} for number in range(size["streams"])]
            answers = await asyncio.gather(*map(client.timed_completion, streams))
        self.note("streams of 32 tokens, until the last ends", max(a.seconds for a in answers))
        return cached, chat()

    async def observe(self, size, requests):
        for path in ("/health", "/v1/models", "/metrics", "/dashboard"):
            await self.route(path)
        for name in ("replicas", "adapters", "keys", "overview", "trace"):
            await self.route(f"/admin/{name}")
        listed = await self.route(
            f"/admin/requests?limit={size['records']}", name="GET all records"
        )
        ids = [record["id"] for record in json.loads(listed)["records"]]
        await self.route("/admin/requests", {"ids": ids})
        await self.route(f"/admin/requests/{ids[0]}", name="GET /admin/requests/ID")
        files = [self.folder / name for name in ("one.json", "other.json")]
        for file, request in zip(files, requests, strict=True):
            file.write_text(json.dumps(request))
        self.command("explain", *files)
        for name in ("status", "doctor", "verify", "key list", "adapter list"):
            self.command(name)

    def change(self, size):
        self.command("key add", "tenant-0")
        self.command("key revoke", self.fleet.admin("/admin/keys").body["keys"][-1]["id"])
        newer = save_random_adapter(self.model, self.folder / uuid.uuid4().hex, size["tokens"])
        self.command("adapter load", "adapter-0", newer)
        self.command("adapter rollback", "adapter-0")
        self.command("adapter unload", f"adapter-{size['adapters'] - 1}")
        for name in ("sharing off", "sharing on", "purge", "scale 3", "scale 2"):
            self.command(name)
        self.offline("adapter stage", newer, "--state-dir", self.folder / "state")
        self.offline("--help")
        lines = conversations(
            size["conversations"], size["conversations"] / 6, tenants=40, adapters=100
        )
        self.offline("simulate", write_lines(self.folder / "trace", lines), "--policy", "kvmesh")

    async def run(self):
        async with aiohttp.ClientSession(headers=ADMIN) as self.session:
            for times in (1, 10):
                await self.grow(size := {name: times * count for name, count in USUAL.items()})
                await self.observe(size, await self.generate(size))
                self.change(size)
        self.command("weights update", save_random_model(self.folder / "new", seed=1, **SMALL))
        return [
            [name, " / ".join(f"{1e3 * each:,.1f}" for each in seconds) + " ms", ""]
            for name, seconds in self.times.items()
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(KVMESH_ADMIN_KEY="admin") as fleet:
        model = save_random_model(Path(scratch, "model"), **SMALL)
        flags = ["--engine", arguments.engine, "--dtype", "float32", "--host-cache", "256MiB"]
        fleet.serve(model, *flags, "--enable-lora", "--record-blocks")
        rows = asyncio.run(Sweep(fleet, model, Path(scratch)).run())
    sizes = ", ".join(f"{count:,} {name}" for name, count in USUAL.items())
    report([["usual / ten times", sizes, ""], *rows], arguments.json)


if __name__ == "__main__":
    main()
