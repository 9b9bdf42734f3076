"""Real vLLM servers, called directly: hits beside LMCache's, and the cost with no reuse at all.

Five servers run side by side: two with kvmesh, two with LMCache, and one with no connector. Each
round sends the same new prompts to each arm in turn, so the ratios are of pairs.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from measure import median_ms, paired_ratio, report

from kvmesh.client import FleetClient
from kvmesh.private_redis import private_redis
from kvstore.checkpoint import locate_model
from kvstore.children import child_process
from kvstore.network import free_port
from testbed.fleets import START_SECONDS, wait_until
from testbed.models import REAL_MODEL, random_prompt
from testbed.vllm_servers import Server, connector_flags
from worker.vllm.arguments import private_environment

LMCACHE = Path(__file__).parent.parent / ".venv-lmcache/bin"
FLAGS = ["--max-model-len", 8192, "--kv-cache-memory-bytes", "1G"]
# Prompt tokens, clients and rounds. 256 ends on a block's edge, and 258 does not.
HITS = [(256, 1, 10), (258, 1, 10), (2050, 1, 8), (8000, 1, 2), (2050, 8, 1)]
# The same, and answer tokens.
MISSES = [(256, 1, 16, 8), (2050, 1, 4, 8), (256, 8, 4, 16)]
# Both caches save in the background. A hit is timed once they are idle.
SETTLE_SECONDS = 0.2


def start_lmcache(stack):
    """One shared server, which is LMCache's quickest way to share between two engines."""
    port, private = free_port(), private_environment(True) | {"LMCACHE_TRACK_USAGE": "false"}
    command = [LMCACHE / "lmcache", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--http-host", "127.0.0.1", "--http-port", free_port(), "--l1-size-gb", 2]
    command += [
        "--eviction-policy",
        "LRU",
        "--chunk-size",
        128,
        "--supported-transfer-mode",
        "auto",
    ]
    options = {"env": os.environ | private, "stdout": sys.stderr}
    stack.enter_context(child_process(list(map(str, command)), **options))

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    wait_until(listens, START_SECONDS)
    transfer = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }
    return ["--kv-transfer-config", json.dumps(transfer)]


def start_servers(stack, model, dtype, arms):
    def start(flags, python=sys.executable):
        server = stack.enter_context(Server("model", LMCACHE_TRACK_USAGE="false"))
        return server.launch(
            model, "--dtype", dtype, *FLAGS, *flags, python=python, stdout=sys.stderr
        )

    ours = connector_flags(redis_url=stack.enter_context(private_redis()).url, host_cache="2GiB")
    servers = {"kvmesh": [start(ours) for _ in range(2)]}
    if "plain" in arms:
        servers["plain"] = [start([])]
    if "LMCache" in arms:
        theirs = start_lmcache(stack)
        servers["LMCache"] = [start(theirs, LMCACHE / "python") for _ in range(2)]
    for group in servers.values():
        for server in group:
            server.wait_served()
            server.complete(random_prompt(300, server.port))
    return servers


