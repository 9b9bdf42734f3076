"""The order in which held requests go: fair between tenants, shortest first within one."""

import heapq
from bisect import insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

# A second of waiting counts as this much less work, so a long request is not passed for ever.
AGEING = 0.25


class Held(Protocol):
    tenant: str
    arrived: float
    seconds: float
    """Its least work on any replica. In the queue, only `rerank` may change it."""


T = TypeVar("T", bound=Held)


@dataclass
class _Tenant(Generic[T]):
    served: float
    held: list[T] = field(default_factory=list)


class FairQueue(Generic[T]):
    """Weighted fair queueing on seconds of prefill: the request that would finish first, if the
    waiting tenants shared the fleet equally, goes first."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant[T]] = {}
        self._owed: dict[str, float] = {}
        """Tenants that hold nothing now, and have had more than their share."""
        self._share = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        """Do not change the queue meanwhile."""
        if len(self._tenants) == 1:
            return iter(next(iter(self._tenants.values())).held)
        turns = (self._turns(place, tenant) for place, tenant in enumerate(self._tenants.values()))
        return (request for _, _, request in heapq.merge(*turns))

    def add(self, request: T) -> None:
        if request.tenant not in self._tenants:
            served = max(self._owed.pop(request.tenant, 0.0), self._share)
            self._tenants[request.tenant] = _Tenant(served)
        insort(self._tenants[request.tenant].held, request, key=_rank)
        self._length += 1

    def remove(self, request: T, served: float = 0.0) -> None:
        """`served` is the work that its tenant is charged."""
        tenant = self._tenants[request.tenant]
        tenant.held.remove(request)
        tenant.served += served
        self._share += served / len(self._tenants)
        self._length -= 1
        if not tenant.held:
            self._owed[request.tenant] = self._tenants.pop(request.tenant).served
            self._owed = {name: had for name, had in self._owed.items() if had > self._share}
        if not self._length:
            self._owed.clear()

    def rerank(self, request: T, change: Callable[[T], None]) -> None:
        held = self._tenants[request.tenant].held
        held.remove(request)
        change(request)
        insort(held, request, key=_rank)

    def to_refuse(self, newcomer: T) -> T:
        """Who gives way when the queue is full: the last of the tenant that holds the most."""
        most = max((tenant.held for tenant in self._tenants.values()), key=len)
        own = self._tenants[newcomer.tenant].held
        return newcomer if len(own) == len(most) else most[-1]

    @staticmethod
    def _turns(place: int, tenant: _Tenant[T]) -> Iterator[tuple[float, int, T]]:
        finish = tenant.served
        for request in tenant.held:
            finish += request.seconds
            yield finish, place, request


def _rank(request: Held) -> float:
    return request.seconds + AGEING * request.arrived
