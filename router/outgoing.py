"""A client's body as an engine may see it."""

import msgspec

# With these a client could reach another's blocks, or jump the queue.
_ROUTERS_FIELDS = (
    "cache_salt",
    "priority",
    "request_id",
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
)
_CONVERSATIONS = ("messages", "input", "system")


def outgoing_body(
    fields: dict[str, object], route: str, request_id: str, model: str, salt: str
) -> bytes:
    kept = {k: v for k, v in fields.items() if k not in _ROUTERS_FIELDS}
    for name in kept.keys() & _CONVERSATIONS:
        _remove_media_ids(kept[name])
    if route == "/v1/responses":  # There vLLM ignores the x-request-id header.
        kept["request_id"] = f"resp_{request_id}"
    return msgspec.json.encode({**kept, "model": model, "cache_salt": salt})


def _remove_media_ids(conversation: object) -> None:
    """vLLM would take a client's `uuid` for the content's hash, in a cache that has no salt."""
    pending = [conversation]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            item.pop("uuid", None)
            pending += (item.get("content"), item.get("output"))
