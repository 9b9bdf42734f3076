"""What the router itself costs: a real one, with Redis, before an engine that does nothing."""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import random
import statistics
import time
from pydoc_data.topics import topics

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from measure import report
from transformers import AutoTokenizer

from kvstore import http
from kvstore.identity import Identity
from kvstore.index import Index
from kvstore.keys import BlockChain
from kvstore.network import free_port
from kvstore.rpc import bind_server
from kvstore.rules import revision
from kvstore.stubs import kvmesh_pb2_grpc
from kvstore.stubs.kvmesh_pb2 import Card, Costs, Description, Empty, Status
from kvstore.vocabulary import describe_tokenizer
from router.keying import Query
from router.placement import Placer
from router.replica import Replica
from router.ticket import Sighting
from testbed.fleets import Fleet, wait_until
from testbed.models import REAL_MODEL, random_prompt
from testbed.stores import IDENTITY

CHUNK = http.event({"id": "0" * 32, "model": "model", "choices": [{"index": 0, "text": " word"}]})
STREAMS, CHUNKS = 64, 1000


def status(**fields):
    costs = Costs(a=28e-6, b=1e-9, overhead=2e-3, load=2.6e-6, fetch=5e-6, fetch_overhead=1e-3)
    tiers = [Status.Tier(name="host", free=60_000)]
    return Status(tiers=tiers, costs=costs, kv_tokens=400_000, peers=1, **fields)


def description(identity: Identity, **fields):
    encoded = msgspec.json.encode(identity)
    return Description(
        model="model", identity=encoded, max_model_len=1 << 18, engine_blocks=25_000, **fields
    )


class IdleEngine(kvmesh_pb2_grpc.ReplicaServicer):
    """Answers at once, with `max_tokens` chunks that are `pause` seconds apart."""

    class Request(msgspec.Struct):
        max_tokens: int
        pause: float = 0.0

    def __init__(self, described):
        self.described, self.policy = described, ""

    async def Describe(self, request, context):
        return self.described

    async def Configure(self, request, context):
        self.policy = revision(request.lineage, request.version)
        return Empty()

    async def Watch(self, request, context):
        while True:
            yield status(policy=self.policy)
            await asyncio.sleep(1)

    async def complete(self, call):
        request = http.decode(await call.read(), self.Request)
        response = web.StreamResponse(headers={"Content-Type": http.EVENT_STREAM})
        await response.prepare(call)
        for _ in range(request.max_tokens):
            await response.write(CHUNK)
            await asyncio.sleep(request.pause)
        return response

    async def serve(self, port, redis_url):
        async def health(call):
            return web.Response()

        app = http.application()
        app.add_routes(
            [web.post("/v1/chat/completions", self.complete), web.get("/health", health)]
        )
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        server, address = bind_server("127.0.0.1")
        kvmesh_pb2_grpc.add_ReplicaServicer_to_server(self, server)
        await server.start()
        index = Index(redis_url)
        card = Card(replica="a", incarnation="a", address=address, identity=b"a", tiers=["host"])
        while True:
            await index.members(heartbeat=card)
            await asyncio.sleep(1)


def run_engine(port, redis_url, vocabulary):
    described = description(IDENTITY, url=f"http://127.0.0.1:{port}", vocabulary=vocabulary)
    uvloop.run(IdleEngine(described).serve(port, redis_url))


