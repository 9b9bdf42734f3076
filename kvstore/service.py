"""The gRPC face of a directory. It answers whether the engine is idle or busy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc
import numpy as np

from kvstore.index import HEARTBEAT_SECONDS
from kvstore.keys import KEY_BYTES, split_keys
from kvstore.leases import MAX_LEASE_SECONDS
from kvstore.rpc import Context, admit
from kvstore.stubs.kvmesh_pb2 import (
    Arenas,
    Description,
    Empty,
    Grant,
    LeaseRequest,
    ReleaseRequest,
    Status,
)
from kvstore.tasks import wait_for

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
        if len(request.keys) % KEY_BYTES or not 0 < request.seconds <= MAX_LEASE_SECONDS:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad keys or lease length")
        directory, keys = self._directory, split_keys(request.keys)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_WAIT_SECONDS):
                await directory.tiers.settle(keys, fetches=False)
        prefix = directory.tiers.pin(keys)
        if not (runs := prefix.runs()):
            return Grant()
        directory.counters["blocks_lent"] += prefix.blocks
        return Grant(
            lease=directory.leases.grant(prefix, request.seconds, time.monotonic()),
            spans=[run.span() for run in runs],
            checksums=np.concatenate([run.checksums() for run in runs]).tobytes(),
        )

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
        seen = activity.reported
        while True:
            status, changed = self._directory.status(), activity.changed.next
            status.reports.extend(activity.reports_since(seen))
            seen = activity.reported
            yield status
            await wait_for(changed, HEARTBEAT_SECONDS)
            await asyncio.sleep(_STATUS_DELAY_SECONDS)

    async def _admit(self, context: Context) -> None:
        await admit(context, self._directory.card.incarnation, self._secret)
