"""How much memory there is, and taking it."""

import contextlib
import mmap
from pathlib import Path

import psutil
import torch

from kvstore.errors import KVMeshError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_HOST_TIER_SHARE = 0.15


def memory_limit() -> int:
    """The machine's memory, or the container's if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def default_host_bytes(machine_share: float) -> int:
    return int(memory_limit() * machine_share * _HOST_TIER_SHARE)


def lazy_host_memory(size: int) -> torch.Tensor:
    """Zeroed bytes that take up memory only once written, in huge pages where there are any."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def host_memory(size: int, pinned: bool) -> torch.Tensor:
    """Resident bytes, so that no request pays for page faults."""
    available = min(psutil.virtual_memory().available, memory_limit())
    if size > available:
        raise KVMeshError(
            f"The host tier needs {size / 2**30:.1f} GiB and {available / 2**30:.1f} GiB is "
            "available: lower --host-cache."
        )
    memory = lazy_host_memory(size)
    memory[:: mmap.PAGESIZE] = 0
    if pinned:
        # torch's own pinned allocator would round the size up to a power of two.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
    return memory


def unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def device_memory(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise KVMeshError(
            f"The device tier's {size / 2**30:.1f} GiB do not fit on {device}: "
            "lower --device-cache."
        ) from None
