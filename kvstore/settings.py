import os
import socket
from dataclasses import dataclass, field

from kvstore.errors import KVMeshError
from kvstore.identity import CacheMode
from kvstore.network import LOOPBACK, is_loopback


def default_replica_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    redis_url: str = field(repr=False)
    replica: str
    cache: CacheMode = "shared"
    host: str = LOOPBACK
    """The address that peers and routers reach this replica at."""
    grpc_port: int = 0
    secret: str = field(default="", repr=False)
    host_bytes: int | None = None
    device_bytes: int | None = None
    disk_dir: str | None = None
    disk_bytes: int | None = None
    """For each replica. Replicas may be given the same `disk_dir`."""
    verify_share: float = 0.01
    """The part of prefill work that may be added to check hits by recomputing them."""
    audit_log: str | None = None
    machine_share: float = 0.5
    """The part of the machine's memory that default sizes are taken from."""

    def __post_init__(self) -> None:
        if self.host in ("0.0.0.0", "::", ""):
            raise KVMeshError("A worker's host must be the one address that its peers reach it at.")
        if bool(self.disk_dir) != bool(self.disk_bytes):
            raise KVMeshError("The disk tier needs both --disk-dir and a --disk-cache above zero.")
        if not (self.secret or is_loopback(self.host)):
            raise KVMeshError(
                f"To listen on {self.host}, set KVMESH_CLUSTER_SECRET to one value on every host."
            )
