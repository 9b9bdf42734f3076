"""Checking hits by recomputing them. This is what catches a field missing from the key.

The KV that a request was served is sketched from the engine's own pages. The same tokens are
then sent through the engine under a salt that was never used, which bypasses every cache.
"""

import asyncio
import contextlib
import logging
import math
import random
import time
import uuid
from collections import Counter, deque
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

import msgspec

from kvstore.activity import Activity, Progress
from kvstore.cost import Meter
from kvstore.engine_client import EngineClient, EngineRefusedError
from kvstore.identity import BYPASS_SALT, GATEWAY, Identity, Scope, cache_mode
from kvstore.keys import BlockChain
from kvstore.ranks import ENGINE, Ranks, span
from kvstore.rules import Rules, label_of
from kvstore.sketch import excess
from kvstore.stubs.kvmesh_pb2 import Job, Mismatch, Verdict
from kvstore.tasks import Background, run_to_end, wait_for

log = logging.getLogger(__name__)

_PROBE_TOKENS = 64
_RECENT_PROMPTS, _RECENT_TOKENS = 8, 256
_IDLE_WAIT_SECONDS = 30.0
_SKETCH_SECONDS = 30.0
_KEPT_MISMATCHES = 16


class Sample(NamedTuple):
    """Whole blocks of a prompt, and one more token, since the last is never reused."""

    tokens: list[int]
    model: str
    """The engine's name for the model or adapter."""
    identity: Identity


class Served(NamedTuple):
    sketch: bytes
    blocks: int
    source: str


class _Wanted(NamedTuple):
    reused_only: bool
    served: asyncio.Future[Served]


