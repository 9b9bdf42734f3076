"""What a store may keep and share, by the controller's latest policy."""

from kvstore.identity import GATEWAY, Identity, Scope
from kvstore.pool import Label
from kvstore.stubs.kvmesh_pb2 import Policy


def label_of(identity: Identity) -> Label:
    scope = Scope.of_salt(identity.salt)
    return Label(scope.owner, scope.fleet_epoch, scope.tenant_epoch, identity.adapter)


def revision(lineage: str, version: int) -> str:
    return f"{lineage}/{version}"


class Rules:
    def __init__(self) -> None:
        self.follow(Policy())
        self.outvoted = ""
        """Set while most peers computed another probe than this replica did."""

    def follow(self, policy: Policy) -> None:
        self.policy = policy
        self._unshared = frozenset(policy.unshared_owners)

    @property
    def not_sharing(self) -> str:
        return self.policy.not_sharing or self.outvoted

    @property
    def restrictions(self) -> tuple[str, frozenset[str]]:
        return self.not_sharing, self._unshared

    def is_purged(self, label: Label) -> bool:
        """Such a request began before the purge, or came from a router that has not heard of it."""
        if label.owner.startswith(GATEWAY):
            return False
        tenant_epoch = self.policy.tenant_epochs.get(label.owner, 0)
        return label.fleet_epoch < self.policy.fleet_epoch or label.tenant_epoch < tenant_epoch

    def shares(self, label: Label) -> bool:
        return not self.not_sharing and label.owner not in self._unshared
