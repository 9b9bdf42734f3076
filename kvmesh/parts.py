"""From the user's settings to a router's and a worker's."""

import socket
from argparse import Namespace
from pathlib import Path
from urllib.parse import quote

from kvmesh.options import state_home
from kvmesh.tenants import read_tenants
from kvstore.checkpoint import model_id
from kvstore.errors import KVMeshError
from kvstore.network import ANY_HOST, is_loopback, listen, own_address
from kvstore.redis_client import redis_host, with_fleet
from kvstore.settings import StoreSettings
from kvstore.tls import server_context
from router.settings import RouterSettings
from worker.settings import WorkerSettings


def redis_url(settings: Namespace) -> str:
    """With the fleet's name in it, which is how the name reaches every part."""
    return str(with_fleet(settings.redis, settings.fleet) if settings.fleet else settings.redis)


def own_host(settings: Namespace) -> str:
    """The one address that a part listens on and tells the others."""
    if settings.host not in ANY_HOST:
        return str(settings.host)
    family = socket.AF_INET6 if settings.host == "::" else socket.AF_UNSPEC
    return own_address(redis_host(settings.redis or ""), family)


def router_listener(settings: Namespace) -> socket.socket:
    if not (is_loopback(settings.host) or (settings.tenants and settings.admin_key)):
        raise KVMeshError(
            f"The router will not listen on {settings.host} without credentials: give --config "
            "a [tenants.NAME] table with api_keys, and set KVMESH_ADMIN_KEY."
        )
    if not (is_loopback(settings.host) or settings.cluster_secret):
        raise KVMeshError(f"To listen on {settings.host}, set the workers' KVMESH_CLUSTER_SECRET.")
    return listen(own_host(settings) if settings.host == "auto" else settings.host, settings.port)


def router_settings(settings: Namespace, model: str = "router") -> RouterSettings:
    """By default each model and port has its own state, so fleets on one host keep apart."""
    default = state_home() / f"{quote(model_id(model), safe='')[-200:]}-{settings.port}"
    return RouterSettings(
        redis_url=redis_url(settings),
        state_dir=Path(settings.state_dir or default).expanduser().absolute(),
        secret=settings.cluster_secret,
        admin_key=settings.admin_key,
        tls=server_context(settings.tls_cert, settings.tls_key),
        max_held=settings.max_held,
        request_log=_absolute(settings.request_log),
        record_blocks=settings.record_blocks,
        tenants=read_tenants(settings.tenants, settings.admin_key),
    )


def worker_settings(settings: Namespace, replica: str) -> WorkerSettings:
    return WorkerSettings(
        model=settings.model,
        served_name=settings.served_model_name or settings.model,
        port=settings.engine_port,
        engine=settings.engine,
        engine_arguments=settings.engine_arguments,
        enable_lora=settings.enable_lora,
        max_lora_rank=settings.max_lora_rank,
        dtype=settings.dtype,
        max_model_len=settings.max_model_len,
        threads=settings.threads,
        gpu_share=settings.gpu_share,
        store=StoreSettings(
            redis_url=redis_url(settings),
            replica=replica,
            cache=settings.cache,
            host=own_host(settings),
            grpc_port=settings.grpc_port,
            secret=settings.cluster_secret,
            host_bytes=settings.host_cache,
            device_bytes=settings.device_cache,
            disk_dir=_absolute(settings.disk_dir),
            disk_bytes=settings.disk_cache,
            verify_share=settings.verify_share,
            audit_log=_absolute(settings.audit_log),
        ),
    )


def _absolute(path: str | None) -> str | None:
    """Ray's actors have another current folder."""
    return path and str(Path(path).expanduser().absolute())