class Prompts:
    """English in a new order each time, cut to a number of tokens."""

    def __init__(self, tokenizer):
        lines = [" ".join(line.split()) for text in topics.values() for line in text.splitlines()]
        self.lines = [line for line in lines if line]
        self.tokenizer, self.random = tokenizer, random.Random(0)

    def body(self, tokens, **fields):
        text = "\n".join(self.random.choices(self.lines, k=tokens // 6 + 10))
        end = self.tokenizer(text, return_offsets_mapping=True)["offset_mapping"][tokens][0]
        messages = [{"role": "user", "content": text[:end]}]
        return msgspec.json.encode(
            {"model": "model", "messages": messages, "max_tokens": 1} | fields
        )


async def arrivals(session, url, body):
    """When each read of the answer ended, from the start of the request."""
    started, times = time.perf_counter(), []
    async with session.post(f"{url}/v1/chat/completions", data=body) as answer:
        assert answer.status == 200, await answer.text()
        async for _ in answer.content.iter_any():
            times.append(time.perf_counter() - started)
    return times


async def added_time(session, router, engine, prompts):
    added = {"an unseen": [], "a repeated": []}
    for body in [prompts.body(8192) for _ in range(120)]:
        for kind in added:
            direct = (await arrivals(session, engine, body))[0]
            added[kind].append((await arrivals(session, router, body))[0] - direct)
    return [
        [
            f"added to {kind} 8k-token prompt",
            f"{1e3 * statistics.median(times[20:]):.2f} ms",
            target,
        ]
        for (kind, times), target in zip(added.items(), ("<= 3", "<= 1"), strict=True)
    ]


async def stall(session, router, prompts):
    rows, ticking = [], prompts.body(8, max_tokens=800, pause=0.002)
    for name, count in (("alone", 0), ("beside ten 128k-token prompts", 10)):
        bodies = [prompts.body(131_072) for _ in range(count)]
        stream = asyncio.create_task(arrivals(session, router, ticking))
        for body in bodies:
            await asyncio.sleep(0.02)
            await arrivals(session, router, body)
        times = await stream
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        rows.append([f"longest gap in a stream of 2 ms tokens, {name}", f"{1e3 * gap:.1f} ms", ""])
    return rows


async def relay_rate(session, router, prompts, process):
    """Counts the client's reads, so chunks that the network merged count once."""
    body = prompts.body(8, max_tokens=CHUNKS, pause=0.001)
    started, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    streams = await asyncio.gather(*(arrivals(session, router, body) for _ in range(STREAMS)))
    seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
    reads = sum(map(len, streams))
    return [
        [
            "chunks relayed, with client and engine on the same cores",
            f"{STREAMS * CHUNKS / seconds:,.0f} a second",
            ">= 20,000",
        ],
        ["separate reads of them, for a second of router CPU", f"{reads / cpu:,.0f}", ">= 20,000"],
    ]


async def choice_time(count=256):
    """Every replica is busy decoding and has the system prompt, and one has most of the rest."""
    rng, system, replicas = random.Random(0), random_prompt(1024, 0), []
    for number in range(count):
        load = status(decoding=rng.randrange(32), running_tokens=rng.randrange(300_000))
        load.costs.a *= rng.uniform(0.9, 1.1)
        replicas.append(Replica(Card(replica=str(number)), description(IDENTITY), None, load))
        replicas[-1].sent.insert(BlockChain(IDENTITY, system).keys)
    placer, times = Placer(Index("redis://127.0.0.1")), []
    for turn in range(200):
        keys = BlockChain(IDENTITY, system + random_prompt(7168, turn + 1)).keys
        found = {replica: Sighting(keys, 8193, 64) for replica in replicas}
        found[rng.choice(replicas)].stored = 400
        query, started = Query(str(turn), "", "/v1/completions", b"", ""), time.perf_counter()
        async with placer.book(query, found, lambda replica: True):
            times.append(time.perf_counter() - started)
    return [[f"a choice among {count} replicas", f"{1e3 * statistics.median(times):.2f} ms", "< 1"]]


async def measure(fleet, engine, prompts):
    async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:
        return [
            *await added_time(session, fleet.url, engine, prompts),
            *await stall(session, fleet.url, prompts),
            *await relay_rate(session, fleet.url, prompts, fleet.process_tree("router")[0]),
            *await choice_time(),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="whose tokeniser to use")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    tokenizer, port = AutoTokenizer.from_pretrained(arguments.model), free_port()
    tokenizer.model_max_length = 1 << 30
    with Fleet("model").start_router() as fleet:
        options = (port, fleet.redis.url, describe_tokenizer(tokenizer))
        engine = multiprocessing.get_context("spawn").Process(target=run_engine, args=options)
        engine.start()
        fleet.callback(engine.kill)

        def ready():
            with contextlib.suppress(OSError):
                return fleet.call("/health").status == 200

        wait_until(ready, 120)
        rows = uvloop.run(measure(fleet, f"http://127.0.0.1:{port}", Prompts(tokenizer)))
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
