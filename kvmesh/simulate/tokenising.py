"""Tokens for a log of requests: a model's own, or four bytes each."""

from array import array

from kvmesh.simulate.trace import Tokenise
from kvstore.errors import KVMeshError
from kvstore.stubs.kvmesh_pb2 import Vocabulary
from kvstore.vocabulary import describe_tokenizer
from router.conversation import Prompt
from router.prompts import Prompter, Tokens

_MAX_CHARACTERS = 1 << 28
_PLAIN_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{% for message in messages %}"
    "<{{ message.role }}>{{ message.content }}{{ message.tool_calls }}</>{% endfor %}<assistant>"
)


class _BytePrompter(Prompter):
    def encode(self, text: str, add_special_tokens: bool) -> Tokens:
        raw = text.encode(errors="replace")
        return Tokens(array("I", raw + b"\0" * (-len(raw) % 4)).tolist())


def tokeniser(model: str | None) -> Tokenise:
    if model is None:
        prompter: Prompter = _BytePrompter(Vocabulary(chat_template=_PLAIN_TEMPLATE))
    else:
        prompter = Prompter(_vocabulary(model))

    def tokenise(request: Prompt) -> Tokens:
        return prompter.tokens(request, _MAX_CHARACTERS)

    return tokenise


def _vocabulary(model: str) -> Vocabulary:
    from transformers import AutoTokenizer  # It takes seconds to import.

    try:
        vocabulary = describe_tokenizer(AutoTokenizer.from_pretrained(model))
    except (OSError, ValueError, AttributeError):
        raise KVMeshError(f"Cannot load a tokeniser from {model!r}.") from None
    vocabulary.chat_template = vocabulary.chat_template or _PLAIN_TEMPLATE
    return vocabulary
