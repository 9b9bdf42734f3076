"""OpenAI's response bodies."""

import time
from dataclasses import dataclass, field
from typing import Any

from worker.builtin.requests import Request
from worker.builtin.sampling import Token
from worker.builtin.text import Codec


@dataclass
class Delta:
    """Part or all of one choice."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token starts in the choice's text."""
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.finish_reason = later.finish_reason


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def body(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class CompletionFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, request: Request, codec: Codec) -> None:
        self._request, self._codec = request, codec
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": request.model,
        }

    def body(self, deltas: list[Delta], usage: Usage | None = None) -> dict[str, Any]:
        choices = [self._choice(delta) for delta in deltas]
        return {**self._head, "choices": choices, "usage": usage and usage.body()}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice = {
            "index": delta.index,
            **self._content(delta),
            "logprobs": None if self._request.alternatives() is None else self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _content(self, delta: Delta) -> dict[str, Any]:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        piece = self._codec.piece
        return {
            "tokens": [piece(token.id) for token in delta.tokens],
            "token_logprobs": [token.logprob for token in delta.tokens],
            "top_logprobs": [
                {piece(id): p for id, p in (*token.alternatives, (token.id, token.logprob))}
                for token in delta.tokens
            ],
            "text_offset": delta.offsets,
        }


class ChatFormat(CompletionFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, request: Request, codec: Codec) -> None:
        super().__init__(request_id, request, codec)
        self._begun: set[int] = set()

    def _content(self, delta: Delta) -> dict[str, Any]:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        return {"delta" if self._request.stream else "message": {**role, "content": delta.text}}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {
            "content": [
                {
                    **self._entry(token.id, token.logprob),
                    "top_logprobs": [self._entry(*other) for other in token.alternatives],
                }
                for token in delta.tokens
            ]
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        piece = self._codec.piece(token)
        return {"token": piece, "logprob": logprob, "bytes": list(piece.encode())}
