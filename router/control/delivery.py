"""Getting adapters onto replicas, and off them and the disk once nothing needs them."""

import asyncio
import contextlib
from collections.abc import Iterator

import grpc

from kvstore.adapters import FILES, AdapterStore
from kvstore.http import ApiError
from kvstore.rpc import reason_of
from kvstore.stubs.kvmesh_pb2 import AdapterPart, AdapterVersion
from router.fleet import Fleet
from router.replica import Replica

_PART_BYTES = 2 << 20
_PUT_SECONDS, _REMOVE_SECONDS = 300, 10


class Delivery:
    def __init__(self, store: AdapterStore, fleet: Fleet) -> None:
        self._store, self._fleet = store, fleet
        self._under_way: dict[tuple[Replica, str], asyncio.Task[ApiError | None]] = {}

    async def put(self, replica: Replica, version: str) -> ApiError | None:
        """A 400 if the replica refuses the adapter, and a 503 if it could not be asked."""
        key = replica, version
        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(self._send(replica, version))
            self._under_way[key].add_done_callback(lambda _: self._under_way.pop(key))
        return await asyncio.shield(self._under_way[key])

    async def remove_all_but(self, needed: set[str]) -> None:
        for version in self._store.versions() - needed:
            self._store.remove(version)
        await asyncio.gather(*(self._trim(r, needed) for r in self._fleet.replicas() if r.ready))

    async def _trim(self, replica: Replica, needed: set[str]) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):  # The next sweep tries again.
            for version in set(replica.status.adapters) - needed:
                request = AdapterVersion(version=version)
                await self._fleet.call(replica, "RemoveAdapter", request, _REMOVE_SECONDS)

    async def _send(self, replica: Replica, version: str) -> ApiError | None:
        if not all((self._store.path(version) / name).is_file() for name in FILES):
            return ApiError(503, "The adapter is missing from the state directory: load it again.")
        try:
            await self._fleet.call(replica, "PutAdapter", self._parts(version), _PUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                return ApiError(400, reason_of(error), param="lora_path")
            return ApiError(503, f"{replica.id} did not take the adapter: {reason_of(error)}")
        return None

    def _parts(self, version: str) -> Iterator[AdapterPart]:
        for name in FILES:
            with (self._store.path(version) / name).open("rb") as file:
                yield AdapterPart(version=version, file=name)
                while content := file.read(_PART_BYTES):
                    yield AdapterPart(version=version, file=name, content=content)
