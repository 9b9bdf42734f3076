"""A request's messages and tools, in the form that the engine hands to its chat template."""

from typing import Any

import msgspec

MEDIA = "\0media\0"
"""Stands where an image or the like is. Nothing after it can be predicted."""
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_KEPT_FIELDS = ("tool_call_id", "name")


class Prompt(msgspec.Struct):
    """The fields that make up a prompt, in any of the routes that the router forwards."""

    prompt: Any = None
    messages: Any = None
    tools: Any = None
    documents: Any = None
    reasoning_effort: Any = None
    add_generation_prompt: Any = True
    continue_final_message: Any = False
    add_special_tokens: Any = None
    chat_template_kwargs: Any = None
    # /v1/responses
    input: Any = None
    instructions: Any = None
    # /v1/messages
    system: Any = None

    @property
    def is_chat(self) -> bool:
        return self.messages is not None or self.input is not None


def template_variables(request: Prompt, as_parts: bool, knows_developer: bool) -> dict[str, Any]:
    """`as_parts` is for a template that loops over a message's content.

    Raises TypeError, LookupError or AttributeError on a request that the engine will refuse.
    """
    given = request.input if request.messages is None else request.messages
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if system := request.system or request.instructions:
        separator = "" if request.system else "\n"
        given = [{"role": "system", "content": separator.join(_texts(system))}, *given]
    messages = [_message(item, as_parts) for message in given for item in _as_chat(message)]
    for message in messages:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
    variables = {
        "add_generation_prompt": request.add_generation_prompt,
        "tools": request.tools and [_tool(tool) for tool in request.tools],
        "documents": request.documents,
    }
    if (effort := request.reasoning_effort) is not None:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {**variables, **(request.chat_template_kwargs or {}), "messages": messages}


def _as_chat(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The other two APIs' tool calls and results, as chat messages."""
    kind, content = message.get("type"), message.get("content")
    if kind == "function_call":
        call = {"id": message.get("call_id"), "type": "function", "function": message}
        return [{"role": "assistant", "tool_calls": [call]}]
    if kind == "function_call_output":
        return [{"role": "tool", "content": message["output"], "tool_call_id": message["call_id"]}]
    if "role" not in message:
        return []
    if not isinstance(content, list):
        return [message]
    results, calls, rest = [], [], []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_result":
            result = {"content": part.get("content"), "tool_call_id": part["tool_use_id"]}
            results.append({"role": "tool", **result})
        elif kind == "tool_use":
            function = {"name": part["name"], "arguments": part.get("input")}
            calls.append({"id": part["id"], "type": "function", "function": function})
        else:
            rest.append(part)
    own = {"tool_calls": calls, **message, "content": rest}
    return [*results, own] if rest or calls or not results else results


def _message(message: dict[str, Any], as_parts: bool) -> dict[str, Any]:
    role, texts = message["role"], _texts(message.get("content"))
    parts = [{"type": "text", "text": text} for text in texts]
    result = {"role": role, "content": parts if as_parts and role != "tool" else "\n".join(texts)}
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_call(call) for call in calls]
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        result["reasoning"] = result["reasoning_content"] = reasoning
    return result | {name: message[name] for name in _KEPT_FIELDS if name in message}


def _texts(content: Any) -> list[str]:
    if content is None or isinstance(content, str):
        return [] if content is None else [content]
    return [_text(part) for part in content]


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text")
    return str(part.get("text", part.get(kind, MEDIA))) if kind in _TEXT_PARTS else MEDIA


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object, though clients send them as JSON text."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except msgspec.DecodeError:
            arguments = None
    function = {
        "name": call["function"]["name"],
        "arguments": arguments if isinstance(arguments, dict) else {},
    }
    return {**call, "function": function}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, so its fields must be vLLM's, in vLLM's order."""
    given = tool.get("function", tool)
    function = {
        "name": given["name"],
        "description": given.get("description"),
        "parameters": given.get("parameters", given.get("input_schema")),
    }
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}
