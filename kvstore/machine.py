"""What the kernel says of this machine or container: its memory and its network."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# The limit's file and the line of memory.stat that counts processes' memory, in cgroup v2 and v1.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
# Up to `tcpi_bytes_received` in Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("128xQ")


def memory_limit() -> int:
    """The machine's memory, or the container's if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def memory_available() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of each cgroup above this process that has a limit."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            limit_file, counter = _CGROUP_FILES[controller]
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):
                    used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit_file).read_text()), int(used.get(counter, 0))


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
