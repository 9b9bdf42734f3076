"""Keeping vLLM from reusing pages while the store reads them."""

import logging
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from kvstore import loop

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Hold:
    request: Any
    blocks: list[Any]
    reading: Future[Any] | None = None

    @property
    def pages(self) -> list[int]:
        return [block.block_id for block in self.blocks]

    def until(self, work: Coroutine[Any, Any, object]) -> None:
        self.reading = loop.submit(work)


class Holds:
    """References in vLLM's block pool, which outlast a request's end, abort or preemption."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._held: list[Hold] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    def take(self, request: Any, blocks: int) -> Hold:
        """Hold a request's first pages until the next `release_idle` that finds no reader."""
        hold = Hold(request, self._manager.get_blocks(request.request_id).blocks[0][:blocks])
        self._manager.block_pool.touch(hold.blocks)
        self._held.append(hold)
        return hold

    def will_free(self) -> bool:
        return any(hold.request.status != RequestStatus.RUNNING for hold in self._held)

    def release_all(self) -> None:
        """This waits, though only for copies within the replica."""
        wait([hold.reading for hold in self._held if hold.reading])
        self.release_idle()

    def release_idle(self) -> None:
        for hold in [hold for hold in self._held if not hold.reading or hold.reading.done()]:
            self._held.remove(hold)
            # Last first, so that vLLM evicts a prefix from its end.
            self._manager.block_pool.free_blocks(reversed(hold.blocks))
            if hold.reading and (error := hold.reading.exception()):
                log.error("Reading a request's pages failed", exc_info=error)
