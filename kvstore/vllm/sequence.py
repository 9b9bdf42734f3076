"""One request's state, and the restore that runs for it on the store's loop."""

import asyncio
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvstore import loop
from kvstore.activity import Progress
from kvstore.directory import Directory
from kvstore.handover import Handover
from kvstore.keys import BlockChain
from kvstore.prefix import Prefix
from kvstore.tasks import Background

_ROUTERS_ID = re.compile(r"[0-9a-f]{32}")
# With `n` above 1, vLLM puts each choice's number in front of the id.
_LATER_CHOICE = re.compile(r"[1-9][0-9]*_")


class Restore:
    """Make it, read it and end it from the scheduler's thread. Nothing here waits."""

    def __init__(
        self, store: Directory, background: Background, chain: BlockChain, engine_blocks: int
    ) -> None:
        self.done = False
        self.prefix: Prefix | None = None
        self.seconds = 0.0
        self.handover = Handover(store.tiers)
        self._store = store
        loop.call(self._start, background, chain, engine_blocks)

    def abandon(self) -> None:
        loop.call(self._abandon)

    async def load(self, pages: list[int], start: int, end: int) -> bool:
        """Instead of `abandon`: copy blocks into the engine as they come, and release them."""
        self.handover.open(pages, start, end)
        await asyncio.wait([self._task])
        if not (prefix := self.prefix):
            return False
        started = time.monotonic()
        with prefix.pinned:
            loaded = prefix.blocks >= end and await self._store.load(prefix, pages, start, end)
        self.seconds += time.monotonic() - started
        return loaded

    def _start(self, background: Background, chain: BlockChain, engine_blocks: int) -> None:
        self._task: asyncio.Task[None] = background.spawn(self._restore(chain, engine_blocks))

    async def _restore(self, chain: BlockChain, engine_blocks: int) -> None:
        started = time.monotonic()
        try:
            self.prefix = await self._store.restore(chain, engine_blocks, self.handover)
        finally:
            self.seconds, self.done = time.monotonic() - started, True

    def _abandon(self) -> None:
        self._task.cancel()
        if self.prefix:
            self.prefix.pinned.release()


@dataclass(eq=False)
class Sequence:
    request: Any
    progress: Progress
    keying: Future[BlockChain | str] | None = None
    """Set until the keys, or the reason why there are none, are known."""
    chain: BlockChain | None = None
    """None if the request bypasses the store."""
    may_load: bool = True
    takes_promises: bool = True
    """vLLM may be offered blocks that are still on their way."""
    restore: Restore | None = None
    engine_blocks: int = 0
    """The prefix that vLLM's own cache has for it."""
    first_computed: int | None = None
    """Where its steps began. None while it waits, also after a preemption."""
    saved_blocks: int = 0
    has_token: bool = False

    @classmethod
    def of(cls, request: Any) -> "Sequence":
        # vLLM puts a prefix and a suffix around the id that a router sent.
        name = found[0] if (found := _ROUTERS_ID.search(request.request_id)) else request.request_id
        # vLLM does not read caches for a request that wants its prompt's logprobs.
        skips = getattr(request, "skip_reading_external_kv", None)
        skips = request.skip_reading_prefix_cache if skips is None else skips
        progress = Progress(name, request.num_prompt_tokens)
        progress.repeat = bool(_LATER_CHOICE.match(request.request_id))
        # The scheduler takes requests only between steps, and that wait is queueing too.
        progress.arrived -= max(time.time() - request.arrival_time, 0)
        return cls(request, progress, may_load=not skips)

    def settled_tokens(self) -> int:
        """The tokens whose KV is surely written and accepted.

        vLLM counts a token as computed from when it is scheduled, drafts included. It also lets
        a request hit pages that a step in flight has yet to write, so nothing is sure before one
        of the request's own steps has ended.
        """
        request = self.request
        ended = request.num_computed_tokens - request.num_in_flight_tokens
        if self.first_computed is None or ended <= self.first_computed:
            return 0
        return int(min(ended, request.num_tokens))

    def keys_up_to_date(self) -> BlockChain:
        assert self.chain is not None
        self.chain.extend(self.request.all_token_ids[len(self.chain) :])
        return self.chain

    def abandon_restore(self) -> None:
        if self.restore:
            self.restore.abandon()
        self.restore = None
