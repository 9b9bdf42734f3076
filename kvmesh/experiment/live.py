"""Replaying a workload on a live fleet, open loop, one arm after another."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import statistics
import time
from collections.abc import AsyncIterator
from itertools import takewhile
from typing import Any

import msgspec

from kvmesh.client import FleetClient
from kvmesh.experiment.bodies import route_and_body
from kvmesh.experiment.samples import Arm, Parts, Run, Sample
from kvmesh.experiment.sending import exchange
from kvmesh.experiment.survey import Survey
from kvstore.errors import KVMeshError
from kvstore.tasks import run_to_end

log = logging.getLogger(__name__)

_CACHE = {"off": "off", "cold": "shared", "warm": "shared", "local": "local"}
_TICK_SECONDS = 5
_RECORDS_AT_ONCE = 1000
_RECORDS_SECONDS = 10


class Replay:
    """One arm. Its own `cache_salt` keeps it from every other arm, run and user of the fleet."""

    def __init__(
        self, arm: Arm, run: Run, fleet: Survey, sender: FleetClient, admin: FleetClient
    ) -> None:
        self._arm, self._run, self._fleet = arm, run, fleet
        self._sender, self._admin = sender, admin
        self._salt = secrets.token_hex(16)
        self._began = time.perf_counter()
        self._unrecorded: dict[str, Sample] = {}

    async def run(self) -> None:
        """If it is cancelled, the arm keeps what was measured."""
        arm, workload = self._arm, self._run.workload
        try:
            if arm.is_warmed and workload.earlier:
                await self._phase(f"{arm.label}, warming up", workload.earlier, arm.warm_up)
                arm.warm_up_seconds = self._now()
            await self._phase(arm.label, workload.measured, arm.samples)
        finally:
            arm.seconds = self._now() - arm.warm_up_seconds
            # Keeping all that were answered would drop just the slow ones.
            arm.samples = list(takewhile(_has_ended, arm.samples))
            await run_to_end(self._finish())

    async def _finish(self) -> None:
        await self._collect_records()
        self._arm.mark_repeats(self._run.workload, self._fleet.engine_block)

    def _now(self) -> float:
        return time.perf_counter() - self._began

    async def _phase(self, label: str, numbers: range, samples: list[Sample]) -> None:
        requests = self._run.workload.requests
        start = self._now() - requests[numbers[0]].arrival
        async with self._ticking(label, samples, len(numbers)), asyncio.TaskGroup() as sending:
            for number in numbers:
                request = requests[number]
                due = start + request.arrival
                await asyncio.sleep(due - self._now())
                sample = Sample(
                    number=number,
                    tenant=request.tenant,
                    adapter=request.adapter,
                    sent=due,
                    tokens=request.tokens,
                )
                samples.append(sample)
                sending.create_task(self._send(sample, measured=samples is self._arm.samples))

    async def _send(self, sample: Sample, measured: bool) -> None:
        workload, fleet = self._run.workload, self._fleet
        request = workload.requests[sample.number]
        route, body = route_and_body(request, sample.number, workload.block_size)
        # One key sends everything, so the salt is what keeps a file's tenants and models apart.
        scope = request.tenant, request.adapter, request.model, body.get("cache_salt")
        body["cache_salt"] = hashlib.sha256(msgspec.json.encode((self._salt, scope))).hexdigest()
        body["model"] = fleet.model_for(request)
        cache = _CACHE[self._arm.name]
        done = await exchange(self._sender, route, body, cache, self._run.timeout_seconds)
        sample.late_ms = max(1e3 * (done.started - self._began - sample.sent), 0)
        sample.id, sample.sent, sample.error = done.id, done.started - self._began, done.error
        if done.ttft is not None and not done.error:
            sample.ttft_ms = 1e3 * done.ttft
            if measured and done.id:
                self._unrecorded[done.id] = sample

    @contextlib.asynccontextmanager
    async def _ticking(self, label: str, samples: list[Sample], total: int) -> AsyncIterator[None]:
        def show() -> None:
            times = [sample.ttft_ms for sample in samples if sample.ttft_ms is not None]
            failed = sum(bool(sample.error) for sample in samples)
            median = f", median TTFT {statistics.median(times):,.0f} ms" if times else ""
            log.info("%s: %d of %d answered, %d failed%s", label, len(times), total, failed, median)

        async def tick() -> None:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                show()
                await self._collect_records()  # A router keeps only its latest.

        ticks = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticks.cancel()
        show()

    async def _collect_records(self) -> None:
        ids = list(self._unrecorded)
        for start in range(0, len(ids), _RECORDS_AT_ONCE):
            try:
                async with asyncio.timeout(_RECORDS_SECONDS):
                    wanted = {"ids": ids[start : start + _RECORDS_AT_ONCE]}
                    records = (await self._admin.ask("/admin/requests", wanted))["records"]
            except (KVMeshError, TimeoutError) as error:
                log.warning("Cannot read the requests' records. %s", error)
                return
            for record in records:
                if record["prefill_ms"] is not None:
                    self._add_record(self._unrecorded.pop(record["id"]), record)

    def _add_record(self, sample: Sample, record: dict[str, Any]) -> None:
        sample.replica, sample.tokens = record["replica"], record["prompt_tokens"]
        for origin in ("local", "peer", "recomputed", "declined", "evicted"):
            setattr(sample, f"{origin}_tokens", record[f"{origin}_tokens"])
        routing = record["retry_ms"] + record["routing_ms"]
        timed = routing, record["queue_ms"], record["transfer_ms"], record["prefill_ms"]
        sample.parts_ms = Parts(*timed, delivery=(sample.ttft_ms or 0) - sum(timed))
        ignored = "The router ignored the x-kvmesh-cache header: does a proxy drop it?"
        if not record["cache"] and ignored not in self._run.notes:
            self._run.notes.append(ignored)


def _has_ended(sample: Sample) -> bool:
    return sample.ttft_ms is not None or sample.error is not None
