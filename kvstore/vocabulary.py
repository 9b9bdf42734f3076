from typing import Any

from kvstore.stubs.kvmesh_pb2 import Vocabulary


def describe_tokenizer(tokenizer: Any) -> Vocabulary:
    """A transformers tokeniser as the engine loaded it, so that routers need no model files."""
    template = tokenizer.chat_template or ""
    special = tokenizer.special_tokens_map
    return Vocabulary(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=template.get("default", "") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
    )
