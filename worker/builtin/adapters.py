"""LoRA in the built-in engine. Sequences under different adapters share each forward pass."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvstore.adapters import adapter_version, version_in
from kvstore.errors import KVMeshError
from kvstore.lora import Lora, LoraLimits, linear_shapes, read_lora

_RESIDENT = 8


class Adapter(NamedTuple):
    """A request holds its own, so neither an update nor an eviction changes it in mid-answer."""

    version: str
    lora: Lora


class Adapters:
    """Any number may be registered. The most recently used are kept in memory."""

    def __init__(self, network: Any, max_rank: int, resident: list[str]) -> None:
        """`resident` is kept equal to the versions in memory."""
        self._network, self._resident_versions = network, resident
        self.limits = LoraLimits(max_rank, linear_shapes(network))
        self._folders: dict[str, Path] = {}
        self._resident: OrderedDict[str, Adapter] = OrderedDict()

    def __contains__(self, name: str) -> bool:
        return name in self._folders

    async def load(self, name: str, folder: Path) -> None:
        self._keep(name, await asyncio.to_thread(self._read, name, folder))
        self._folders[name] = folder

    def unload(self, name: str) -> None:
        self._folders.pop(name, None)
        self._keep(name, None)

    async def get(self, name: str) -> Adapter:
        adapter = self._resident.get(name)
        adapter = adapter or await asyncio.to_thread(self._read, name, self._folders[name])
        self._keep(name, adapter if name in self._folders else None)
        return adapter

    def _keep(self, name: str, adapter: Adapter | None) -> None:
        self._resident.pop(name, None)
        if adapter:
            self._resident[name] = adapter
        if len(self._resident) > _RESIDENT:
            self._resident.popitem(last=False)
        self._resident_versions[:] = [kept.version for kept in self._resident.values()]

    def _read(self, name: str, folder: Path) -> Adapter:
        try:
            scale, factors = read_lora(folder, self.limits)
            version = adapter_version(folder)
        except OSError as error:
            raise KVMeshError(f"Cannot read the adapter: {error}") from None
        if version != version_in(name):
            raise KVMeshError("An engine takes an adapter only under the name of its digest.")
        to = partial(torch.Tensor.to, device=self._network.device, dtype=self._network.dtype)
        return Adapter(version, Lora(scale, {k: (to(a), to(b)) for k, (a, b) in factors.items()}))


@contextlib.contextmanager
def applied(network: Any, rows: Sequence[tuple[Lora, slice]], tokens: int) -> Iterator[None]:
    """For one forward pass over `tokens` packed tokens, adapt these stretches of them."""

    def adapt(
        layer: str, module: object, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> None:
        if output.shape[-2] != tokens:
            raise RuntimeError(f"{layer} does not see every token, so it cannot be adapted")
        for (scale, factors), part in rows:
            if layer in factors:
                a, b = factors[layer]
                output[..., part, :] += inputs[0][..., part, :] @ a.T @ b.T * scale

    with contextlib.ExitStack() as hooks:
        for layer in {layer for lora, _ in rows for layer in lora.factors}:
            hooks.enter_context(
                network.get_submodule(layer).register_forward_hook(partial(adapt, layer))
            )
        yield
