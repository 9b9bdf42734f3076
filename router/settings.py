import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from router.control.record import Tenant

Drain = Callable[[str | None], Awaitable[None]]
"""Stops requests to one replica, or to none, and waits for those that it has."""
RollWeights = Callable[[str, Drain], Awaitable[None]]
Scale = Callable[[int, Drain], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    redis_url: str = field(repr=False)
    state_dir: Path
    secret: str = field(default="", repr=False)
    admin_key: str = field(default="", repr=False)
    tenants: dict[str, Tenant] = field(default_factory=dict)
    tls: ssl.SSLContext | None = None
    max_held: int | None = None
    request_log: str | None = None
    record_blocks: bool = False
    roll_weights: RollWeights | None = None
    """Given by whatever can replace the replicas."""
    scale: Scale | None = None
