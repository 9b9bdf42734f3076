"""Arriving at the engine's token ids. A wrong guess here costs time, never correctness."""

import contextlib
import json
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import fastokens
import jinja2
import jinja2.ext
import jinja2.nodes
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvstore.identity import digest
from kvstore.stubs.kvmesh_pb2 import Vocabulary
from router.conversation import MEDIA, Prompt, template_variables

_MAX_TOKEN_ID = 2**32 - 1
_CHARACTERS_PER_TOKEN = 4
# Models differ a hundredfold in what an image costs. This only has to count as some load.
_MEDIA_TOKENS = 1024
_TEMPLATE_ERRORS = (
    jinja2.TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class Tokens(NamedTuple):
    ids: list[int]
    """The start of the prompt, as far as it can be predicted."""
    more: int = 0
    """An estimate of the rest."""


class Prompter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = _load_tokenizer(vocabulary.tokenizer_json)
        self._special_tokens = dict(vocabulary.special_tokens)
        template = vocabulary.chat_template
        self.template_version = digest("template", template)[:8].hex() if template else None
        environment, source = _template_environment(), template
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError:
            self._template, source = environment.from_string(""), ""
        self._as_parts = _loops_over_content(environment.parse(source))
        self._knows_developer = '"developer"' in source or "'developer'" in source

    def tokens(self, request: Prompt, max_characters: int) -> Tokens:
        """Empty if there is no telling. Refusing a bad request is left to the engine."""
        prompt = self._render(request) if request.is_chat else request.prompt
        others: list[Any] = []
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt, *others = prompt
        more = sum(map(_estimate, others))
        if isinstance(prompt, str):
            text, media, rest = prompt[:max_characters].partition(MEDIA)
            special = request.add_special_tokens
            special = not request.is_chat if special is None else bool(special)
            ids, unknown = self.encode(text, special)
            return Tokens(ids, more + unknown + _estimate(media + rest))
        is_ids = isinstance(prompt, list) and set(map(type, prompt)) == {int}
        fits = is_ids and 0 <= min(prompt) <= max(prompt) <= _MAX_TOKEN_ID
        return Tokens(prompt if fits else [], more)

    def encode(self, text: str, add_special_tokens: bool) -> Tokens:
        # Both release the GIL, `tokenizers` only in its batch form.
        if isinstance(self._tokenizer, tokenizers.Tokenizer):
            batch = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)
            return Tokens(batch[0].ids)
        if self._tokenizer is not None:
            with contextlib.suppress(ValueError):  # Odd text can pass its regexes' limits.
                return Tokens(self._tokenizer.encode(text, add_special_tokens).ids)
        return Tokens([], _estimate(text))

    def decode(self, ids: list[int]) -> str:
        """Ids that the tokeniser does not know are left out."""
        if self._tokenizer is not None:
            with contextlib.suppress(ValueError):
                return str(self._tokenizer.decode(ids, skip_special_tokens=False))
        return ""

    def _render(self, request: Prompt) -> str:
        try:
            variables = template_variables(request, self._as_parts, self._knows_developer)
            text = self._template.render(self._special_tokens | variables)
            if request.continue_final_message:
                content = variables["messages"][-1]["content"]
                last = (content if isinstance(content, str) else content[-1]["text"]).strip()
                return text[: text.rindex(last) + len(last)]
            return text
        except _TEMPLATE_ERRORS:
            return ""


def _estimate(prompt: object) -> int:
    if isinstance(prompt, str):
        return len(prompt) // _CHARACTERS_PER_TOKEN + prompt.count(MEDIA) * _MEDIA_TOKENS
    return len(prompt) if isinstance(prompt, list) else 0


def _load_tokenizer(description: str) -> Any:
    """fastokens is several times quicker, but knows only BPE.

    Its cache of segments stays off: a hit's speed would tell one tenant of another's prompts.
    """
    if not description:
        return None
    try:
        tokenizer = fastokens.Tokenizer.from_json_str(description)
    except ValueError:
        tokenizer = tokenizers.Tokenizer.from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _loops_over_content(template: jinja2.nodes.Template) -> bool:
    """vLLM gives such a template a list of parts, and any other the parts joined."""
    for loop in template.find_all(jinja2.nodes.For):
        over: Any = loop.iter
        while isinstance(over, jinja2.nodes.Filter):
            over = over.node
        index = getattr(getattr(over, "arg", None), "value", None)
        if "content" in (getattr(over, "attr", None), getattr(over, "name", None), index):
            return True
    return False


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
