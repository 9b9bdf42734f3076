"""The connector's settings, which vLLM passes as `kv_connector_extra_config`."""

import glob
import os
from collections.abc import Mapping
from typing import Any

import pydantic

from kvstore.errors import KVMeshError
from kvstore.identity import CacheMode
from kvstore.network import LOOPBACK
from kvstore.settings import StoreSettings, default_replica_name

REDIS_VARIABLE, SECRET_VARIABLE = "KVMESH_REDIS", "KVMESH_CLUSTER_SECRET"
_DEVICE_TIER_SHARE = 0.1
_DEVICE_TIER_LIMIT = 4 << 30


class Options(pydantic.BaseModel, extra="forbid", frozen=True):
    redis_url: str = pydantic.Field("", repr=False)
    url: str = pydantic.Field("", pattern=r"^(https?://[^/\s]+(/\S*)?)?$")
    """Where routers reach this server. Without it, they do not use it."""
    replica_id: str = ""
    cache: CacheMode = "shared"
    host: str = LOOPBACK
    grpc_port: int = pydantic.Field(0, ge=0, le=65535)
    host_cache: pydantic.ByteSize | None = pydantic.Field(None, gt=0)
    device_cache: pydantic.ByteSize | None = pydantic.Field(None, ge=0)
    """For each rank, where `host_cache` is for all of them together."""
    disk_dir: str | None = None
    disk_cache: pydantic.ByteSize | None = pydantic.Field(None, ge=0)
    machine_share: float | None = pydantic.Field(None, gt=0, le=1)
    verify_share: float = pydantic.Field(StoreSettings.verify_share, ge=0, le=1)
    audit_log: str | None = None
    worker_pid: int = 0
    """Set by the kvmesh worker that started this server."""

    def store_settings(self, engine: int = 0) -> StoreSettings:
        """Each data-parallel `engine` is a replica of its own."""
        if not (redis_url := self.redis_url or os.environ.get(REDIS_VARIABLE)):
            raise KVMeshError(
                f'KVMeshConnector needs "redis_url" in kv_connector_extra_config, '
                f"or {REDIS_VARIABLE}."
            )
        name = self.replica_id or default_replica_name()
        return StoreSettings(
            redis_url=redis_url,
            replica=f"{name}.{engine}" if engine else name,
            cache=self.cache,
            host=self.host,
            grpc_port=self.grpc_port and self.grpc_port + engine,
            disk_dir=self.disk_dir and os.path.abspath(os.path.expanduser(self.disk_dir)),
            disk_bytes=self.disk_cache and int(self.disk_cache),
            verify_share=self.verify_share,
            audit_log=self.audit_log and os.path.abspath(os.path.expanduser(self.audit_log)),
            secret=os.environ.get(SECRET_VARIABLE, ""),
        )

    def share_of_machine(self, ranks: int) -> float:
        """Unless told, leave room for a server on each of the machine's other GPUs."""
        gpus = len(glob.glob("/dev/nvidia[0-9]*"))
        return self.machine_share or min(StoreSettings.machine_share, ranks / max(gpus, 1))

    def device_tier_from(self, budget: int, on_gpu: bool) -> int:
        """The bytes to take out of a rank's KV budget."""
        if self.cache == "off":
            return 0
        if self.device_cache is not None:
            return int(self.device_cache)
        return min(int(budget * _DEVICE_TIER_SHARE), _DEVICE_TIER_LIMIT) if on_gpu else 0

    def device_tier_beside(self, pages_bytes: int, on_gpu: bool) -> int:
        """The same bytes, worked out from what vLLM was left with."""
        return self.device_tier_from(int(pages_bytes / (1 - _DEVICE_TIER_SHARE)), on_gpu)


def read_options(extra_config: Mapping[str, Any]) -> Options:
    try:
        options = Options.model_validate(extra_config)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise KVMeshError(
            f"Bad {fault['loc'][0]!r} in kv_connector_extra_config: {fault['msg']}. "
            f"The settings are {', '.join(Options.model_fields)}."
        ) from None
    options.store_settings()  # Raises before a slow start, if it is going to.
    return options
