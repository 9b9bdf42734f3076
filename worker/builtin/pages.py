"""The KV memory of running sequences. Each has one unbroken range, so attention needs no gather."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

import torch

from kvstore.copies import Pages
from kvstore.memory import zeros
from kvstore.sketch import KVLayer
from kvstore.tasks import Pulse
from worker.builtin.model import Model

BLOCK_SIZE = 16


def page_bytes(model: Model) -> int:
    values = math.prod(model.key_shape) + math.prod(model.value_shape)
    return int(model.layers * BLOCK_SIZE * values * model.network.dtype.itemsize)


class KVCache:
    def __init__(self, model: Model, pages: int) -> None:
        self.capacity = pages
        self.keys = _allocate(model, pages, model.key_shape)
        self.values = _allocate(model, pages, model.value_shape)
        self._taken: list[range] = []
        self._turn = asyncio.Lock()
        self._freed = Pulse()

    def pages(self) -> Pages:
        tensors = (self.keys, self.values)
        return Pages([t.view(len(t), self.capacity, -1).transpose(0, 1) for t in tensors])

    def layers(self) -> list[KVLayer]:
        return [
            KVLayer(depth, layer.view(self.capacity, -1), layer.dtype)
            for tensor in (self.keys, self.values)
            for depth, layer in enumerate(tensor)
        ]

    def touch(self, tokens: int) -> None:
        """Make the first pages resident, or the first hit would pay for their page faults."""
        self.keys[:, :tokens] = self.values[:, :tokens] = 0

    @contextlib.asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[range]:
        """Pages for this many tokens. Callers wait in order, so a long one is not starved."""
        count = min(math.ceil(tokens / BLOCK_SIZE), self.capacity)
        async with self._turn:
            while (pages := self._first_fit(count)) is None:
                await self._freed.next.wait()
            self._taken.append(pages)
        try:
            yield pages
        finally:
            self._taken.remove(pages)
            self._freed.fire()

    def _first_fit(self, count: int) -> range | None:
        start = 0
        for taken in sorted(self._taken, key=lambda pages: pages.start):
            if taken.start - start >= count:
                break
            start = taken.stop
        return range(start, start + count) if start + count <= self.capacity else None


def _allocate(model: Model, pages: int, head_shape: tuple[int, int]) -> torch.Tensor:
    shape = (model.layers, pages * BLOCK_SIZE, *head_shape)
    return zeros(shape, model.network.dtype, model.network.device)
