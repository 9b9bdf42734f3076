"""GPU to GPU between two processes, and host to GPU, beside plain copies.

With --device cpu the same code runs on CPU tensors, which tests it and measures nothing of use.
"""

import argparse

import link
import torch
import uvloop
from measure import report, speed
from scattered import BLOCK_SIZES, Scattered, plain_copy

from kvmesh.private_redis import private_redis


async def host_to_device(redis_url, block_bytes, arguments):
    node = Scattered("host", redis_url, arguments.mib << 20, block_bytes, device=arguments.device)
    node.arenas[0].copies_as_gpu = True
    await node.store.start()
    await node.timed_save()
    copy = plain_copy(node.size, "cpu", arguments.device)
    rounds = [((await node.timed_hit())[1], copy()) for _ in range(arguments.rounds + 1)]
    await node.close()
    return [speed(node.size, seconds) for seconds in zip(*rounds[1:], strict=True)]


def measure(arguments):
    def against(title, ours, plain, target):
        return [title, f"{ours / plain:.2f}x ({ours} / {plain} GB/s)", target]

    flags = ["--device", arguments.device, "--mib", arguments.mib, "--rounds", arguments.rounds]
    rows = []
    with private_redis() as redis:
        for name, peer in link.on_this_host(*flags, "--device-tier").items():
            title = f"{name}, {arguments.device} to {arguments.device}"
            loads = uvloop.run(host_to_device(redis.url, BLOCK_SIZES[name], arguments))
            rows += [
                *link.rows_of(title, peer),
                against(f"{title} / plain copy", peer["kvmesh"], peer["memcpy"], ">= 0.4"),
                against(f"{name}, host to {arguments.device} / plain copy", *loads, ">= 0.85"),
            ]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "torch sees no GPU.\n")
    torch.set_num_threads(1)
    gpu = [["GPU", torch.cuda.get_device_name(), ""]] if arguments.device == "cuda" else []
    report(gpu + measure(arguments), arguments.json)
