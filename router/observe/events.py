"""What an engine's server-sent events mean, on any of the routes that the router forwards."""

import re
from typing import Any

import msgspec

from router.observe.record import Outcome

_OUTPUT_FIELDS = (
    *("content", "reasoning", "reasoning_content", "refusal", "tool_calls", "function_call"),
    *("text", "thinking", "partial_json"),
)
_TOOL_CALLS = ("function_call", "custom_tool_call", "mcp_call", "tool_use")
# JSON escapes a newline, so generated text cannot start a line.
_ERROR = re.compile(rb'^(data: ?\{"error"|event: (error|response\.failed)$).*', re.MULTILINE)
_CLIENTS_FAULT = re.compile(rb'"code": ?4\d\d\b')
_LAST = re.compile(
    rb"^(data: \[DONE\]|event: (message_stop|response\.(completed|incomplete)))$", re.MULTILINE
)


def has_output(events: bytes) -> bool:
    """Whether these hold content, reasoning or a tool call. A role or an empty delta is none."""
    for line in events.splitlines():
        if line.startswith(b"data:"):
            try:
                if _is_output(msgspec.json.decode(line[5:])):
                    return True
            except (ValueError, AttributeError, TypeError):
                continue
    return False


def outcome_of(last_events: bytes) -> Outcome | None:
    """None unless they show how the stream ended."""
    if error := _ERROR.search(last_events):
        return "refused" if _CLIENTS_FAULT.search(error[0]) else "failed"
    return "ok" if _LAST.search(last_events) else None


def _is_output(event: Any) -> bool:
    opened = event.get("item") or event.get("content_block") or {}
    if opened.get("type") in _TOOL_CALLS:
        return True
    for part in event.get("choices") or [event]:
        delta = part.get("delta", part)
        if delta and (isinstance(delta, str) or any(map(delta.get, _OUTPUT_FIELDS))):
            return True
    return False