class Verifier:
    def __init__(
        self,
        *,
        engine: EngineClient,
        ranks: Ranks,
        rules: Rules,
        meter: Meter,
        activity: Activity,
        counters: Counter[str],
        background: Background,
        base: Sample,
        replica: str,
        share: float,
    ) -> None:
        """`base` names the base model. `share` is the part of prefill work that checks may add."""
        self._engine, self._ranks, self._rules, self._meter = engine, ranks, rules, meter
        self._activity, self._counters, self._background = activity, counters, background
        self._replica, self._share, self._block_size = replica, share, base.identity.block_size
        length = max(_PROBE_TOKENS, self._block_size) + 1
        self._probe = base._replace(tokens=[10 + at * 89 % 239 for at in range(length)])
        self._mismatches: deque[Mismatch] = deque(maxlen=_KEPT_MISMATCHES)
        self._wanted: dict[str, _Wanted] = {}
        self._recent: deque[Sample] = deque(maxlen=_RECENT_PROMPTS)
        self._credit, self._checking = 0.0, False
        # Drawn ahead and kept until it is affordable, or only short checks would ever be made.
        self._next_fraction = random.random()

    async def compute_probe(self) -> None:
        await self._engine.wait_until_up()
        self._ranks.arenas.probe = (await self._recompute(self._probe)).sketch

    def unanswered(self) -> list[Mismatch]:
        return [m for m in self._mismatches if m.fleet_epoch >= self._rules.policy.fleet_epoch]

    def forget_purged(self) -> None:
        kept = [s for s in self._recent if not self._rules.is_purged(label_of(s.identity))]
        self._recent = deque(kept, maxlen=_RECENT_PROMPTS)

    def inspect(
        self, progress: Progress, prompt: Sample, pages: Sequence[int]
    ) -> Coroutine[Any, Any, None] | None:
        size, reused = self._block_size, progress.local_tokens + progress.peer_tokens
        source = progress.source if progress.peer_tokens else self._replica
        if wanted := self._wanted.get(progress.request):
            blocks = (reused if wanted.reused_only else len(prompt.tokens) - 1) // size
            return self._deliver(wanted.served, pages[:blocks], source)
        if cache_mode(prompt.identity.salt) == "off":
            return None
        if len(prompt.tokens) > size:
            self._recent.append(self._head(prompt, _RECENT_TOKENS // size or 1))
        costs = self._meter.costs()
        self._credit += self._share * (costs.overhead + costs.prefill(len(prompt.tokens), reused))
        blocks = int(self._next_fraction * (reused // size)) + 1
        price = costs.overhead + costs.prefill(blocks * size + 1)
        if reused < size or price > self._credit or self._checking or not self._share:
            return None
        self._credit, self._checking, self._next_fraction = 0.0, True, random.random()
        served = asyncio.get_running_loop().create_future()
        self._background.spawn(self._check_when_idle(self._head(prompt, blocks), served))
        source = source if blocks * size > progress.local_tokens else self._replica
        return self._deliver(served, pages[:blocks], source)

    async def verify_now(self) -> Verdict:
        """Recompute the probe, and replay recent prompts to check what the caches give them."""
        verdict = Verdict()
        probe = self._ranks.arenas.probe
        checks = [(self._probe, Served(probe, 0, self._replica))] if probe else []
        for sample in list(self._recent):
            try:
                served = await self._send(sample, sample.identity.salt, reused_only=True)
            except EngineRefusedError:  # Its adapter has been unloaded since.
                continue
            if served.blocks:
                checks.append((self._head(sample, served.blocks), served))
        for sample, served in checks:
            with contextlib.suppress(EngineRefusedError):
                if mismatch := await self._check(sample, served):
                    verdict.mismatches.append(mismatch)
                verdict.checks += 1
        return verdict

    def _is_busy(self) -> bool:
        return self._activity.running_tokens > 0

    def _head(self, prompt: Sample, blocks: int) -> Sample:
        blocks = min(blocks, (len(prompt.tokens) - 1) // self._block_size)
        return prompt._replace(tokens=prompt.tokens[: blocks * self._block_size + 1])

    async def _deliver(self, to: asyncio.Future[Served], pages: Sequence[int], source: str) -> None:
        written = await run_to_end(self._ranks.run(Job(sketch=span(ENGINE, pages))))
        if written.error and not to.done():
            to.set_exception(EngineRefusedError(written.error))
        elif not to.done():
            to.set_result(Served(written.sketch, len(pages), source))

    async def _check_when_idle(self, sample: Sample, served: asyncio.Future[Served]) -> None:
        activity, deadline = self._activity, time.monotonic() + _IDLE_WAIT_SECONDS
        try:
            while self._is_busy() and (left := deadline - time.monotonic()) > 0:
                await wait_for(activity.changed.next, left)
            await self._check(sample, await _in_time(served))
        except (EngineRefusedError, TimeoutError):
            self._counters["verifications_abandoned"] += 1
        finally:
            self._checking = False

    async def _check(self, sample: Sample, served: Served) -> Mismatch | None:
        worst = excess(served.sketch, (await self._recompute(sample)).sketch)
        self._counters["verifications"] += 1
        self._activity.changed.fire()
        if worst <= 1:
            noise = "verification_noise_percent"
            self._counters[noise] = max(self._counters[noise], math.ceil(100 * worst))
            return None
        # The recomputation may be the wrong side. If so, this replica's probe has changed too.
        probe, source = self._ranks.arenas.probe, served.source
        if probe and excess(probe, (await self._recompute(self._probe)).sketch) > 1:
            source = self._replica
        shown = sample.identity
        if (owner := Scope.of_salt(shown.salt).owner).startswith(GATEWAY):
            shown = shown.for_request(owner, shown.adapter)  # A gateway's salt may be a secret.
        mismatch = Mismatch(
            source=source,
            key_prefix=BlockChain(sample.identity, sample.tokens).keys[0][:8].hex(),
            identity=msgspec.json.encode(shown).decode(),
            excess=min(worst, 1e30),
            fleet_epoch=self._rules.policy.fleet_epoch,
        )
        self._counters["verification_mismatches"] += 1
        self._mismatches.append(mismatch)
        log.error(
            "KV from %s differs from its recomputation by %.3g times the tolerance: key %s, %s",
            *(mismatch.source, worst, mismatch.key_prefix, mismatch.identity),
        )
        return mismatch

    async def _recompute(self, sample: Sample) -> Served:
        return await self._send(sample, BYPASS_SALT + uuid.uuid4().hex, reused_only=False)

    async def _send(self, sample: Sample, salt: str, reused_only: bool) -> Served:
        request = uuid.uuid4().hex
        wanted = _Wanted(reused_only, asyncio.get_running_loop().create_future())
        self._wanted[request] = wanted
        body = {"model": sample.model, "prompt": sample.tokens, "max_tokens": 1}
        try:
            await self._engine.post("/v1/completions", body | {"cache_salt": salt or None}, request)
            return await _in_time(wanted.served)
        except TimeoutError:
            raise EngineRefusedError("the engine did not show its KV") from None
        finally:
            del self._wanted[request]


async def _in_time(served: asyncio.Future[Served]) -> Served:
    async with asyncio.timeout(_SKETCH_SECONDS):
        return await served
