"""Whole fetches between two processes, on one host or two, by whatever transport NIXL finds.

Run `lend` on one host and `fetch` on the other, with the same Redis, sizes and
KVMESH_CLUSTER_SECRET. `lend` runs until it is stopped.
"""

import argparse
import asyncio
import contextlib
import os
import re
import signal
import sys

import torch
import uvloop
from measure import json_from, report, script, speed
from scattered import BLOCK_SIZES, Scattered, plain_copy

from kvmesh.private_redis import private_redis
from kvstore.children import child_process
from kvstore.errors import KVMeshError
from kvstore.index import Index
from testbed.stores import eventually

LENDER_WAIT_SECONDS = 120


async def join(stack, arguments, block_bytes):
    node = Scattered(
        arguments.role,
        arguments.redis,
        arguments.mib << 20,
        block_bytes,
        device_tier=arguments.device_tier,
        device=arguments.device,
        host=arguments.host,
        secret=os.environ.get("KVMESH_CLUSTER_SECRET", ""),
    )
    stack.push_async_callback(node.close)
    await node.store.start()
    return node


async def lend(arguments):
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with contextlib.AsyncExitStack() as stack:
        for block_bytes in BLOCK_SIZES.values():
            node = await join(stack, arguments, block_bytes)
            await node.store.save(node.chain, len(node.pages), node.pages)
        await stopped.wait()


async def fetch(arguments):
    async with contextlib.AsyncExitStack() as stack:
        index = Index(arguments.redis)
        stack.push_async_callback(index.close)
        nodes = {name: await join(stack, arguments, size) for name, size in BLOCK_SIZES.items()}
        for node in nodes.values():
            await wait_for_lender(node, index)
        return {name: await measure(node, arguments) for name, node in nodes.items()}


async def wait_for_lender(node, index):
    async def lends():
        held = await index.lookup(
            node.chain.keys, [peer.card for peer in node.store.peers.usable()]
        )
        return len(node.pages) in held.values()

    try:
        await eventually(lends, LENDER_WAIT_SECONDS)
    except TimeoutError:
        raise KVMeshError(
            "No lender could be read: start `link.py lend` with these sizes."
        ) from None


async def measure(node, arguments):
    copy = plain_copy(node.size, arguments.device, arguments.device)
    rounds = []
    for _ in range(arguments.rounds + 1):
        await node.forget()
        apart = await node.timed_hit()
        await node.forget()
        together = sum(await node.timed_hit(overlapped=True))
        await node.idle()
        rounds.append((*apart, together, copy()))
    names = ("kvmesh", "hand_over", "into_engine", "memcpy")
    columns = zip(names, zip(*rounds[1:], strict=True), strict=True)
    (transport,) = node.store.peers.transports()
    return {name: speed(node.size, seconds) for name, seconds in columns} | {"transport": transport}


def on_this_host(*flags, **environment):
    """Figures by block size, from a lender and a reader of their own."""
    with private_redis() as redis:
        environment = os.environ | environment | {"KVMESH_REDIS": redis.url}
        command = [sys.executable, script("link.py"), *map(str, flags)]
        with child_process([*command, "lend"], env=environment, stdout=sys.stderr):
            result, said = json_from(
                [*command, "fetch", "--json"], env=environment | {"UCX_PROTO_INFO": "y"}
            )
    return {name: result[name] | {"ucx": protocol_in(said)} for name in BLOCK_SIZES}


def protocol_in(lines):
    """UCX's own word on how it does large reads, from the tables that it prints."""
    tables = re.findall(
        r"remote memory read by ucp_get.*?\.\.inf *\|(.*?)\|(.*?)\|", "\n".join(lines), re.S
    )
    return "; ".join(sorted({f"{how.strip()} on {what.strip()}" for how, what in tables}))


def rows_of(title, figures):
    return [
        [
            f"{title}, transport",
            ", ".join(filter(None, (figures["transport"], figures.get("ucx")))),
            "",
        ],
        [f"{title}, fetch", f"{figures['kvmesh']} GB/s", ""],
        [f"{title}, hand-over", f"{figures['hand_over']} GB/s", ""],
        [f"{title}, fetch and hand-over overlapped", f"{figures['into_engine']} GB/s", ""],
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["lend", "fetch"])
    parser.add_argument("--redis", default=os.environ.get("KVMESH_REDIS", ""))
    parser.add_argument("--host", default="127.0.0.1", help="this host's address, for the other")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--device-tier", action="store_true", help="implied by --device cuda")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.mib < 2 or arguments.rounds < 1:
        parser.error("--mib must be at least 2, and --rounds at least 1")
    arguments.device_tier |= arguments.device == "cuda"
    torch.set_num_threads(1)
    if arguments.role == "lend":
        return uvloop.run(lend(arguments))
    results = uvloop.run(fetch(arguments))
    rows = [row for name, figures in results.items() for row in rows_of(name, figures)]
    report(rows, arguments.json, **results)


if __name__ == "__main__":
    try:
        main()
    except KVMeshError as error:
        sys.exit(str(error))
