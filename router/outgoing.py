"""A client's body as an engine may see it."""

import msgspec

from kvstore.http import ApiError

# With these a client could reach another's blocks, or jump the queue.
_ROUTERS_FIELDS = (
    "cache_salt",
    "priority",
    "request_id",
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
)
# With any KV connector vLLM takes these, and one of a wrong shape crashes its engine.
_EMBEDDED_MEDIA = ("image_embeds", "audio_embeds", "video_embeds")
_CONVERSATIONS = ("messages", "input", "system")


def outgoing_body(
    fields: dict[str, object], route: str, request_id: str, model: str, salt: str
) -> bytes:
    kept = {k: v for k, v in fields.items() if k not in _ROUTERS_FIELDS}
    for name, value in kept.items():
        # vLLM cannot pass a larger one to its engine, and answers 500.
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise ApiError(400, f"{name[:200]!r} is out of range.")
    for name in kept.keys() & _CONVERSATIONS:
        _screen_media(kept[name])
    if route == "/v1/responses":  # There vLLM ignores the x-request-id header.
        kept["request_id"] = f"resp_{request_id}"
    return msgspec.json.encode({**kept, "model": model, "cache_salt": salt})


def _screen_media(conversation: object) -> None:
    """vLLM would take a client's `uuid` for the content's hash, in a cache that has no salt."""
    pending = [conversation]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            item.pop("uuid", None)
            if any(kind in item or kind == item.get("type") for kind in _EMBEDDED_MEDIA):
                raise ApiError(400, "Send media as files or URLs, not as embeddings.")
            pending += (item.get("content"), item.get("output"))
