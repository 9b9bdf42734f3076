"""How fast blocks come from a peer or a disk, and by what transport."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Sequence
from pathlib import Path

from kvstore.cost import LinearFit

SHARED_MEMORY, RDMA, TCP = "shared memory", "rdma", "tcp"

_STALE_SECONDS = 10.0
_SURPRISE_FACTOR, _SURPRISE_SECONDS = 4, 0.05
# Up to `tcpi_bytes_received` in Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("128xQ")


class Link:
    """A fit of a read's time on the blocks that it takes from each of the source's tiers."""

    def __init__(self, tiers: int = 1) -> None:
        self._fit = LinearFit(tiers + 1)
        self._measured_at = 0.0

    def rates(self) -> list[float]:
        """Seconds for a block of each tier, and then for a read of nothing."""
        return self._fit.coefficients()

    def seconds(self, blocks: Sequence[int]) -> float:
        return sum(rate * count for rate, count in zip(self.rates(), (*blocks, 1), strict=True))

    def observe(self, blocks: Sequence[int], seconds: float, lasting: bool = False) -> None:
        self._fit.observe((*blocks, 1), seconds, lasting)
        self._measured_at = time.monotonic()

    def is_stale(self) -> bool:
        """A link that is never used would never be found to have recovered."""
        return time.monotonic() - self._measured_at > _STALE_SECONDS


def is_surprise(seconds: float, expected: float) -> bool:
    """A fit gives slow samples little weight, so a link that has slowed needs a new one."""
    return seconds > _SURPRISE_FACTOR * expected + _SURPRISE_SECONDS


def machine_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def has_rdma() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


def tcp_bytes_received() -> int:
    """By this process's open sockets. NIXL does not tell which transport UCX has chosen."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error):
            total += _TCP_INFO.unpack(_tcp_info(descriptor))[0]
    return total


def _tcp_info(descriptor: int) -> bytes:
    # Without this flag, a default timeout would change the mode of another library's socket.
    view = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
    try:
        return view.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    finally:
        view.detach()
