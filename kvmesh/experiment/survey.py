"""What a live fleet serves and how fast, so that a workload can be fitted to it."""

import asyncio
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvmesh.client import FleetClient
from kvmesh.experiment.bodies import completion, made_up_tokens
from kvmesh.experiment.builtin import LONGEST_BLOCKS, USUAL_BLOCKS
from kvmesh.experiment.sending import Exchange, exchange
from kvmesh.process import with_progress
from kvmesh.simulate.trace import Request
from kvstore.cost import CostModel
from kvstore.errors import KVMeshError

# A usual prompt takes this long to prefill, which is 8k tokens of an 8B model on an H100.
_USUAL_SECONDS = 0.25
_USUAL_TOKENS = 256, 8192
_LEAST_ENGINE_BLOCKS = 8
_PROBE_ANSWER = 3


@dataclass(frozen=True)
class Survey:
    model: str
    served: dict[str, str]
    """The names of the model and its adapters, by name and by version, which records give."""
    description: str
    replicas: int
    max_length: int
    engine_block: int
    costs: CostModel
    """One for every arm, scaled to what the replicas did when all were busy."""
    usual_tokens: int
    decode_seconds: float
    notes: list[str]
    replica_ids: tuple[str, ...] = ()

    def model_for(self, request: Request) -> str:
        return self.served.get(request.adapter) or self.served.get(request.model) or self.model


async def survey(
    sender: FleetClient, admin: FleetClient, asked: str | None, timeout: float
) -> Survey:
    """Its probes also take the first request's costs, such as compiling, out of the first arm."""
    models = {model["id"]: model for model in (await sender.ask("/v1/models"))["data"]}
    model = _choose(models, asked)
    base = models[model].get("parent", model)
    replicas = await _serving(admin, base)
    notes = _notes(replicas)
    max_length, block = models[base]["max_model_len"], replicas[0]["identity"]["block_size"]
    # A built-in workload's longest prompt leaves a third of the context for its answer.
    most = min(_USUAL_TOKENS[1], max_length * 2 * USUAL_BLOCKS // (3 * LONGEST_BLOCKS))
    tokens = min(max(_USUAL_TOKENS[0], _LEAST_ENGINE_BLOCKS * block), max(most, 1))

    async def probe_all(tokens: int) -> tuple[float, float]:
        body = completion(made_up_tokens(b"probe", tokens), _PROBE_ANSWER) | {"model": model}
        done = await asyncio.gather(*(_probe(sender, body, r["id"], timeout) for r in replicas))
        ttfts = [one.ttft or one.seconds for one in done]
        decoding = [one.seconds - ttft for one, ttft in zip(done, ttfts, strict=True)]
        return statistics.median(ttfts), statistics.median(decoding) / (_PROBE_ANSWER - 1)

    await probe_all(tokens)
    seconds, decode = await probe_all(tokens)
    while seconds < _USUAL_SECONDS / 1.5 and 2 * tokens <= most:
        seconds, decode = await probe_all(tokens := 2 * tokens)
    replicas = await _serving(admin, base)
    a, b = (statistics.median(replica["costs"][name] for replica in replicas) for name in "ab")
    shape = CostModel(a, b) if a else CostModel(1.0)
    scale = seconds / shape.prefill(tokens)
    first, count = replicas[0], len(replicas)
    return Survey(
        model=model,
        served={
            alias: name
            for name, listed in models.items()
            if listed.get("parent", name) == base
            for alias in (listed.get("version", name), name)
        },
        description=f"{count} replica{'s' * (count > 1)} of {base} "
        f"({first['identity']['engine']}, {first['device']})",
        replicas=count,
        max_length=max_length,
        engine_block=block,
        costs=CostModel(scale * shape.a, scale * shape.b),
        usual_tokens=tokens,
        decode_seconds=decode,
        notes=notes,
        replica_ids=tuple(replica["id"] for replica in replicas),
    )


async def prime(sender: FleetClient, fleet: Survey, longest: int, timeout: float) -> None:
    """An engine's first long prompt pays for memory that later ones find ready."""
    if (tokens := min(longest, fleet.max_length - 1)) > 2 * fleet.usual_tokens:
        body = completion(made_up_tokens(b"probe", tokens), 1) | {"model": fleet.model}
        sending = partial(exchange, sender, "/v1/completions", body, "off", timeout)
        await with_progress(
            "Sending each replica one long prompt", asyncio.gather(*map(sending, fleet.replica_ids))
        )


def _choose(models: dict[str, dict[str, Any]], asked: str | None) -> str:
    bases = [name for name, model in models.items() if "parent" not in model]
    if not bases:
        raise KVMeshError("The fleet has no ready replica.")
    if asked is None and len(bases) == 1:
        return bases[0]
    if asked not in models:
        raise KVMeshError(f"Give --model one of those that the fleet serves: {', '.join(models)}.")
    return asked


async def _serving(admin: FleetClient, model: str) -> list[dict[str, Any]]:
    replicas = (await admin.ask("/admin/replicas"))["replicas"]
    if not (ready := [r for r in replicas if r["ready"] and r["model"] == model]):
        raise KVMeshError(f"The fleet has no ready replica of {model}.")
    return ready


async def _probe(
    sender: FleetClient, body: dict[str, Any], replica: str, timeout: float
) -> Exchange:
    done = await exchange(sender, "/v1/completions", body, "off", timeout, replica)
    if done.error:
        raise KVMeshError(f"A trial request to {replica} failed: {done.error}")
    return done


def _notes(replicas: list[dict[str, Any]]) -> list[str]:
    notes = []
    if any(replica["not_sharing"] or replica["cache"] != "shared" for replica in replicas):
        notes.append("Not every replica shares its cache: see kvmesh status, and --cache.")
    if any(replica["prefilling"] + replica["decoding"] for replica in replicas):
        notes.append("The fleet had other traffic, which may have differed between the arms.")
    return notes
