"""Why two requests do not share their KV."""

from collections.abc import Callable
from typing import Any

_TOKENS_BEFORE, _TOKENS_AFTER = 24, 12
# A shorter run of equal tokens is mostly chance.
_RUN_TOKENS = 8

Decode = Callable[[list[int]], str]


def compare_tokens(
    one: list[int], other: list[int], block_size: int, decode: Decode
) -> dict[str, Any]:
    common = next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]),
        min(len(one), len(other)),
    )
    # The second request's last token is always computed.
    shareable = min(common, max(len(other) - 1, 0)) // block_size * block_size
    found: dict[str, Any] = {"common_tokens": common, "shareable_tokens": shareable}
    if common == min(len(one), len(other)):
        return found | {"first_difference": None}
    after = slice(common, common + _TOKENS_AFTER)
    return found | {
        "first_difference": {
            "position": common,
            "token_ids": [one[common], other[common]],
            "before": decode(one[max(common - _TOKENS_BEFORE, 0) : common]),
            "texts": [decode(one[after]), decode(other[after])],
            "tokens_behind": len(other) - common,
            "lost_tokens": _also_in(one[common:], other[common:]),
        }
    }


def _also_in(one: list[int], other: list[int]) -> int:
    """How many of the second's tokens lie in runs that the first has too, wherever they are."""
    runs = set(zip(*(one[at:] for at in range(_RUN_TOKENS)), strict=False))
    count = covered = 0
    for at, run in enumerate(zip(*(other[at:] for at in range(_RUN_TOKENS)), strict=False)):
        if run in runs:
            count += at + _RUN_TOKENS - max(at, covered)
            covered = at + _RUN_TOKENS
    return count
