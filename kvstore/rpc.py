"""gRPC plumbing: channels, servers, and who may call."""

import hmac
from typing import Any

import grpc

from kvstore.errors import KVMeshError
from kvstore.network import join_address
from kvstore.stubs.kvmesh_pb2 import Card
from kvstore.stubs.kvmesh_pb2_grpc import ReplicaStub

Context = grpc.aio.ServicerContext[Any, Any]

_SECRET, _INCARNATION = "kvmesh-secret-bin", "kvmesh-incarnation"
# Tokenisers run to tens of megabytes.
_OPTIONS = [("grpc.max_receive_message_length", 128 << 20), ("grpc.enable_http_proxy", 0)]


class Caller:
    """A channel to one incarnation. Pass `metadata` with each call."""

    def __init__(self, address: str, incarnation: str, secret: str) -> None:
        self.channel = grpc.aio.insecure_channel(
            address, options=[*_OPTIONS, ("grpc.max_reconnect_backoff_ms", 1000)]
        )
        self.metadata = ((_SECRET, secret.encode()), (_INCARNATION, incarnation))


class ReplicaCaller(Caller):
    def __init__(self, card: Card, secret: str) -> None:
        super().__init__(card.address, card.incarnation, secret)
        self.stub: Any = ReplicaStub(self.channel)


async def admit(context: Context, incarnation: str, secret: str) -> None:
    """Abort a call that lacks the cluster secret or is meant for another incarnation."""
    metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
    if not hmac.compare_digest(metadata.get(_SECRET, b""), secret.encode()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "KVMESH_CLUSTER_SECRET differs")
    if metadata.get(_INCARNATION) != incarnation:
        await context.abort(grpc.StatusCode.NOT_FOUND, "that incarnation has ended")


def bind_server(host: str, port: int = 0) -> tuple[grpc.aio.Server, str]:
    """A server that is bound but not yet started, and its address."""
    server = grpc.aio.server(options=[*_OPTIONS, ("grpc.so_reuseport", 0)])
    try:
        return server, join_address(host, server.add_insecure_port(join_address(host, port)))
    except RuntimeError:
        raise KVMeshError(
            f"Cannot listen for gRPC on {join_address(host, port)}: choose a free port "
            "and an address of this machine."
        ) from None


def reason_of(error: Exception) -> str:
    return str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
