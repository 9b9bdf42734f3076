"""Arriving at the engine's token ids. A wrong guess here costs time, never correctness."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from kvstore.stubs.kvmesh_pb2 import Vocabulary

_MAX_TOKEN_ID = 2**32 - 1


class Prompt(msgspec.Struct):
    """The fields of a request that make up its prompt."""

    prompt: Any = None
    messages: Any = None
    tools: Any = None
    add_generation_prompt: Any = True
    add_special_tokens: Any = None
    chat_template_kwargs: Any = None


class Prompter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._special_tokens = dict(vocabulary.special_tokens)
        try:
            self._template = _template_environment().from_string(vocabulary.chat_template)
        except jinja2.TemplateError:
            self._template = jinja2.Template("")

    def tokens(self, request: Prompt, max_characters: int) -> list[int]:
        """Empty if there is no telling. Refusing a bad request is left to the engine."""
        prompt = request.prompt if request.messages is None else self._render(request)
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            special = request.add_special_tokens
            special = request.messages is None if special is None else bool(special)
            # The batch form releases the GIL.
            batch = self._tokenizer.encode_batch_fast([prompt[:max_characters]], False, special)
            return list(batch[0].ids)
        is_ids = isinstance(prompt, list) and set(map(type, prompt)) == {int}
        return list(prompt) if is_ids and 0 <= min(prompt) <= max(prompt) <= _MAX_TOKEN_ID else []

    def _render(self, request: Prompt) -> str:
        try:
            variables = {
                **self._special_tokens,
                "add_generation_prompt": request.add_generation_prompt,
                "tools": request.tools,
                **(request.chat_template_kwargs or {}),
                "messages": [_as_text(message) for message in request.messages],
            }
            return self._template.render(variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError):
            return ""


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if "text" in part)
    return {**message, "content": content}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _template_environment() -> jinja2.Environment:
    """The dialect of transformers' chat templates. Importing its own would import torch."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
