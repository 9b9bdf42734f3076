"""The data plane beside the hardware's limits and Mooncake Store, in GB/s.

A fetch is timed from the lookup until the blocks stand verified in the reader's store. The first
run installs Mooncake in .venv-mooncake.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import link
import torch
import uvloop
from measure import isolated, json_from, report, script, speed, timed
from scattered import BLOCK_SIZES, Scattered, plain_copy

from kvmesh.private_redis import private_redis
from kvstore.memory import host_memory

ROOT = Path(__file__).parent.parent
MOONCAKE = ROOT / ".venv-mooncake"
MOONCAKE_TUNING = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(2 << 20),
    "MC_STORE_MEMCPY": "1",
    "GLOG_minloglevel": "2",
    "MC_LOG_LEVEL": "ERROR",
}
PLAIN_READ_BYTES = 4 << 20


def install_mooncake():
    """Why Mooncake cannot run here, or None."""
    if subprocess.run(isolated(["true"]), check=False).returncode:
        return "no network namespace"
    if not (MOONCAKE / "installed").exists():
        command = ["sh", ROOT / "scripts/install-mooncake.sh", MOONCAKE]
        if subprocess.run(
            command, stdout=sys.stderr, check=False, env=os.environ | {"PYTHON": sys.executable}
        ).returncode:
            return "it could not be installed"
    return None


def mooncake(holder, size, rounds):
    request = json.dumps([holder, size, BLOCK_SIZES, rounds])
    command = isolated([MOONCAKE / "bin/python", script("mooncake_store.py"), request])
    return json_from(command, env=os.environ | MOONCAKE_TUNING)[0]


def raw_socket(size, rounds):
    """One TCP stream on loopback, from one unbroken buffer to another."""
    source, target = (host_memory(size, pinned=False).numpy().data for _ in range(2))
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        sender = stack.enter_context(socket.create_connection(listener.getsockname()))
        receiver = stack.enter_context(listener.accept()[0])
        thread = stack.enter_context(ThreadPoolExecutor(1))

        def move():
            thread.submit(sender.sendall, source)
            assert receiver.recv_into(target, size, socket.MSG_WAITALL) == size

        return speed(size, [timed(move) for _ in range(rounds + 1)][1:])


async def publish(redis_url, size, block_bytes, rounds):
    node = Scattered("publisher", redis_url, size, block_bytes)
    await node.store.start()
    copy = plain_copy(node.size)
    ours, plain = zip(
        *[(await node.timed_save(), copy()) for _ in range(rounds + 1)][1:], strict=True
    )
    await node.close()
    return {"kvmesh": speed(node.size, ours), "memcpy": speed(node.size, plain)}


async def disk(redis_url, size, block_bytes, rounds, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        node = Scattered("disk", redis_url, size, block_bytes, disk_dir=folder, disk_bytes=size)
        await node.store.start()
        await node.timed_save()
        await node.store.disk.flush()
        buffer, figures = host_memory(node.size, pinned=False).numpy().data, {}
        with next(Path(folder).glob("*/*/rank-0")).open("rb", buffering=0) as file:
            os.fsync(file.fileno())

            def read_plainly():
                for at in range(0, node.size, PLAIN_READ_BYTES):
                    os.preadv(file.fileno(), [buffer[at : at + PLAIN_READ_BYTES]], at)

            for state, advice in (
                ("cold", os.POSIX_FADV_DONTNEED),
                ("cached", os.POSIX_FADV_NORMAL),
            ):
                ours, plain = [], []
                for _ in range(rounds):
                    await node.forget()
                    os.posix_fadvise(file.fileno(), 0, 0, advice)
                    ours.append((await node.timed_hit())[0])
                    os.posix_fadvise(file.fileno(), 0, 0, advice)
                    plain.append(timed(read_plainly))
                figures[state] = {
                    "kvmesh": speed(node.size, ours),
                    "plain": speed(node.size, plain),
                }
        await node.close()
    return figures


def measure(arguments):
    """Figures by block size, and Mooncake's lookup."""
    size, rounds = arguments.mib << 20, arguments.rounds
    flags = ["--mib", arguments.mib, "--rounds", rounds]
    peer = own = {"lookup_us": None} | {name: {"get": None, "put": None} for name in BLOCK_SIZES}
    if reason := install_mooncake():
        print(f"Mooncake is not measured: {reason}.", file=sys.stderr)
    else:
        peer, own = mooncake("peer", size, rounds), mooncake("same", size, rounds)
    same_host = link.on_this_host(*flags)
    tcp, stream = link.on_this_host(*flags, UCX_TLS="tcp"), raw_socket(size, rounds)
    figures = {}
    with private_redis() as redis:
        for name, block_bytes in BLOCK_SIZES.items():
            puts = {"mooncake": peer[name]["put"], "mooncake_own_segment": own[name]["put"]}
            figures[name] = {
                "same_host": same_host[name] | {"mooncake": peer[name]["get"]},
                "tcp": tcp[name] | {"mooncake": peer[name]["get"], "socket": stream},
                "publish": uvloop.run(publish(redis.url, size, block_bytes, rounds)) | puts,
                "disk": uvloop.run(disk(redis.url, size, block_bytes, rounds, arguments.disk_dir)),
            }
    return figures, peer["lookup_us"]


def rows_of(name, figures):
    same_host, tcp, published = figures["same_host"], figures["tcp"], figures["publish"]

    def against(title, path, baseline, target=""):
        ours, theirs = path["kvmesh"], path[baseline]
        result = f"{ours / theirs:.2f}x ({ours} / {theirs} GB/s)" if theirs else "not measured"
        return [f"{name}, {title} / {baseline.replace('_', ' ')}", result, target]

    return [
        *link.rows_of(f"{name}, same host", same_host),
        against("same host", same_host, "memcpy", ">= 0.55"),
        against("same host", same_host, "mooncake", ">= 3"),
        *link.rows_of(f"{name}, TCP", tcp),
        against("TCP", tcp, "mooncake", ">= 1"),
        against("TCP", tcp, "socket", "aim 0.9"),
        against("publish", published, "memcpy", ">= 0.5"),
        against("publish", published, "mooncake", ">= 3"),
        against("publish", published, "mooncake_own_segment"),
        *(
            against(f"disk, {state}", path, "plain", ">= 0.8")
            for state, path in figures["disk"].items()
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--disk-dir", default="/var/tmp", help="a folder on the disk to measure")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    figures, lookup = measure(arguments)
    rows = [row for name in figures for row in rows_of(name, figures[name])]
    rows.append(["Mooncake's lookup, 512 blocks", f"{lookup} us" if lookup else "not measured", ""])
    # The top level of the JSON is for the smaller blocks, which are the harder case.
    report(rows, arguments.json, **figures["360 KiB"], by_block_size=figures)


if __name__ == "__main__":
    main()
