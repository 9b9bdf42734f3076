"""Following the replicas. Redis says who has joined; each one's own stream says how it is."""

import asyncio
import contextlib
import hashlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

import aiohttp
import grpc

from kvstore.index import Index, IndexUnavailableError
from kvstore.rpc import ReplicaCaller, reason_of
from kvstore.stubs.kvmesh_pb2 import Card, Description, Empty, Report
from kvstore.tasks import Background
from router.prompts import Prompter
from router.replica import Replica

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SILENCE_SECONDS = 6.0


class Fleet:
    def __init__(
        self,
        index: Index,
        session: aiohttp.ClientSession,
        secret: str,
        on_report: Callable[[Replica, Report], None],
    ) -> None:
        self._index, self._session, self._secret = index, session, secret
        self._on_report = on_report
        self._replicas: dict[str, Replica] = {}
        self._members: set[str] = set()
        self._callers: dict[str, ReplicaCaller] = {}
        self.models: dict[str, int] = {}
        """The longest request for each model that a replica serves, or has served."""
        self._prompters = weakref.WeakValueDictionary[bytes, Prompter]()
        self._background = Background()
        self._background.spawn(self._discover())

    def replicas(self) -> list[Replica]:
        """By id. A replica that has restarted hides its dead incarnation."""
        known = self._replicas.values()
        serving = {replica.id for replica in known if replica.ready}
        shown = [replica for replica in known if replica.ready or replica.id not in serving]
        return sorted(shown, key=lambda replica: replica.id)

    async def call(self, replica: Replica, method: str, request: object, seconds: float) -> Any:
        """A gRPC call. Raises AioRpcError, also for a replica that has left."""
        if not (caller := self._callers.get(replica.card.incarnation)):
            nothing = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, "it has left")
        return await getattr(caller.stub, method)(
            request, metadata=caller.metadata, timeout=seconds
        )

    async def close(self) -> None:
        await self._background.close()

    async def _discover(self) -> None:
        while True:
            with contextlib.suppress(IndexUnavailableError):
                cards = await self._index.members()
                self._members = {card.incarnation for card in cards}
                for card in cards:
                    if card.incarnation not in self._callers:
                        self._callers[card.incarnation] = ReplicaCaller(card, self._secret)
                        self._background.spawn(self._follow(card))
            await asyncio.sleep(_POLL_SECONDS)

    async def _follow(self, card: Card) -> None:
        """Until its stream has broken and Redis has dropped it too."""
        caller, last_reason = self._callers[card.incarnation], ""
        try:
            while card.incarnation in self._members:
                try:
                    await self._watch(card, caller)
                except (grpc.aio.AioRpcError, TimeoutError) as error:
                    if not last_reason:
                        last_reason = reason_of(error) or "it has gone silent"
                        log.warning("Replica %s is not serving: %s", card.replica, last_reason)
                if replica := self._replicas.get(card.incarnation):
                    replica.ready = False
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._replicas.pop(card.incarnation, None)
            del self._callers[card.incarnation]
            await caller.channel.close()

    async def _watch(self, card: Card, caller: ReplicaCaller) -> None:
        description: Description = await caller.stub.Describe(
            Empty(), metadata=caller.metadata, timeout=_SILENCE_SECONDS
        )
        if not description.url:
            await asyncio.sleep(_SILENCE_SECONDS)
            return
        prompter = await self._prompter(description)
        stream = caller.stub.Watch(Empty(), metadata=caller.metadata)
        try:
            while True:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    status = await stream.read()
                if status is grpc.aio.EOF:
                    return
                if card.incarnation not in self._replicas:
                    self._replicas[card.incarnation] = Replica(card, description, prompter, status)
                    self.models[description.model] = description.max_model_len
                replica = self._replicas[card.incarnation]
                replica.update(status)
                for report in status.reports:
                    self._on_report(replica, report)
                replica.ready = replica.ready or await self._is_healthy(description.url)
        finally:
            stream.cancel()

    async def _prompter(self, description: Description) -> Prompter:
        """Replicas of one model share one, so a request is tokenised once."""
        vocabulary = description.vocabulary
        key = hashlib.sha256(vocabulary.SerializeToString(deterministic=True)).digest()
        prompter = self._prompters.get(key) or await asyncio.to_thread(Prompter, vocabulary)
        description.ClearField("vocabulary")
        return self._prompters.setdefault(key, prompter)

    async def _is_healthy(self, url: str) -> bool:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS), self._session.get(f"{url}/health") as got:
                return got.ok
        except (aiohttp.ClientError, TimeoutError):
            return False
