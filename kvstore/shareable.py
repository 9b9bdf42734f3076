"""Kinds of model whose KV depends on something that a key does not hold."""

from collections.abc import Mapping
from typing import Any

_FIXED_ROPE = frozenset({"default", "linear", "llama3", "yarn", "deepseek_yarn", "mrope"})


def why_unshareable(config: Mapping[str, Any]) -> str | None:
    """Judge a transformers text config. Whatever is not known to be safe is refused."""
    if config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        return "cross-attention"
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        return "non-causal attention"
    layer_types = set(config.get("layer_types") or ())
    window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if "sliding_attention" in layer_types or (window and not layer_types):
        return "sliding-window attention"
    if layer_types - {"full_attention", "attention"}:
        return "hybrid attention"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, Mapping))):
        if parameters.get("rope_type", parameters.get("type", "default")) not in _FIXED_ROPE:
            return "RoPE that depends on the sequence's length"
    return None