async def send(server, prompts, answer_tokens):
    await asyncio.sleep(SETTLE_SECONDS)
    body = {"model": "model", "max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
    async with FleetClient(server.url) as client:
        await client.ask("/version")  # Connects.
        return await asyncio.gather(
            *(client.timed_completion(body | {"prompt": p}) for p in prompts)
        )


def rounds_of(name, tokens, clients, rounds):
    for turn in range(rounds):
        print(f"{name}: round {turn + 1} of {rounds}", file=sys.stderr)
        yield turn, [random_prompt(tokens, f"{name}/{turn}/{n}") for n in range(clients)]


async def measure_hits(servers, tokens, clients, rounds):
    name = f"{tokens} tokens, {clients} client(s)"
    caches = [cache for cache in ("kvmesh", "LMCache") if cache in servers]
    times, same, hit = defaultdict(list), defaultdict(list), defaultdict(list)
    for turn, prompts in rounds_of(name, tokens, clients, rounds):
        # Order and roles alternate, so that neither drift nor a slower process favours an arm.
        roles = {cache: servers[cache][:: -1 if turn % 4 < 2 else 1] for cache in caches}
        await asyncio.gather(*(send(owner, prompts, 1) for owner, _ in roles.values()))  # Untimed.
        for cache in caches[:: -1 if turn % 2 else 1]:
            arms = zip(("local", "peer"), roles[cache], strict=True)
            answers = {arm: await send(server, prompts, 4) for arm, server in arms}
            for arm, timed in answers.items():
                times[cache, arm].append(statistics.mean(answer.ttft for answer in timed))
            for local, peer in zip(answers["local"], answers["peer"], strict=True):
                same[cache].append(local.text == peer.text)
                hit[cache].append(peer.cached_tokens >= local.cached_tokens > 0)
    headline = (tokens, clients) == (2050, 1)
    rows = [[f"{name}, {' '.join(arm)}", median_ms(times[arm]), ""] for arm in times]
    for cache in caches:
        counts = f"{sum(hit[cache])} and {sum(same[cache])} of {len(hit[cache])}"
        rows.append([f"{name}, {cache} peer hits, and outputs equal to local", counts, ""])
    for other, target in ((("kvmesh", "local"), "<= 1.5"), (("LMCache", "peer"), "<= 0.25")):
        if other in times:
            ratio = paired_ratio(times["kvmesh", "peer"], times[other])
            rows.append([f"{name}, kvmesh peer / {' '.join(other)}", ratio, target * headline])
    return rows


async def measure_misses(servers, tokens, clients, rounds, answer_tokens):
    name = f"no reuse, {tokens} tokens, {clients} client(s)"
    ttft, rate = defaultdict(list), defaultdict(list)
    for turn, prompts in rounds_of(name, tokens, clients, rounds):
        for arm in ("kvmesh", "plain")[:: -1 if turn % 2 else 1]:
            answers = await send(
                servers[arm][turn // 2 % len(servers[arm])], prompts, answer_tokens
            )
            assert not any(answer.cached_tokens for answer in answers)
            ttft[arm].append(statistics.mean(answer.ttft for answer in answers))
            rate[arm].append(clients * answer_tokens / max(answer.seconds for answer in answers))
    return [
        [f"{name}, TTFT of plain vLLM", median_ms(ttft["plain"]), ""],
        [f"{name}, TTFT / plain", paired_ratio(ttft["kvmesh"], ttft["plain"]), "<= 1.03"],
        [f"{name}, tokens/s / plain", paired_ratio(rate["kvmesh"], rate["plain"]), ">= 0.97"],
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--arms", nargs="*", default=["LMCache", "plain"], help="beside kvmesh")
    parser.add_argument("--tokens", type=int, nargs="+", help="only the cases of these lengths")
    parser.add_argument("--clients", type=int, nargs="+", help="only the cases with these")
    parser.add_argument("--only", choices=["hits", "misses"])
    parser.add_argument("--rounds", type=int, help="instead of each case's own number")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    cases = [(measure_hits, case) for case in HITS if arguments.only != "misses"]
    if "plain" in arguments.arms and arguments.only != "hits":
        cases += [(measure_misses, case) for case in MISSES]
    with contextlib.ExitStack() as stack:
        servers = start_servers(
            stack, locate_model(arguments.model), arguments.dtype, arguments.arms
        )
        rows = [["model", f"{arguments.model}, {arguments.dtype}", ""]]
        for measure, (tokens, clients, rounds, *rest) in cases:
            if tokens in (arguments.tokens or [tokens]) and clients in (
                arguments.clients or [clients]
            ):
                rows += asyncio.run(
                    measure(servers, tokens, clients, arguments.rounds or rounds, *rest)
                )
                print(*rows, sep="\n", file=sys.stderr)
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
