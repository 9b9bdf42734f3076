"""Mooncake Store on the blocks of transfer.py, which runs this in Mooncake's own environment.

Mooncake listens on every interface, so run it only in a namespace that has just loopback.
"""

import ctypes
import json
import mmap
import random
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from mooncake.store import MooncakeDistributedStore

MASTER = ("127.0.0.1", 50051)
LOOKUP_KEYS = 512


def connect(port, segment_bytes):
    store = MooncakeDistributedStore()
    master = "{}:{}".format(*MASTER)
    failed = store.setup(
        f"127.0.0.1:{port}", "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", master
    )
    assert not failed, failed
    return store


def wait_for_master():
    for _ in range(200):
        with socket.socket() as probe:
            if not probe.connect_ex(MASTER):
                return
        time.sleep(0.05)
    sys.exit("Mooncake's master did not start.")


def timed(call, *arguments):
    started = time.perf_counter()
    results = call(*arguments)
    seconds = time.perf_counter() - started
    assert min(results) >= 0, results
    return seconds


def measure(store, size, block_sizes, rounds):
    memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(base, 1, 2 * size)
    assert not store.register_buffer(base, 2 * size)
    figures = {}
    for name, block in block_sizes.items():
        count, puts, gets = size // block, [], []
        places = [base + 2 * block * slot for slot in range(count)]
        for turn in range(rounds + 1):
            keys = [random.randbytes(32).hex() for _ in range(count)]
            ctypes.memset(places[-1], turn + 2, block)
            puts.append(timed(store.batch_put_from, keys, places, [block] * count))
            ctypes.memset(places[-1], 0, block)
            gets.append(timed(store.batch_get_into, keys, places, [block] * count))
            assert memory[places[-1] - base + block - 1] == turn + 2
            store.remove_all(True)
        figures[name] = {
            call: round(count * block / statistics.median(seconds[1:]) / 1e9, 2)
            for call, seconds in (("put", puts), ("get", gets))
        }
    keys = [random.randbytes(32).hex() for _ in range(LOOKUP_KEYS)]
    timed(store.batch_put_from, keys, [base] * len(keys), [64] * len(keys))
    lookups = [timed(store.batch_is_exist, keys) for _ in range(500)]
    return figures | {"lookup_us": round(1e6 * statistics.median(lookups))}


def main(holder, size, block_sizes, rounds):
    """The `holder` of the blocks is a "peer" process, or the "same" one that puts and gets."""
    if holder == "serve":
        store = connect(12001, 2 * size)
        print("ready", flush=True)
        sys.stdin.read()
        return
    master = Path(sys.executable).with_name("mooncake_master")
    children = [subprocess.Popen([master, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"])]
    try:
        wait_for_master()
        if holder == "peer":
            command = [sys.executable, __file__, json.dumps(["serve", size, {}, 0])]
            children.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert b"ready\n" in children[-1].stdout
        store = connect(12002, 0 if holder == "peer" else 2 * size)
        print(json.dumps(measure(store, size, block_sizes, rounds)), flush=True)
        store.close()
    finally:
        for child in children:
            child.kill()
            child.wait()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
