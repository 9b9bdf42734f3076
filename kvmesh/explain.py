"""`kvmesh explain`: what is cached for a request, and why two do not share."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvmesh.client import show
from kvmesh.tables import table
from kvstore.errors import KVMeshError

_TIERS = ("engine", "device", "host", "disk")
_STAGES = ("queue", "transfer", "prefill", "ttft")
_TIME = re.compile(r"\d{1,2}:\d\d|\d{4}-\d\d|\d{1,2}/\d{1,2}/\d\d")
_FIELD_ADVICE = {
    "tenant": "Tenants share only within a share_group.",
    "cache_salt": "Requests share only under the same cache_salt.",
    "adapter": "Each version of each adapter, and the base model, computes its own KV.",
}


def explain(settings: Namespace) -> None:
    paths = [path for path in (settings.request, settings.other) if path is not None]
    tenants = settings.tenant or [None]
    if len(tenants) > len(paths):
        raise KVMeshError("Give --tenant once, or once for each request.")
    requests = [_read(path) for path in paths]
    for request, tenant in zip(requests, tenants * len(paths), strict=False):
        request["tenant"] = tenant or request["tenant"]
    show(settings, "/admin/explain", {"requests": requests}, lambda found: as_text(found, paths))


def _read(path: str) -> dict[str, Any]:
    """An OpenAI request, bare or under "body" as in a batch file. "-" is standard input."""
    try:
        fields = json.loads(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    except OSError as error:
        raise KVMeshError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise KVMeshError(f"{path} is not one JSON request: {error}") from None
    body = fields.get("body", fields.get("request", fields)) if isinstance(fields, dict) else None
    if not isinstance(body, dict):
        raise KVMeshError(f"{path} must hold a JSON object, as sent to /v1/chat/completions.")
    return {"body": body, "tenant": None if body is fields else fields.get("tenant")}


def as_text(found: dict[str, Any], paths: list[str]) -> str:
    sections = [_whereabouts(*pair) for pair in zip(paths, found["requests"], strict=True)]
    if comparison := found.get("comparison"):
        sections.append(_comparison(paths, found["requests"], comparison))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _whereabouts(path: str, request: dict[str, Any]) -> Iterator[str]:
    version = f" (adapter {request['adapter'][:12]})" if request["adapter"] else ""
    yield (
        f"{path}: {request['prompt_tokens']:,} tokens for {request['model']}{version}, "
        f"as tenant {request['tenant']}."
    )
    start = 0
    for name, meaning in {
        "cached": "are cached",
        "evicted": "were evicted: more capacity would have kept them",
        "never_seen": "were never seen for this tenant and version, or since the last purge",
        "tail": f"are always computed: blocks have {request['block_size']} tokens",
        "unknown": "are an estimate of media or further prompts, which only the engine can look up",
    }.items():
        if count := request[f"{name}_tokens"]:
            yield f"  Tokens {start:,} to {start + count - 1:,} ({count:,}) {meaning}."
            start += count
    replicas = request["replicas"]
    tiers = [tier for tier in _TIERS if any(tier in (row["tiers"] or ()) for row in replicas)]
    header = ["replica", *tiers, "would reuse", "queue", "transfer", "prefill", "TTFT", ""]
    rows = [
        [
            row["id"],
            *("?" if row["tiers"] is None else f"{row['tiers'].get(t, 0):,}" for t in tiers),
            f"{row['reused_tokens']:,}",
            *(f"{row[f'{stage}_ms']:,.1f} ms" for stage in _STAGES),
            "<- the router's choice" * (row["id"] == request["choice"]),
        ]
        for row in replicas
    ]
    yield ""
    yield table(header, rows)
    for row in replicas:
        if row["tiers"] is None:
            yield f"{row['id']} did not say what it holds."
        if row["not_sharing"]:
            yield f"{row['id']} is not sharing: {row['not_sharing']}."
    if fields := request["replicas_differ_in"]:
        yield f"The replicas differ in {', '.join(fields)}, and only those alike share blocks."


def _comparison(
    paths: list[str], requests: list[dict[str, Any]], found: dict[str, Any]
) -> Iterator[str]:
    shared, total = found["shared_tokens"], requests[1]["prompt_tokens"]
    yield f"{paths[1]} can reuse {shared:,} of its {total:,} tokens from {paths[0]}."
    for difference in found["identity_differences"]:
        one, other = (repr(value) if value else "none" for value in difference["values"])
        advice = _FIELD_ADVICE.get(difference["field"], "")
        yield f"Their {difference['field']} differs: {one} against {other}. {advice}".rstrip()
    if found["identity_differences"]:
        yield f"Otherwise it could reuse {found['shareable_tokens']:,}."
    if not (first := found["first_difference"]):
        is_same = requests[0]["prompt_tokens"] == total
        if any(request["unknown_tokens"] for request in requests):
            yield f"Their first {found['common_tokens']:,} tokens agree. The rest is not compared."
        else:
            yield "Their tokens are the same." if is_same else "One is a prefix of the other."
        return
    yield f"The first token that differs, after the chat template, is number {first['position']:,}:"
    width = max(map(len, paths))
    for path, text, token in zip(paths, first["texts"], first["token_ids"], strict=True):
        shown = _plain(text) or f"token id {token}"
        yield f"  {path:{width}}  {_plain(first['before'])} >>> {shown}"
    if not first["lost_tokens"]:
        yield "They have nothing in common from there on, so no tokens are lost."
        return
    yield (
        f"Of the {first['tokens_behind']:,} tokens from there on, {first['lost_tokens']:,} are in "
        "both requests, and are lost to this difference."
    )
    is_time = _TIME.search(first["before"] + first["texts"][1])
    what = "It looks like a date or time: move it" if is_time else "Move what varies"
    yield f"{what} behind the text that they have in common."


def _plain(text: str) -> str:
    """A prompt may hold newlines, or a terminal's escape codes."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
