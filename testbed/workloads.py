"""Generated traces, as Mooncake's lines."""

import itertools
import json
import random


def conversations(
    count,
    seconds,
    *,
    tenants=1,
    adapters=0,
    first_blocks=16,
    document_blocks=24,
    document_share=0.3,
    think_seconds=20.0,
    answer_tokens=200,
    block_size=512,
    longest=256,
    seed=0,
):
    """Conversations of a few turns. Some begin with their tenant's one hot document.

    Tenants and adapters are popular in Zipf's proportions.
    """
    rng, ids, lines = random.Random(seed), itertools.count(), []
    documents = [list(itertools.islice(ids, document_blocks)) for _ in range(tenants)]
    for _ in range(count):
        tenant, when = _zipf(rng, tenants), rng.uniform(0, seconds)
        named = {"tenant": f"tenant-{tenant}"} if tenants > 1 else {}
        if adapters:
            named["adapter"] = f"adapter-{(tenant + tenants * _zipf(rng, 4)) % adapters}"
        on_document = rng.random() < document_share
        blocks = list(documents[tenant]) if on_document else []
        new = 1 if on_document else 1 + int(rng.expovariate(1 / first_blocks))
        for turn in itertools.count():
            blocks = [*blocks, *itertools.islice(ids, new)][:longest]
            line = {"timestamp": round(1e3 * when), "input_length": len(blocks) * block_size}
            answer = 2 + int(rng.expovariate(1 / answer_tokens))
            lines.append(line | {"output_length": answer, "hash_ids": blocks} | named)
            when += think_seconds * rng.lognormvariate(0, 0.6)
            new = rng.randint(1, 2)
            # Someone who has come back once is likelier to come back again.
            if when > seconds or rng.random() > (0.75 if turn else 0.5):
                break
    return sorted(lines, key=lambda line: line["timestamp"])


def repeats(documents, rounds, blocks, apart_ms, answer_tokens=1, block_size=512, **fields):
    """Each document in turn, again and again, each time with one new block after it."""
    return [
        {
            "timestamp": number * apart_ms,
            "input_length": (blocks + 1) * block_size,
            "output_length": answer_tokens,
            "hash_ids": [*(number % documents * blocks + n for n in range(blocks)), -1 - number],
            **fields,
        }
        for number in range(documents * rounds)
    ]


def chats(count, apart_ms, sentences, stamp_first, **fields):
    """A log of OpenAI requests, with one system prompt that has the time at one of its ends."""
    rules = "".join(f"Rule {n} of the shop is to be polite. " for n in range(sentences))
    lines = []
    for number in range(count):
        stamp = f"{number:04} s after opening. "
        system = {"role": "system", "content": stamp + rules if stamp_first else rules + stamp}
        messages = [system, {"role": "user", "content": f"Question {number}?"}]
        body = {"model": "logged-model", "messages": messages, "max_tokens": 2}
        lines.append({"timestamp": number * apart_ms, "body": body, **fields})
    return lines


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def _zipf(rng, count):
    return rng.choices(range(count), [1 / (rank + 1) for rank in range(count)])[0]
