"""Following the replicas. Redis says who has joined; each one's own stream says how it is."""

import asyncio
import contextlib
import hashlib
import logging
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import grpc

from kvstore.index import Index, IndexUnavailableError
from kvstore.rpc import ReplicaCaller, reason_of
from kvstore.stubs.kvmesh_pb2 import Card, Description, Empty, Status
from kvstore.tasks import Background
from router.prompts import Prompter
from router.replica import Replica

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_HEALTH_SECONDS = 2.0
_SILENCE_SECONDS = 6.0
# What gRPC tells the callers of a server that is stopped in good order.
_SERVER_STOPPED = "Cancelling all calls"


class Fleet:
    def __init__(
        self,
        index: Index,
        session: aiohttp.ClientSession,
        secret: str,
        on_status: Callable[[Replica, Status], None],
    ) -> None:
        self._index, self._session, self._secret = index, session, secret
        self._on_status = on_status
        self._replicas: dict[str, Replica] = {}
        self._members: set[str] = set()
        self._callers: dict[str, ReplicaCaller] = {}
        self.models: dict[str, int] = {}
        """The longest request for each model that a replica serves, or has served."""
        self._waiting: dict[asyncio.Timeout, Replica] = {}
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
        if caller := self._callers.get(replica.card.incarnation):
            try:
                call = getattr(caller.stub, method)
                return await call(request, metadata=caller.metadata, timeout=seconds)
            except asyncio.CancelledError:
                # Closing a channel cancels its calls, which is not the caller's cancellation.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
        nothing = grpc.aio.Metadata()
        raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, "it has left")

    @contextlib.asynccontextmanager
    async def while_alive(self, replica: Replica) -> AsyncIterator[None]:
        """Raises TimeoutError once the replica is found frozen or cut off.

        One that has died resets its connections, and one that is draining finishes its answers.
        """
        async with asyncio.timeout(None) as waiting:
            self._waiting[waiting] = replica
            try:
                yield
            finally:
                self._waiting.pop(waiting, None)

    async def close(self) -> None:
        self._replicas.clear()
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
                silent = False
                try:
                    await self._watch(card, caller)
                except (grpc.aio.AioRpcError, TimeoutError) as error:
                    silent = isinstance(error, TimeoutError)
                    if not last_reason:
                        last_reason = reason_of(error) or "it has gone silent"
                        if last_reason == _SERVER_STOPPED:
                            log.info("Replica %s has stopped", card.replica)
                        else:
                            log.warning("Replica %s is not serving: %s", card.replica, last_reason)
                if replica := self._replicas.get(card.incarnation):
                    replica.ready = False
                    if silent:
                        self._give_up_on(replica)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            if replica := self._replicas.pop(card.incarnation, None):
                self._background.spawn(self._give_up_later(replica))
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
        stream, checking = caller.stub.Watch(Empty(), metadata=caller.metadata), None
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
                self._on_status(replica, status)
                checking = checking or self._background.spawn(self._keep_checking(replica))
        finally:
            stream.cancel()
            if checking:
                checking.cancel()

    async def _keep_checking(self, replica: Replica) -> None:
        """An engine's server may be another process than its store, and fail by itself."""
        url = f"{replica.description.url}/health"
        while True:
            try:
                async with asyncio.timeout(_SILENCE_SECONDS), self._session.get(url) as answer:
                    replica.ready = answer.ok
            except aiohttp.ClientError:
                replica.ready = False
            except TimeoutError:
                self._give_up_on(replica)
            await asyncio.sleep(_HEALTH_SECONDS if replica.ready else _POLL_SECONDS)

    async def _give_up_later(self, replica: Replica) -> None:
        await asyncio.sleep(_SILENCE_SECONDS)  # Its last answers may still be on their way.
        self._give_up_on(replica)

    def _give_up_on(self, replica: Replica) -> None:
        replica.ready = False
        for waiting in [waiting for waiting, on in self._waiting.items() if on is replica]:
            del self._waiting[waiting]
            waiting.reschedule(0)

    async def _prompter(self, description: Description) -> Prompter:
        """Replicas of one model share one, so a request is tokenised once."""
        vocabulary = description.vocabulary
        key = hashlib.sha256(vocabulary.SerializeToString(deterministic=True)).digest()
        prompter = self._prompters.get(key) or await asyncio.to_thread(Prompter, vocabulary)
        description.ClearField("vocabulary")
        return self._prompters.setdefault(key, prompter)
