"""The cost of turning a list of token ids into block keys."""

import argparse
import timeit

from measure import report

from kvstore.keys import BlockChain
from testbed.models import random_prompt
from testbed.stores import IDENTITY


def measure(length):
    tokens, calls = random_prompt(length, 0), 500_000 // length
    best = min(timeit.repeat(lambda: BlockChain(IDENTITY, tokens), number=calls, repeat=30))
    return [f"keys, {length:,} tokens", f"{1e9 * best / calls / length:.1f} ns a token", "<= 30"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    report([measure(length) for length in (2050, 8192, 131_072)], parser.parse_args().json)
