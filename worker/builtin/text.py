"""Between text and tokens."""

from pathlib import Path
from typing import Any

import jinja2
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from kvstore.errors import KVMeshError
from kvstore.http import ApiError
from worker.builtin.requests import ChatRequest, CompletionRequest

_DECODE_CONTEXT = 4
_RESERVED_TEMPLATE_OPTIONS = frozenset({"chat_template", "tokenize", "conversation", "messages"})


class Codec:
    def __init__(self, folder: Path, vocabulary_size: int, max_length: int) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self.tokenizer.backend_tokenizer
        except (OSError, ValueError, AttributeError) as error:
            raise KVMeshError(f"{folder} needs a tokenizer.json beside its weights.") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self._vocabulary_size, self._max_length = vocabulary_size, max_length
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def completion_prompts(self, request: CompletionRequest) -> list[list[int]]:
        return [self._tokens(prompt, request.add_special_tokens) for prompt in request.prompts()]

    def chat_prompt(self, request: ChatRequest) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template: use /v1/completions.")
        options = request.chat_template_kwargs or {}
        options = {name: options[name] for name in options.keys() - _RESERVED_TEMPLATE_OPTIONS}
        try:
            text = self.tokenizer.apply_chat_template(
                [message.for_template() for message in request.messages],
                **{"add_generation_prompt": request.add_generation_prompt, **options},
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ApiError(400, f"The chat template refused the messages: {error}") from None
        return self._tokens(text, add_special_tokens=False)

    def check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            message = f"`{param}` has a token id outside 0 to {self._vocabulary_size - 1}."
            raise ApiError(400, message, param=param)

    def piece(self, token: int) -> str:
        return str(self.backend.decode([token], skip_special_tokens=False))

    def _tokens(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self._max_length * self._longest_token:
                raise ApiError(
                    400,
                    f"This model's maximum context length is {self._max_length} tokens, which "
                    f"cannot hold the prompt's {len(prompt)} characters.",
                    "context_length_exceeded",
                )
            # The batch form releases the GIL.
            (encoding,) = self.backend.encode_batch_fast([prompt], False, add_special_tokens)
            prompt = list(encoding.ids) if prompt else []
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param="prompt")
        self.check_ids(prompt, "prompt")
        return prompt


class TextStream:
    """An answer's text, holding back whatever may turn out to be the start of a stop string."""

    def __init__(self, codec: Codec, prompt: list[int], stops: list[str]) -> None:
        self._backend, self._stops = codec.backend, stops
        # How a token is spelt, with a leading space or not, depends on those before it.
        context = prompt[-_DECODE_CONTEXT:]
        # The decoder would hold back an unfinished character, and then give it out as answer.
        while self._backend.decode(context).endswith("\ufffd"):
            context.pop()
        self._decoder = DecodeStream(context, skip_special_tokens=True)
        self._held = ""
        self.stopped = False

    def add(self, token: int | None, last: bool) -> str:
        text = self._held
        if token is not None:
            text += self._decode(token)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = () if last else range(len(text))
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]

    def _decode(self, token: int) -> str:
        try:
            return self._decoder.step(self._backend, token) or ""
        # Stray bytes can change text that it has given out, and it raises a bare Exception.
        except Exception:  # noqa: BLE001
            self._decoder = DecodeStream(skip_special_tokens=True)
            return self._decoder.step(self._backend, token) or ""
