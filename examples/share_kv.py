"""Two plain transformers processes share KV: one computes a prompt, and the other reuses it.

python examples/share_kv.py REDIS_URL [MODEL]
"""

import multiprocessing
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstore import SharedCache

PROMPT = "".join(f"Crate {number} weighs {number * 7 % 40} kg. " for number in range(40))


def work(role, redis_url, name, turn):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.encode(PROMPT + "Crate 3 weighs")
    with SharedCache(model, redis_url) as cache:
        if role == "second":
            turn.wait()
        started = time.monotonic()
        past = cache.load(tokens)
        reused = past.get_seq_length()
        output = model.generate(torch.tensor([tokens]), past_key_values=past, max_new_tokens=3)
        cache.save(output[0].tolist(), past)
        answer = tokenizer.decode(output[0, len(tokens) :])
        seconds = time.monotonic() - started
        print(f"{role}: reused {reused} of {len(tokens)} tokens, {seconds:.2f} s, {answer!r}")
        if role == "first":
            turn.wait()
        turn.wait()  # A process's blocks last only as long as it does.


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    url, name, *_ = *sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"
    processes = multiprocessing.get_context("spawn")
    turn = processes.Barrier(2, timeout=300)
    both = [processes.Process(target=work, args=(r, url, name, turn)) for r in ("first", "second")]
    for process in both:
        process.start()
    for process in both:
        process.join()
    sys.exit(any(process.exitcode for process in both))
