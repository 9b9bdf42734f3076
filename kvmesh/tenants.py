"""The `[tenants.NAME]` tables of the configuration file."""

import os
import re
from typing import Annotated

import msgspec

from kvmesh import options
from kvstore.errors import KVMeshError
from kvstore.identity import OPEN_TENANT
from router.access import ADMIN_TENANT
from router.control.record import Tenant, key_digest

_Digest = Annotated[str, msgspec.Meta(pattern=r"\A\s*(sha256:)?[0-9a-fA-F]{64}\s*\Z")]


class _Table(msgspec.Struct):
    api_keys: list[str] | str = []
    api_key_digests: list[_Digest] = []
    api_keys_env: str | None = None
    share_group: str | None = None
    quota: str | int | None = None


def read_tenants(tables: object, admin_key: str) -> dict[str, Tenant]:
    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise KVMeshError("Write each tenant as a table of its own: [tenants.NAME].")
    tenants = {name: _tenant(name, table) for name, table in tables.items()}
    holders = {key_digest(admin_key.encode()): "KVMESH_ADMIN_KEY"}
    for name, tenant in tenants.items():
        for digest in tenant.key_digests:
            if holders.setdefault(digest, name) != name:
                raise KVMeshError(f"{holders[digest]} and {name} have the same key: change one.")
    return tenants


def _tenant(name: str, table: dict[str, object]) -> Tenant:
    where = f"[tenants.{name}]"
    if name in (OPEN_TENANT, ADMIN_TENANT, ""):
        raise KVMeshError(f"{where}: that name is reserved.")
    try:
        given = msgspec.convert(
            options.with_known_keys(table, _Table.__struct_fields__, where), _Table
        )
    except msgspec.ValidationError as error:
        raise KVMeshError(f"{where}: {error}") from None
    try:
        quota = None if given.quota is None else options.size(str(given.quota).strip())
    except ValueError as expected:
        raise KVMeshError(f"{where}: quota must be {expected}.") from None
    keys = [given.api_keys] if isinstance(given.api_keys, str) else list(given.api_keys)
    if given.api_keys_env:
        if not (from_environment := re.findall(r"[^\s,]+", os.environ.get(given.api_keys_env, ""))):
            raise KVMeshError(f"{where}: the variable {given.api_keys_env} is not set.")
        keys += from_environment
    if not all(key.strip() for key in keys):
        raise KVMeshError(f"{where}: an API key is empty.")
    digests = [key_digest(key.strip().encode()) for key in keys]
    digests += [digest.strip().removeprefix("sha256:").lower() for digest in given.api_key_digests]
    return Tenant(digests, (given.share_group or "").strip() or None, quota)
