"""Taking memory for tiers and pages."""

import contextlib
import math
import mmap

import torch

from kvstore.errors import KVMeshError
from kvstore.machine import memory_available, memory_limit

# Beside a GPU, the weights and the running requests are not in the host's memory.
_HOST_TIER_SHARE, _HOST_TIER_SHARE_BESIDE_GPU = 0.15, 0.3


def default_host_bytes(machine_share: float) -> int:
    share = _HOST_TIER_SHARE_BESIDE_GPU if torch.cuda.is_available() else _HOST_TIER_SHARE
    return int(memory_limit() * machine_share * share)


def lazy_host_memory(size: int) -> torch.Tensor:
    """Zeroed bytes that take up memory only once written, in huge pages where there are any."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return lazy_host_memory(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def host_memory(size: int, pinned: bool) -> torch.Tensor:
    """Resident bytes, so that no request pays for page faults."""
    if size > (available := memory_available()):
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
