"""The built-in workloads, as traces. Lengths are in blocks, and a usual prompt has sixteen."""

import itertools
import random
from collections.abc import Callable, Iterator

from kvmesh.simulate.trace import Line, Trace

USUAL_BLOCKS = 16
LONGEST_BLOCKS = 32
_USERS_PER_REPLICA = 3
_DOCUMENTS_PER_REPLICA = 6

Prompts = Iterator[list[int]]


class _Text:
    """Hands out blocks that nobody has sent yet."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = itertools.count()

    def new(self, least: int, most: int | None = None) -> list[int]:
        return list(itertools.islice(self._ids, self.random.randint(least, most or least)))


def _multi_turn(text: _Text, replicas: int) -> Prompts:
    """One short system prompt. Each turn sends the whole conversation again, and a little more."""
    system = text.new(2)
    return _sessions(text, replicas, lambda: _growing(text, system + text.new(4, 12), 6, 4))


def _agent(text: _Text, replicas: int) -> Prompts:
    """A few long lists of tools. Each step adds a tool's result to its task's history."""
    tools = [text.new(8) for _ in range(2)]
    return _sessions(
        text, replicas, lambda: _growing(text, text.random.choice(tools) + text.new(1, 2), 10, 2)
    )


def _rag(text: _Text, replicas: int) -> Prompts:
    """Two retrieved documents and a question. Only those in the same order make a shared prefix."""
    system = text.new(1)
    documents = [text.new(4, 10) for _ in range(_DOCUMENTS_PER_REPLICA * replicas)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(documents) + 1)))
    while True:
        first, second = text.random.choices(documents, cum_weights=zipf, k=2)
        if first is not second:
            yield system + first + second + text.new(1)


def _growing(text: _Text, prompt: list[int], most_turns: int, most_new: int) -> list[list[int]]:
    turns = [prompt]
    for _ in range(text.random.randint(2, most_turns)):
        turns.append(turns[-1] + text.new(1, most_new))
    return [turn for turn in turns if len(turn) <= LONGEST_BLOCKS]


def _sessions(text: _Text, replicas: int, begin: Callable[[], list[list[int]]]) -> Prompts:
    """Several users at once, who are already part of the way through when the trace begins."""
    users = [begin() for _ in range(_USERS_PER_REPLICA * replicas)]
    users = [turns[text.random.randrange(len(turns)) :] for turns in users]
    while True:
        # Of those who have waited longest, so that a turn seldom overtakes the one before it.
        turns = users.pop(text.random.randrange(replicas))
        yield turns[0]
        users.append(turns[1:] or begin())


_WORKLOADS = {"multi-turn": _multi_turn, "rag": _rag, "agent": _agent}


def built_in(
    name: str, replicas: int, block_size: int, answer_tokens: int, seed: int, count: int
) -> Trace:
    """Arrivals are Poisson's, one a second."""
    text, lines, when = _Text(seed), [], 0.0
    for blocks in itertools.islice(_WORKLOADS[name](text, replicas), count):
        lines.append(Line(when, len(blocks) * block_size, answer_tokens, blocks))
        when += 1e3 * text.random.expovariate(1)
    return Trace(lines, block_size)
