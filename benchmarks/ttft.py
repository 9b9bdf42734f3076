"""Time to the first token through the router: cold, with no cache, a local hit and a peer hit.

Each round sends one new prompt to each arm, so the ratios are of pairs. It needs no Ray, and
with --random no network.
"""

import argparse
import asyncio
import contextlib
import gc
import sys
import tempfile
import time
from collections import defaultdict

import torch
from measure import median_ms, paired_ratio, report
from transformers import AutoModelForCausalLM

from kvmesh.client import FleetClient
from testbed.fleets import Fleet
from testbed.models import LLAMA_3B, REAL_MODEL, random_prompt, save_random_model

ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU else "float32"
LLAMA_8B = LLAMA_3B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 33792,
}
SHAPES = {"tiny": {"vocab_size": LLAMA_8B["vocab_size"]}, "3b": LLAMA_3B, "8b": LLAMA_8B}
TARGETS = {2050: ("<= 1.5", ">= 10", "<= 1.03")}
TARGETS |= dict.fromkeys((8194, 32770), ("<= 1.25", ">= 8"))


@torch.inference_mode()
def plain_forward(network, prompt):
    started = time.perf_counter()
    ids = torch.tensor([prompt], device=network.device)
    network(ids, logits_to_keep=1).logits.argmax().item()
    return time.perf_counter() - started


async def measure_round(client, network, prompt, turn):
    async def ttft(replica, cached):
        body = {"model": "model", "prompt": prompt, "max_tokens": 2, "temperature": 0}
        timed = await client.timed_completion(body, replica)
        assert timed.cached_tokens == cached, (replica, timed.cached_tokens)
        return timed.ttft

    # Order and roles alternate, so that neither drift nor a slower process favours an arm.
    owner, reader = "ab" if turn % 4 < 2 else "ba"
    hit = (len(prompt) - 1) // 16 * 16
    colds, hits = (
        [("cold", owner, 0), ("off", "off", 0)],
        [("local", owner, hit), ("peer", reader, hit)],
    )
    if network is None:
        colds.pop()
    order = -1 if turn % 2 else 1
    times = {arm: await ttft(*how) for arm, *how in colds[::order] + hits[::order]}
    return times if network is None else times | {"plain": plain_forward(network, prompt)}


async def measure(fleet, network, length, rounds):
    times = defaultdict(list)
    async with FleetClient(fleet.url) as client:
        for turn in range(rounds):
            print(f"{length} tokens: round {turn + 1} of {rounds}", file=sys.stderr)
            prompt = random_prompt(length, f"{length}/{turn}")
            for arm, seconds in (await measure_round(client, network, prompt, turn)).items():
                times[arm].append(seconds)
    ratios = [("peer", "local"), ("cold", "peer"), ("cold", "off"), ("cold", "plain")]
    targets = dict(zip(ratios, TARGETS.get(length, ()), strict=False))
    rows = [[f"{length} tokens, {arm}", median_ms(times[arm]), ""] for arm in sorted(times)]
    return rows + [
        [f"{length} tokens, {a} / {b}", paired_ratio(times[a], times[b]), targets.get((a, b), "")]
        for a, b in ratios
        if b in times
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--random", choices=SHAPES, help="random weights in a Llama's shape")
    parser.add_argument(
        "--hits-only", action="store_true", help="two copies of the model, not four"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[258, 2050])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        source = arguments.model
        device = "cuda" if ON_GPU else "cpu"
        if arguments.random:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
            shape = SHAPES[arguments.random]
            source = save_random_model(folder, dtype=torch.bfloat16, device=device, **shape)
            gc.collect()
            torch.cuda.empty_cache()
        rows, network = [], None
        fleet = stack.enter_context(Fleet("model").start_router())
        caches = {"a": "shared", "b": "shared"} | ({} if arguments.hits_only else {"off": "off"})
        # Two replicas of 8B on 80 GB each have 15 GiB of weights and about 8 GiB in each of the
        # engine's pages and the device tier. A prompt of 32k tokens takes 4 GiB.
        share = 0.45 if arguments.hits_only else 0.25
        flags = ["--engine", "transformers", "--dtype", DTYPE, "--gpu-share", share]
        flags += ["--host-cache", "10GiB"] * ON_GPU
        for name, cache in caches.items():
            fleet.start_worker(name, source, *flags, "--cache", cache)
        fleet.wait_ready(list(caches))
        if not arguments.hits_only:
            network = AutoModelForCausalLM.from_pretrained(source, dtype=DTYPE).to(device)
        for length in arguments.tokens:
            rows += asyncio.run(measure(fleet, network, length, arguments.rounds))
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
