"""The record itself, and what follows from it. No I/O."""

import hashlib
import secrets
import time

import msgspec

from kvstore.identity import Scope, owner_of
from kvstore.rules import revision
from kvstore.stubs.kvmesh_pb2 import Policy

FORMAT = 1
KEY_ID_LENGTH = 16


def key_digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class Tenant(msgspec.Struct):
    key_digests: list[str] = []
    share_group: str | None = None
    quota: int | None = None
    """Bytes in each tier of each replica."""


class Adapter(msgspec.Struct):
    base: str
    version: str
    previous: str | None = None
    tenants: list[str] | None = None
    """The only tenants that may see it, or None for all."""


class ControlRecord(msgspec.Struct, kw_only=True):
    """Never changed in place once in use: the controller edits a copy."""

    format: int = FORMAT
    lineage: str = ""
    """Names the state directory that it comes from. An older one sorts first."""
    version: int = 0
    fleet_epoch: int = 0
    epochs: dict[str, int] = {}
    """By owner."""
    configured: dict[str, Tenant] = {}
    """The controller's configuration file, as of its last start."""
    added_keys: dict[str, str] = {}
    """Tenants by key digest."""
    revoked_keys: set[str] = set()
    adapters: dict[str, Adapter] = {}
    sharing: bool = True
    unshared_tenants: set[str] = set()
    unshared_replicas: dict[str, str] = {}
    """Reasons by replica id."""
    rolling: bool = False
    draining: str | None = None
    """The replica that is being replaced or removed."""

    @property
    def revision(self) -> str:
        return revision(self.lineage, self.version)

    def copy(self) -> "ControlRecord":
        return msgspec.json.decode(msgspec.json.encode(self), type=ControlRecord)

    def begin_lineage(self) -> None:
        self.lineage = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        self.raise_fleet_epoch()

    def raise_fleet_epoch(self) -> None:
        # From the clock, so that not even a lost state directory brings an old epoch back.
        self.fleet_epoch = max(self.fleet_epoch + 1, int(time.time()))

    def tenants(self) -> set[str]:
        return {*self.configured, *self.added_keys.values()}

    def keys(self) -> dict[str, str]:
        """Tenants by the digests of the keys that are valid."""
        listed = {key: name for name, t in self.configured.items() for key in t.key_digests}
        return {k: v for k, v in (self.added_keys | listed).items() if k not in self.revoked_keys}

    def owner(self, tenant: str) -> str:
        group = self.configured[tenant].share_group if tenant in self.configured else None
        return owner_of("group", group) if group else owner_of("tenant", tenant)

    def scope(self, tenant: str) -> Scope:
        owner = self.owner(tenant)
        return Scope(owner, self.fleet_epoch, self.epochs.get(owner, 0))

    def adapter_for(self, tenant: str, name: str) -> Adapter | None:
        adapter = self.adapters.get(name)
        return (
            adapter if adapter and (adapter.tenants is None or tenant in adapter.tenants) else None
        )

    def versions(self) -> set[str]:
        """The adapter versions that a name points to, or could be rolled back to."""
        return {v for a in self.adapters.values() for v in (a.version, a.previous) if v}

    def policy(self, replica: str) -> Policy:
        quotas: dict[str, list[int | None]] = {}
        for name, tenant in self.configured.items():
            quotas.setdefault(self.owner(name), []).append(tenant.quota)
        fleet_switch = "" if self.sharing else "switched off for the fleet"
        return Policy(
            lineage=self.lineage,
            version=self.version,
            fleet_epoch=self.fleet_epoch,
            tenant_epochs=self.epochs,
            quotas={o: sum(filter(None, each)) for o, each in quotas.items() if None not in each},
            unshared_owners=map(self.owner, self.unshared_tenants),
            not_sharing=self.unshared_replicas.get(replica, fleet_switch),
            retired_adapters=self.versions() - {a.version for a in self.adapters.values()},
        )
