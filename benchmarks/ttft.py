"""Time to the first token through the router: cold, with no cache, a local hit and a peer hit.

Each round sends one new prompt to each arm, so the ratios are of pairs. It needs no Ray, and
with --random-3b no network.
"""

import argparse
import asyncio
import contextlib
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
    order = -1 if turn % 2 else 1
    times = {arm: await ttft(*how) for arm, *how in colds[::order] + hits[::order]}
    return times | {"plain": plain_forward(network, prompt)}


async def measure(fleet, network, length, rounds):
    times = defaultdict(list)
    async with FleetClient(fleet.url) as client:
        for turn in range(rounds):
            print(f"{length} tokens: round {turn + 1} of {rounds}", file=sys.stderr)
            prompt = random_prompt(length, f"{length}/{turn}")
            for arm, seconds in (await measure_round(client, network, prompt, turn)).items():
                times[arm].append(seconds)
    headline = length == 2050
    ratios = [
        ("peer", "local", "<= 1.5"),
        ("cold", "peer", ">= 10"),
        ("cold", "off", "<= 1.03"),
        ("cold", "plain", ""),
    ]
    rows = [[f"{length} tokens, {arm}", median_ms(times[arm]), ""] for arm in sorted(times)]
    return rows + [
        [f"{length} tokens, {a} / {b}", paired_ratio(times[a], times[b]), target * headline]
        for a, b, target in ratios
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--random-3b", action="store_true", help="Llama 3B's shape, on a GPU")
    parser.add_argument("--tokens", type=int, nargs="+", default=[258, 2050])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        source = arguments.model
        if arguments.random_3b:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            source = save_random_model(folder, dtype=torch.bfloat16, device="cuda", **LLAMA_3B)
            torch.cuda.empty_cache()
        rows = []
        fleet = stack.enter_context(Fleet("model").start_router())
        flags = ["--engine", "transformers", "--dtype", DTYPE, "--gpu-share", 0.25]
        for name, cache in (("a", "shared"), ("b", "shared"), ("off", "off")):
            fleet.start_worker(name, source, *flags, "--cache", cache)
        fleet.wait_ready(["a", "b", "off"])
        network = AutoModelForCausalLM.from_pretrained(source, dtype=DTYPE)
        network.to("cuda" if ON_GPU else "cpu")
        for length in arguments.tokens:
            rows += asyncio.run(measure(fleet, network, length, arguments.rounds))
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
