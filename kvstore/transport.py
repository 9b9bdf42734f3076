"""One NIXL agent: it exposes a rank's tiers, and reads its peers'."""

import contextlib
import ctypes
import os
import threading
import time
import uuid
from collections.abc import Iterator

import numpy as np
import torch

# The bindings, as the wrapper cannot set `pthrDelay`.
from nixl import _bindings as nixl

from kvstore.copies import run_starts
from kvstore.machine import machine_id
from kvstore.network import is_loopback
from kvstore.pool import Slots
from kvstore.stubs.kvmesh_pb2 import ArenaInfo, Region

# NIXL's errors have no base class of their own.
_NIXL_ERRORS = tuple(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error"))
# Each thread keeps to one UCX worker, and a worker moves one read at a time.
_WORKERS = 4
# Over TCP, polling is what receives the bytes, so a young read is polled with no pause.
_EAGER_SECONDS = 0.01


class TransportError(Exception):
    pass


class Transport:
    def __init__(self, tiers: dict[str, torch.Tensor], block_bytes: int, host: str) -> None:
        # UCX otherwise listens on every interface, and moves TCP data in 8 KiB pieces.
        if is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", "256k")
        os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", "256k")
        # A host's RDMA drivers bring in the system's libnl. If that is loaded after the copy in
        # NIXL's wheel, the process crashes as it exits.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000  # Sleep until there is an event; by default the thread spins.
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        self._backends = [self._agent.createBackend("UCX", {"num_workers": str(_WORKERS)})]
        self._memory = tiers  # Must outlive the agent, which may still be writing to it.
        self._regions = {name: _region(name, memory) for name, memory in tiers.items()}
        for region in self._regions.values():
            extent = (region.address, region.slots * block_bytes, region.gpu, "")
            self._agent.registerMem(nixl.nixlRegDList(_kind(region), [extent]), self._backends)
        self.info = ArenaInfo(
            agent=self._agent.getLocalMD(),
            block_bytes=block_bytes,
            regions=self._regions.values(),
            machine=machine_id(),
        )
        self._peers: dict[str, tuple[bytes, dict[str, Region]]] = {}
        self._closing = threading.Event()

    def attach(self, peer: str, info: ArenaInfo) -> None:
        if info.block_bytes != self.info.block_bytes:
            raise TransportError("the peer's blocks have another size")
        self.detach(peer)
        with _translated():
            agent = self._agent.loadRemoteMD(info.agent)
        self._peers[peer] = agent, {region.tier: region for region in info.regions}

    def detach(self, peer: str) -> None:
        if known := self._peers.pop(peer, None):
            with contextlib.suppress(*_NIXL_ERRORS):  # NIXL forgets a dead peer by itself.
                self._agent.invalidateRemoteMD(known[0])

    def read(self, peer: str, source: str, rows: Slots, target: str, places: Slots) -> bool:
        """True if this core made the copy itself, at once, as it does on one machine.

        The wait has no limit: NIXL cannot cancel, and a frozen peer that resumes still writes.
        """
        if peer not in self._peers or source not in self._peers[peer][1]:
            raise TransportError("not connected to that tier")
        agent, regions = self._peers[peer]
        starts = run_starts(rows, places)
        counts = np.diff(starts, append=len(rows))
        local = self._descriptors(self._regions[target], places[starts], counts)
        remote = self._descriptors(regions[source], rows[starts], counts)
        with _translated():
            handle = self._agent.createXferReq(
                nixl.NIXL_READ, local, remote, agent, "", self._backends
            )
            try:
                status = self._agent.postXferReq(handle, "")
                self._wait(handle, status)
                return bool(status == nixl.NIXL_SUCCESS)
            finally:
                with contextlib.suppress(*_NIXL_ERRORS):
                    self._agent.releaseXferReq(handle)

    def interrupt(self) -> None:
        """End every wait. The memory is not safe to reuse after this."""
        self._closing.set()

    def close(self) -> None:
        del self._agent

    def _wait(self, handle: int, status: object) -> None:
        started = time.monotonic()
        while status == nixl.NIXL_IN_PROG:
            status = self._agent.getXferStatus(handle)
            if (age := time.monotonic() - started) < _EAGER_SECONDS:
                os.sched_yield()
            elif status == nixl.NIXL_IN_PROG and self._closing.wait(min(age / 16, 0.05)):
                break
        if status != nixl.NIXL_SUCCESS:
            raise TransportError(f"the read ended with {status}")

    def _descriptors(self, region: Region, slots: Slots, counts: Slots) -> object:
        """One for each run of slots, since a small descriptor moves at a tenth of the speed."""
        size = self.info.block_bytes
        table = np.empty((len(slots), 3), np.uint64)
        table[:, 0], table[:, 1] = region.address + slots * size, counts * size
        table[:, 2] = region.gpu
        return nixl.nixlXferDList(_kind(region), table)


def _region(name: str, memory: torch.Tensor) -> Region:
    gpu = memory.device.index if memory.is_cuda else None
    return Region(tier=name, address=memory.data_ptr(), slots=len(memory), gpu=gpu)


def _kind(region: Region) -> object:
    return nixl.VRAM_SEG if region.HasField("gpu") else nixl.DRAM_SEG


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except _NIXL_ERRORS as error:
        raise TransportError(str(error)) from error
