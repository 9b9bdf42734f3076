"""Verification on demand: one prompt under every adapter, and each replica's own checks."""

import asyncio
import uuid
from itertools import combinations, cycle
from typing import Any, NamedTuple

import aiohttp
import grpc
from google.protobuf.json_format import MessageToDict

from kvstore.adapters import staged_name
from kvstore.http import ApiError
from kvstore.rpc import reason_of
from kvstore.stubs.kvmesh_pb2 import Empty
from router.access import ADMIN_TENANT
from router.control.controller import Controller
from router.control.seat import Seat
from router.fleet import Fleet
from router.replica import Replica

_BLOCKS, _LEAST_TOKENS = 4, 256
_VERIFY_SECONDS = 600
_SAME_LOGPROB = 1e-3


class Answer(NamedTuple):
    name: str
    reuse: float
    top_logprobs: dict[str, float]


async def audit(
    controller: Controller, seat: Seat, fleet: Fleet, session: aiohttp.ClientSession
) -> dict[str, Any]:
    ready = [replica for replica in fleet.replicas() if replica.ready]
    report: dict[str, Any] = {"replicas": {}, "warnings": []}
    # Under a salt that is new, no version has any blocks of its own to reuse.
    salt = controller.record.scope(ADMIN_TENANT).salt(uuid.uuid4().hex)
    for base in sorted({replica.description.model for replica in ready}):
        named = {a.version: n for n, a in controller.record.adapters.items() if a.base == base}
        replicas = cycle(r for r in ready if r.description.model == base)
        answers = []
        for version, name in ({"": base} | named).items():
            with seat.using(version):
                answer = await _ask(seat, session, next(replicas), version, name, salt)
            if answer:
                answers.append(answer)
            else:
                report["warnings"].append(f"{name} did not answer.")
        report["warnings"] += _suspicions(answers)
    verdicts = await asyncio.gather(*(_verdict(fleet, replica) for replica in ready))
    for replica, verdict in zip(ready, verdicts, strict=True):
        report["replicas"][replica.id] = verdict | {"not_sharing": replica.status.not_sharing}
    report["ok"] = not report["warnings"] and not any(
        verdict["mismatches"] or "error" in verdict or "probe" in verdict["not_sharing"]
        for verdict in report["replicas"].values()
    )
    return report


async def _ask(
    seat: Seat, session: aiohttp.ClientSession, replica: Replica, version: str, name: str, salt: str
) -> Answer | None:
    length = max(_BLOCKS * replica.identity.block_size, _LEAST_TOKENS) + 1
    length = min(length, replica.description.max_model_len - 1)
    body = {
        "model": staged_name(version) if version else name,
        "prompt": [20 + at * 97 % 229 for at in range(length)],
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": 5,
        "cache_salt": salt,
    }
    try:
        if version:
            await seat.deliver(replica, version)
        url = f"{replica.description.url}/v1/completions"
        async with session.post(url, json=body, raise_for_status=True) as response:
            answer = await response.json()
    except (aiohttp.ClientError, ApiError):
        return None
    cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Answer(name, cached / length, answer["choices"][0]["logprobs"]["top_logprobs"][0])


def _suspicions(answers: list[Answer]) -> list[str]:
    alike = {
        later.name: earlier.name
        for earlier, later in combinations(answers, 2)
        if earlier.top_logprobs.keys() == later.top_logprobs.keys()
        and all(
            abs(p - later.top_logprobs[t]) < _SAME_LOGPROB for t, p in earlier.top_logprobs.items()
        )
    }
    return [
        f"{answer.name} reused {answer.reuse:.0%} of a prompt that only other versions had computed"
        + (
            f", and has the same output distribution as {alike[answer.name]}."
            if answer.name in alike
            else "."
        )
        for answer in answers
        if answer.reuse
    ]


async def _verdict(fleet: Fleet, replica: Replica) -> dict[str, Any]:
    try:
        verdict = await fleet.call(replica, "Verify", Empty(), _VERIFY_SECONDS)
    except grpc.aio.AioRpcError as error:
        return {"checks": 0, "mismatches": [], "error": reason_of(error)}
    return MessageToDict(verdict, True, preserving_proto_field_name=True)
