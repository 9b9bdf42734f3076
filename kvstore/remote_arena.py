"""An arena's port for a directory that may be in another process of this machine."""

import secrets
import uuid
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvstore.network import LOOPBACK
from kvstore.ranks import ArenaPort
from kvstore.rpc import Caller, Context, admit, bind_server, reason_of
from kvstore.stubs.arena_pb2_grpc import ArenaStub, add_ArenaServicer_to_server
from kvstore.stubs.kvmesh_pb2 import ArenaInfo, Job, Outcome

_in_this_process: dict[str, ArenaPort] = {}


@dataclass(frozen=True)
class ArenaTicket:
    """All that it takes to use an arena, so it must stay within the engine."""

    address: str
    incarnation: str
    secret: str = field(repr=False)
    info: bytes = field(repr=False)


class ArenaServer:
    """It has a secret of its own, since only its directory has any business here."""

    def __init__(self, arena: ArenaPort) -> None:
        self._arena = arena
        self._server, address = bind_server(LOOPBACK)
        info = arena.info.SerializeToString()
        self.ticket = ArenaTicket(address, uuid.uuid4().hex, secrets.token_hex(), info)

    async def start(self) -> None:
        add_ArenaServicer_to_server(self, self._server)
        await self._server.start()
        _in_this_process[self.ticket.incarnation] = self._arena

    async def close(self) -> None:
        del _in_this_process[self.ticket.incarnation]
        await self._server.stop(None)

    async def Run(self, job: Job, context: Context) -> Outcome:
        await admit(context, self.ticket.incarnation, self.ticket.secret)
        return await self._arena.run(job)


class RemoteArena(Caller):
    def __init__(self, ticket: ArenaTicket) -> None:
        super().__init__(ticket.address, ticket.incarnation, ticket.secret)
        self.info = ArenaInfo.FromString(ticket.info)
        self._stub: Any = ArenaStub(self.channel)

    async def run(self, job: Job) -> Outcome:
        """There is no deadline: the job's memory is free only when it ends or its rank does."""
        try:
            outcome: Outcome = await self._stub.Run(job, metadata=self.metadata)
        except grpc.aio.AioRpcError as error:
            return Outcome(error=f"a rank does not answer: {reason_of(error)}")
        return outcome


def open_arena(ticket: ArenaTicket) -> ArenaPort:
    return _in_this_process.get(ticket.incarnation) or RemoteArena(ticket)
