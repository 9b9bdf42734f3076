"""A program that prints this machine's facts, and then times NIXL between two processes.

It is apart from the doctor so that a crash or a hang in a library is a finding.
"""

import json
import multiprocessing
import os
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

from kvstore import memory
from kvstore.machine import memory_available, memory_limit, tcp_bytes_received
from kvstore.network import LOOPBACK
from kvstore.stubs.kvmesh_pb2 import ArenaInfo

_BLOCKS, _BLOCK_BYTES, _ROUNDS, _FILL = 64, 1 << 20, 4, 7


def main() -> None:
    torch.set_num_threads(1)
    # A fork saves importing torch again. It must come before CUDA starts.
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=_lend, args=[theirs], daemon=True).start()
    theirs.close()
    _say(
        gpus=[torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
        torch_has_cuda=bool(torch.version.cuda),
        memory_limit=memory_limit(),
        memory_available=memory_available(),
        default_host_bytes=memory.default_host_bytes(1.0),
    )
    _read(ours)
    os._exit(0)


def _lend(reader: Connection) -> None:
    from kvstore.transport import Transport

    blocks = torch.full((_BLOCKS, _BLOCK_BYTES), _FILL, dtype=torch.uint8)
    transport = Transport({"host": blocks}, _BLOCK_BYTES, LOOPBACK)
    reader.send_bytes(transport.info.SerializeToString())
    reader.poll(None)


def _read(owner: Connection) -> None:
    from kvstore.transport import Transport

    blocks, slots = torch.zeros((_BLOCKS, _BLOCK_BYTES), dtype=torch.uint8), np.arange(_BLOCKS)
    transport = Transport({"host": blocks}, _BLOCK_BYTES, LOOPBACK)
    transport.attach("owner", ArenaInfo.FromString(owner.recv_bytes()))
    before, times = tcp_bytes_received(), []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        transport.read("owner", "host", slots, "host", slots)
        times.append(time.perf_counter() - started)
    if not blocks.min() == blocks.max() == _FILL:
        raise SystemExit("the bytes that arrived are not those that were sent")
    by_tcp = tcp_bytes_received() - before >= blocks.numel()
    _say(by_tcp=by_tcp, bytes_per_second=blocks.numel() / min(times))


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
