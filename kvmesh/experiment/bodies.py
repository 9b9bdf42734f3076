"""A workload's requests as they are sent."""

import hashlib
from typing import Any

from kvmesh.simulate.trace import Request

# Every vocabulary has these ids, and in most they are plain ASCII. After higher ones a model
# answers in pieces of characters, which the engine holds back, and that would count as TTFT.
_TOKEN_IDS = bytes(40 + byte % 32 for byte in range(256))
_LIMIT_FIELDS = {"/v1/responses": "max_output_tokens"}


def made_up_tokens(seed: bytes, count: int) -> bytes:
    return hashlib.shake_128(seed).digest(count).translate(_TOKEN_IDS)


def completion(tokens: bytes, answer_tokens: int) -> dict[str, Any]:
    return {
        "prompt": list(tokens),
        "max_tokens": answer_tokens,
        "ignore_eos": True,
        "temperature": 0,
    }


def route_and_body(request: Request, number: int, block_size: int) -> tuple[str, dict[str, Any]]:
    """A trace's blocks become token ids, so lengths and sharing are exact under any tokeniser."""
    if not (logged := request.logged):
        known = b"".join(made_up_tokens(key, block_size) for key in request.keys)[: request.tokens]
        rest = made_up_tokens(b"rest of %d" % number, request.tokens - len(known))
        return "/v1/completions", completion(known + rest, request.answer_tokens)
    body = dict(logged.body)
    if logged.knows_answer:  # Then every arm decodes as much as the real answer did.
        body.pop("max_completion_tokens", None)
        body[_LIMIT_FIELDS.get(logged.route, "max_tokens")] = request.answer_tokens
        body["ignore_eos"] = True
    return logged.route, body
