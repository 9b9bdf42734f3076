"""The gRPC face of a directory. It answers whether the engine is idle or busy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc
import numpy as np

from kvstore.errors import KVMeshError
from kvstore.index import HEARTBEAT_SECONDS
from kvstore.keys import KEY_BYTES, split_keys
from kvstore.leases import MAX_LEASE_SECONDS
from kvstore.rpc import Context, admit
from kvstore.stubs.kvmesh_pb2 import (
    AdapterPart,
    AdapterVersion,
    Arenas,
    Chain,
    Description,
    Empty,
    Grant,
    Holding,
    LeaseRequest,
    Policy,
    ReleaseRequest,
    Status,
    Verdict,
)
from kvstore.tasks import run_to_end, wait_for

if TYPE_CHECKING:
    from kvstore.directory import Directory

_SAVE_WAIT_SECONDS = 0.25
# Lets the token that caused a change leave first, and makes one status of a burst.
_STATUS_DELAY_SECONDS = 0.005


class ReplicaService:
    def __init__(self, directory: "Directory", secret: str) -> None:
        self._directory = directory
        self._secret = secret

    async def Connect(self, request: Empty, context: Context) -> Arenas:
        await self._admit(context)
        # The caller may be new, and would otherwise go unseen until the next heartbeat.
        self._directory.beat_now.set()
        return self._directory.ranks.arenas

    async def Lease(self, request: LeaseRequest, context: Context) -> Grant:
        await self._admit(context)
        in_time = 0 <= request.disk_seconds < request.seconds <= MAX_LEASE_SECONDS
        if len(request.keys) % KEY_BYTES or not in_time:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad keys or lease length")
        directory, chain, started = self._directory, split_keys(request.keys), time.monotonic()
        tiers, disk, keys = directory.tiers, directory.disk, chain[request.skip :]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_WAIT_SECONDS):
                await tiers.settle(keys)
        grant = Grant(disk_seconds_per_block=disk.link.rates()[0] if disk else 0)
        label = tiers.label_of(keys[0]) if keys else None
        if label is None or not directory.rules.shares(label):
            return grant
        if disk and request.disk_seconds and disk.confirmed.is_set():
            await disk.promote(chain, label, request.disk_seconds)
        prefix = tiers.pin(keys)
        if runs := prefix.runs():
            tiers.lend(keys[: prefix.blocks])
            directory.counters["blocks_lent"] += prefix.blocks
            if directory.audit:
                directory.audit.lent(keys[: prefix.blocks], label)
            grant.lease = directory.leases.grant(prefix, request.seconds, time.monotonic())
            grant.spans.extend(run.span() for run in runs)
            grant.checksums = np.concatenate([run.checksums() for run in runs]).tobytes()
        grant.waited = time.monotonic() - started
        return grant

    async def Release(self, request: ReleaseRequest, context: Context) -> Empty:
        await self._admit(context)
        self._directory.leases.release(request.lease)
        if request.corrupt:
            self._directory.tiers.drop([request.corrupt])
        self._directory.activity.changed.fire()
        return Empty()

    async def Describe(self, request: Empty, context: Context) -> Description:
        await self._admit(context)
        return self._directory.description

    async def Watch(self, request: Empty, context: Context) -> AsyncIterator[Status]:
        await self._admit(context)
        activity = self._directory.activity
        await self._directory.joined.wait()
        seen, seen_ended = activity.reported, activity.ended
        while True:
            status, changed = self._directory.status(), activity.changed.next
            status.reports.extend(activity.reports_since(seen))
            status.endings.extend(activity.endings_since(seen_ended))
            seen, seen_ended = activity.reported, activity.ended
            yield status
            await wait_for(changed, HEARTBEAT_SECONDS)
            await asyncio.sleep(_STATUS_DELAY_SECONDS)

    async def Configure(self, request: Policy, context: Context) -> Empty:
        await self._admit(context)
        await asyncio.shield(self._directory.configure(request))
        return Empty()

    async def PutAdapter(self, parts: AsyncIterator[AdapterPart], context: Context) -> Empty:
        await self._admit(context)
        try:
            await self._directory.adapters.put(parts)
        except KVMeshError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._directory.activity.changed.fire()
        return Empty()

    async def RemoveAdapter(self, request: AdapterVersion, context: Context) -> Empty:
        await self._admit(context)
        directory = self._directory
        if request.version:
            await directory.adapters.remove(request.version)
            await run_to_end(directory.tiers.erase(lambda label: label.adapter == request.version))
            directory.activity.changed.fire()
        return Empty()

    async def Verify(self, request: Empty, context: Context) -> Verdict:
        await self._admit(context)
        verifier = self._directory.verifier
        return await verifier.verify_now() if verifier else Verdict()

    async def Locate(self, request: Chain, context: Context) -> Holding:
        await self._admit(context)
        if len(request.keys) % KEY_BYTES:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad keys")
        keys, tiers = split_keys(request.keys), self._directory.tiers.all
        return Holding(
            tiers={tier.name: tier.pool.match(keys) for tier in tiers},
            seen=max((tier.pool.remembered(keys) for tier in tiers), default=0),
        )

    async def _admit(self, context: Context) -> None:
        await admit(context, self._directory.card.incarnation, self._secret)
