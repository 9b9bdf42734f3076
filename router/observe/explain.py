"""What is cached for a request, and why two requests share or do not. It changes nothing."""

import asyncio
import time
from typing import Annotated, Any, NamedTuple

import grpc
import msgspec

from kvstore import http
from kvstore.http import ApiError
from kvstore.identity import OPEN_TENANT, Identity
from kvstore.stubs.kvmesh_pb2 import Chain, Holding
from router.access import ADMIN_TENANT
from router.control.record import ControlRecord
from router.fleet import Fleet
from router.keying import Query, tokens_of
from router.observe.compare import compare_tokens
from router.observe.prefixes import History
from router.placement import Placer, Quote
from router.prompts import Tokens
from router.replica import Replica

_LOCATE_SECONDS = 2.0
# The router tells a chat by its body, so any route will do.
_ROUTE = "/v1/completions"


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    body: dict[str, Any]
    tenant: str | None = None


class Question(msgspec.Struct, forbid_unknown_fields=True):
    requests: Annotated[list[Asked], msgspec.Meta(min_length=1, max_length=2)]


class _Envelope(msgspec.Struct):
    model: str | None = None
    cache_salt: str | None = None


class _Subject(NamedTuple):
    query: Query
    model: str
    client_salt: str | None
    replicas: list[Replica]
    tokens: Tokens

    @property
    def identity(self) -> Identity:
        return self.replicas[0].identity.for_request(self.query.salt, self.query.adapter)


class Explainer:
    def __init__(self, fleet: Fleet, placer: Placer, history: History) -> None:
        self._fleet, self._placer, self._history = fleet, placer, history

    async def explain(self, question: Question, control: ControlRecord) -> dict[str, Any]:
        subjects = [await self._subject(asked, control) for asked in question.requests]
        answer: dict[str, Any] = {"requests": [await self._whereabouts(s) for s in subjects]}
        if len(subjects) == 2:
            answer["comparison"] = await _compare(subjects[0], subjects[1], control)
        return answer

    async def _subject(self, asked: Asked, control: ControlRecord) -> _Subject:
        tenants, bases = control.tenants(), sorted(self._fleet.models)
        tenant = asked.tenant or (ADMIN_TENANT if tenants else OPEN_TENANT)
        if tenant not in ({ADMIN_TENANT, *tenants} if tenants else {OPEN_TENANT}):
            raise ApiError(404, f"No tenant is named {tenant[:200]!r}.")
        body = msgspec.json.encode(asked.body)
        request = http.decode(body, _Envelope)
        if request.model is None and len(bases) > 1:
            raise ApiError(400, f"Set `model` to one of: {', '.join(bases)}.", param="model")
        model = request.model or next(iter(bases), "")
        adapter = control.adapter_for(tenant, model)
        if bases and not adapter and model not in bases:
            raise http.unknown_model(model, bases)
        base = adapter.base if adapter else model
        replicas = [r for r in self._fleet.replicas() if r.ready and r.description.model == base]
        if not replicas:
            raise ApiError(503, "No replica is ready.")
        tokens = await asyncio.to_thread(tokens_of, body, replicas[0])
        if not (tokens.ids or tokens.more):
            raise ApiError(400, "The request has no `prompt`, `messages` or `input` to tokenise.")
        salt = control.scope(tenant).salt(request.cache_salt)
        query = Query("", tenant, _ROUTE, body, salt, adapter.version if adapter else "")
        return _Subject(query, model, request.cache_salt, replicas, tokens)

    async def _whereabouts(self, subject: _Subject) -> dict[str, Any]:
        query, (ids, more) = subject.query, subject.tokens
        found = await self._placer.locate(query, subject.replicas)
        quote = self._placer.quote(query, found)
        holdings = await asyncio.gather(*(self._ask(r, list(found[r].keys)) for r in found))
        rows, cached, seen, reusable = [], 0, 0, 0
        for (replica, sighting), holding in zip(found.items(), holdings, strict=True):
            size, keys = replica.block_size, sighting.keys
            tiers = {tier: size * blocks for tier, blocks in (holding or Holding()).tiers.items()}
            if replica.description.engine_blocks:
                tiers["engine"] = size * replica.sent.in_engine(keys)
            rows.append(_row(replica, tiers if holding is not None else None, quote))
            remembered = self._history.seen(keys, time.monotonic())
            # A store also remembers what it was asked for and never got to compute.
            if holding and any(tier.evicted for tier in replica.status.tiers):
                remembered = max(remembered, holding.seen)
            cached = max([cached, *tiers.values()])
            seen = max(seen, cached, size * remembered)
            reusable = max(reusable, size * len(keys))
        return {
            "tenant": query.tenant,
            "model": subject.model,
            "adapter": query.adapter or None,
            "block_size": subject.identity.block_size,
            "prompt_tokens": len(ids) + more,
            "cached_tokens": cached,
            "evicted_tokens": seen - cached,
            "never_seen_tokens": reusable - seen,
            "tail_tokens": len(ids) - reusable,
            "unknown_tokens": more,
            "replicas": sorted(rows, key=lambda row: str(row["id"])),
            "choice": quote.choice and quote.choice.id,
            "replicas_differ_in": [
                field
                for field in Identity.__struct_fields__
                if len({getattr(replica.identity, field) for replica in found}) > 1
            ],
        }

    async def _ask(self, replica: Replica, keys: list[bytes]) -> Holding | None:
        """The owner is the truth, and the index lists nothing of one that does not share."""
        try:
            chain = Chain(keys=b"".join(keys))
            holding: Holding = await self._fleet.call(replica, "Locate", chain, _LOCATE_SECONDS)
        except grpc.aio.AioRpcError:
            return None
        return holding


def _row(replica: Replica, tiers: dict[str, int] | None, quote: Quote) -> dict[str, Any]:
    service, prediction = quote.each[replica]
    return {
        "id": replica.id,
        "tiers": tiers,
        "not_sharing": replica.status.not_sharing or replica.description.refusal or None,
        "reused_tokens": prediction.cached_tokens,
        "queue_ms": 1e3 * prediction.wait,
        "transfer_ms": 1e3 * (service.fetch + service.load),
        "prefill_ms": 1e3 * (service.prefill + replica.costs.overhead),
        "ttft_ms": 1e3 * prediction.ttft,
    }


async def _compare(one: _Subject, other: _Subject, control: ControlRecord) -> dict[str, Any]:
    pair, differences = (one, other), []
    for field in Identity.__struct_fields__:
        values = [getattr(subject.identity, field) for subject in pair]
        if field != "salt" and values[0] != values[1]:
            differences.append({"field": field, "values": values})
    if control.owner(one.query.tenant) != control.owner(other.query.tenant):
        differences.append({"field": "tenant", "values": [s.query.tenant for s in pair]})
    if one.client_salt != other.client_salt:
        differences.append({"field": "cache_salt", "values": [s.client_salt for s in pair]})
    size, decode = other.identity.block_size, other.replicas[0].prompter.decode
    tokens = await asyncio.to_thread(compare_tokens, one.tokens.ids, other.tokens.ids, size, decode)
    shared = 0 if differences else tokens["shareable_tokens"]
    return {"identity_differences": differences, "shared_tokens": shared, **tokens}
