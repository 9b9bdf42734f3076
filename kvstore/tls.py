"""TLS between the fleet's parts.

Its files are named in the environment, which reaches Ray's actors, vLLM's processes and a
user's own `vllm serve` alike.
"""

import os
import ssl
from pathlib import Path

import grpc

from kvstore.errors import KVMeshError

CERT, KEY, CA = "KVMESH_CLUSTER_TLS_CERT", "KVMESH_CLUSTER_TLS_KEY", "KVMESH_CLUSTER_TLS_CA"


def server_context(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if not (cert or key):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert or "", key, password=bytes)
    except OSError as error:
        raise KVMeshError(f"Cannot use the TLS certificate {cert} and its key: {error}") from None
    return context


def client_context() -> ssl.SSLContext:
    """Trusts the system's authorities and the cluster's."""
    context = ssl.create_default_context()
    if authority := _read(CA):
        try:
            context.load_verify_locations(cadata=authority.decode())
        except (ssl.SSLError, ValueError):
            raise KVMeshError(f"{CA} must name a PEM certificate.") from None
    return context


def grpc_server_credentials() -> grpc.ServerCredentials | None:
    if not server_context(os.environ.get(CERT), os.environ.get(KEY)):
        return None
    return grpc.ssl_server_credentials([(_read(KEY) or _read(CERT), _read(CERT))])


def grpc_channel_credentials() -> grpc.ChannelCredentials | None:
    if not (os.environ.get(CA) or os.environ.get(CERT)):
        return None
    return grpc.ssl_channel_credentials(_read(CA) or None)


def _read(variable: str) -> bytes:
    try:
        return Path(path).read_bytes() if (path := os.environ.get(variable)) else b""
    except OSError as error:
        raise KVMeshError(f"Cannot read {variable}: {error}") from None
