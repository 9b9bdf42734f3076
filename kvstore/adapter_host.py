"""The adapters that a replica has been sent. No file system is shared with the controller."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from kvstore.adapters import FILES, MAX_ADAPTER_BYTES, AdapterStore, staged_name
from kvstore.children import temporary_folder
from kvstore.engine_client import EngineClient, EngineRefusedError
from kvstore.errors import KVMeshError
from kvstore.stubs.kvmesh_pb2 import AdapterPart


class AdapterHost:
    def __init__(self, engine: EngineClient) -> None:
        self.check: Callable[[Path], object] | None = None
        """Raises KVMeshError for an adapter that does not fit. An engine with LoRA sets it."""
        self.loaded: set[str] = set()
        self._engine = engine
        self._folder: Path | None = None
        self._closing = contextlib.ExitStack()
        self._changing = asyncio.Lock()

    async def put(self, parts: AsyncIterator[AdapterPart]) -> None:
        if self.check is None:
            raise KVMeshError("This fleet takes no adapters: start it with --enable-lora.")
        store = self._store()
        with store.incoming() as incoming:
            version = await _receive(parts, Path(incoming))
            async with self._changing:
                if version in self.loaded:
                    return
                await asyncio.to_thread(self.check, Path(incoming))
                if (arrived := await asyncio.to_thread(store.adopt, Path(incoming))) != version:
                    raise OSError(f"adapter {version} arrived as {arrived}")
                body = {"lora_name": staged_name(version), "lora_path": str(store.path(version))}
                try:
                    await self._engine.post("/v1/load_lora_adapter", body)
                except EngineRefusedError as error:
                    store.remove(version)
                    raise KVMeshError(f"The engine refused the adapter: {error}") from None
                self.loaded.add(version)

    async def remove(self, version: str) -> None:
        async with self._changing:
            if version in self.loaded:
                await self._engine.post(
                    "/v1/unload_lora_adapter", {"lora_name": staged_name(version)}
                )
                self.loaded.remove(version)
                self._store().remove(version)

    def close(self) -> None:
        self._closing.close()

    def _store(self) -> AdapterStore:
        if not self._folder:
            self._folder = self._closing.enter_context(temporary_folder("kvmesh-adapters-"))
        return AdapterStore(self._folder)


async def _receive(parts: AsyncIterator[AdapterPart], folder: Path) -> str:
    version, size = "", 0
    async for part in parts:
        version, size = part.version, size + len(part.content)
        if part.file not in FILES or size > 2 * MAX_ADAPTER_BYTES:
            raise KVMeshError("An adapter is a config and weights, within the size limit.")
        with (folder / part.file).open("ab") as file:
            file.write(part.content)
    return version
