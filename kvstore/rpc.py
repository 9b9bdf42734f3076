"""gRPC plumbing: channels, servers, and who may call."""

import hmac
from typing import Any

import grpc

from kvstore import tls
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

    def __init__(self, address: str, incarnation: str, secret: str, local: bool = True) -> None:
        """A `local` channel stays within one replica's host, and has no TLS."""
        options = [*_OPTIONS, ("grpc.max_reconnect_backoff_ms", 1000)]
        credentials = None if local else tls.grpc_channel_credentials()
        self.channel = (
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
        )
        self.metadata = ((_SECRET, secret.encode()), (_INCARNATION, incarnation))


class ReplicaCaller(Caller):
    def __init__(self, card: Card, secret: str) -> None:
        super().__init__(card.address, card.incarnation, secret, local=False)
        self.stub: Any = ReplicaStub(self.channel)


async def admit(context: Context, incarnation: str, secret: str) -> None:
    """Abort a call that lacks the cluster secret or is meant for another incarnation."""
    metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
    if not hmac.compare_digest(metadata.get(_SECRET, b""), secret.encode()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "KVMESH_CLUSTER_SECRET differs")
    if metadata.get(_INCARNATION) != incarnation:
        await context.abort(grpc.StatusCode.NOT_FOUND, "that incarnation has ended")


def bind_server(host: str, port: int | None = None) -> tuple[grpc.aio.Server, str]:
    """A server that is bound but not yet started, and its address.

    With no `port`, not even 0, it is for local channels.
    """
    server = grpc.aio.server(options=[*_OPTIONS, ("grpc.so_reuseport", 0)])
    credentials = None if port is None else tls.grpc_server_credentials()
    address = join_address(host, port or 0)
    try:
        if credentials:
            return server, join_address(host, server.add_secure_port(address, credentials))
        return server, join_address(host, server.add_insecure_port(address))
    except RuntimeError:
        raise KVMeshError(
            f"Cannot listen for gRPC on {address}: choose a free port "
            "and an address of this machine."
        ) from None


def reason_of(error: Exception) -> str:
    return str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
