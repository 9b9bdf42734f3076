"""One rank's half of a store: the tiers' memory, and the jobs that move bytes in and out."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from kvstore import memory
from kvstore.checksums import checksummer
from kvstore.copies import Pages, adjacent_runs, copy_rows
from kvstore.disk_files import PartFile
from kvstore.errors import KVMeshError
from kvstore.machine import tcp_bytes_received
from kvstore.pool import Slots
from kvstore.ranks import DEVICE, ENGINE, HOST, slots_of, span
from kvstore.sketch import KVLayer, sketch
from kvstore.stubs.kvmesh_pb2 import Job, Outcome
from kvstore.transport import Transport, TransportError

# On a CPU, a chunk is checksummed while it is still in cache. On a GPU, launches cost more.
_CHUNK_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}
# One core cannot use all of the memory's bandwidth, so a longer copy takes two.
_SPLIT_BYTES = 16 << 20
# A job that waits for a frozen peer or disk keeps its thread, so each kind has its own.
_THREADS = {"copy": 2, "read": 32, "disk": 8, "other": 4}


class Arena:
    """It knows slots and bytes but no keys. The directory decides what each slot may hold."""

    def __init__(
        self,
        pages: Pages,
        *,
        host_bytes: int,
        device_bytes: int,
        host: str,
        rank: int = 0,
        layers: Sequence[KVLayer] = (),
    ) -> None:
        """`layers` are the same memory as `pages`, as numbers. Verification reads them."""
        self._pages, self._rank, self._layers = pages, rank, layers
        self._on_gpu = pages.device.type == "cuda"
        self.copies_as_gpu = self._on_gpu
        size = pages.block_bytes
        if host_bytes < size:
            raise KVMeshError(f"--host-cache must hold at least one block of {size} bytes.")
        tiers = {}
        if device_bytes >= size:
            tiers[DEVICE] = memory.device_memory(device_bytes // size * size, pages.device)
        tiers[HOST] = memory.host_memory(host_bytes // size * size, pinned=self._on_gpu)
        self.tiers = {name: tier.view(-1, size) for name, tier in tiers.items()}
        self._parts = {name: pages.like_parts(tier) for name, tier in self.tiers.items()}
        self._parts[ENGINE] = pages.parts
        self._checksum = checksummer(pages.device)
        self._chunk = max(_CHUNK_BYTES[pages.device.type] // size, 1)
        if self._on_gpu:
            torch.cuda.synchronize(pages.device)
        self._transport = Transport(self.tiers, size, host)
        self.info = self._transport.info
        self._threads = {
            kind: ThreadPoolExecutor(count, f"kvmesh-{kind}", self._start_thread)
            for kind, count in _THREADS.items()
        }

    async def run(self, job: Job) -> Outcome:
        kind = "disk" if job.read.folder or job.write.folder else job.WhichOneof("kind")
        threads = self._threads.get(kind, self._threads["other"])

        def execute(job: Job) -> asyncio.Future[Outcome]:
            return asyncio.get_running_loop().run_in_executor(threads, self._execute, job)

        if self._on_gpu or len(slots_of(job.copy.source)) * self.info.block_bytes < _SPLIT_BYTES:
            return await execute(job)
        head, tail = await asyncio.gather(*map(execute, _halves(job.copy)))
        return (
            head
            if head.error
            else Outcome(checksums=head.checksums + tail.checksums, error=tail.error)
        )

    def close(self) -> None:
        self._transport.interrupt()
        for threads in self._threads.values():
            threads.shutdown()
        self._transport.close()
        if self._on_gpu:
            memory.unpin(self.tiers[HOST])

    def _start_thread(self) -> None:
        if self._on_gpu:
            # On a stream of its own, a copy neither waits for the model nor holds it up.
            torch.cuda.set_device(self._pages.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    @torch.inference_mode()
    def _execute(self, job: Job) -> Outcome:
        checksums: list[np.ndarray] = []
        outcome = Outcome()
        try:
            match job.WhichOneof("kind"):
                case "copy":
                    self._copy(job.copy, checksums)
                case "read" if job.read.folder:
                    self._read_disk(job.read, checksums)
                case "read" if job.read.trace:
                    before = tcp_bytes_received()
                    self._read_peer(job.read, checksums)
                    size = len(slots_of(job.read.source)) * self.info.block_bytes
                    outcome.by_tcp = tcp_bytes_received() - before >= size
                case "read":
                    self._read_peer(job.read, checksums)
                case "write":
                    self._write_disk(job.write)
                case "attach":
                    self._transport.attach(job.attach.peer, job.attach.arenas.ranks[self._rank])
                case "detach":
                    self._transport.detach(job.detach)
                case "erase":
                    self.tiers[job.erase.space][slots_of(job.erase).tolist()] = 0
                case "sketch":
                    outcome.sketch = sketch(self._layers, slots_of(job.sketch))
        except (TransportError, OSError, torch.OutOfMemoryError) as failure:
            outcome.error = str(failure)
        self._synchronize()
        outcome.checksums = b"".join(checksums)  # type: ignore[arg-type]
        return outcome

    def _copy(self, job: Job.Copy, checksums: list[np.ndarray]) -> None:
        source, target = job.source.space, job.target.space
        rows, places = slots_of(job.source), slots_of(job.target)
        if ENGINE not in (source, target):
            copy_rows(self.tiers[source], rows, self.tiers[target], places)
            return
        if self.copies_as_gpu and HOST in (source, target):
            self._copy_staged(source == ENGINE, rows, places, checksums)
            return
        saving = source == ENGINE
        if not self.copies_as_gpu:
            self._copy_on_cpu(source, rows, target, places, checksums)
            return
        for chunk in _chunks(len(rows), self._chunk if saving else len(rows)):
            for part, place in zip(self._parts[source], self._parts[target], strict=True):
                copy_rows(part, rows[chunk], place, places[chunk])
            if saving:
                self._synchronize()
                checksums.append(self._checksum(self.tiers[target], places[chunk]))

    def _copy_on_cpu(
        self, source: str, rows: Slots, target: str, places: Slots, checksums: list[np.ndarray]
    ) -> None:
        """In numpy, whose calls cost less than torch's."""
        pairs = zip(self._parts[source], self._parts[target], strict=True)
        parts = [(part.numpy(), place.numpy()) for part, place in pairs]
        step = self._chunk
        memory = self.tiers[target].numpy() if source == ENGINE else None
        taken, put, sums = rows.tolist(), places.tolist(), list[int]()
        for start, end in adjacent_runs(rows, places):
            for first in range(start, end, step):
                count, row, slot = min(step, end - first), taken[first], put[first]
                for part, place in parts:
                    place[slot : slot + count] = part[row : row + count]
                if memory is not None:
                    sums += map(xxh3_64_intdigest, memory[slot : slot + count])
        checksums.append(np.array(sums, np.uint64))

    def _copy_staged(
        self, saving: bool, rows: Slots, places: Slots, checksums: list[np.ndarray]
    ) -> None:
        """Whole blocks cross the bus, one DMA for each run of slots, and are split on the GPU."""
        host, engine = self.tiers[HOST], self._parts[ENGINE]
        pages, slots = (rows, places) if saving else (places, rows)
        shape = (min(len(slots), self._chunk), host.shape[1])
        staging = torch.zeros(shape, dtype=torch.uint8, device=self._pages.device)
        parts = list(zip(engine, self._pages.like_parts(staging), strict=True))
        # Once, as a copy from unpinned memory would wait for the stream at each chunk.
        index = torch.tensor(pages, device=staging.device)
        for chunk in _chunks(len(slots), self._chunk):
            count, taken = chunk.stop - chunk.start, slots[chunk]
            if saving:
                for part, staged in parts:
                    staged[:count] = part[index[chunk]]
                checksums.append(self._checksum(staging, np.arange(count)))
            for first, end in adjacent_runs(taken):
                near, far = staging[first:end], host.narrow(0, taken.item(first), end - first)
                (far if saving else near).copy_(near if saving else far, non_blocking=True)
            if not saving:
                for part, staged in parts:
                    part[index[chunk]] = staged[:count]

    def _read_peer(self, job: Job.Read, checksums: list[np.ndarray]) -> None:
        deadline = time.monotonic() + job.seconds
        source, rows = job.source.space, slots_of(job.source)
        target, places = job.target.space, slots_of(job.target)
        step = self._chunk
        while len(rows):
            if time.monotonic() > deadline:
                raise TransportError("the lease ran out")
            at_once = self._transport.read(job.peer, source, rows[:step], target, places[:step])
            checksums.append(self._checksum(self.tiers[target], places[:step]))
            rows, places = rows[step:], places[step:]
            if not at_once:
                step = len(rows)  # Each step would cost a round trip.

    def _read_disk(self, job: Job.Read, checksums: list[np.ndarray]) -> None:
        rows, places, host = slots_of(job.source), slots_of(job.target), self.tiers[HOST]
        with PartFile(job.folder, self._rank, host.numpy()) as file:
            for chunk in _chunks(len(rows), self._chunk):
                file.read(rows[chunk], places[chunk])
                checksums.append(self._checksum(host, places[chunk]))

    def _write_disk(self, job: Job.Write) -> None:
        with PartFile(job.folder, self._rank, self.tiers[HOST].numpy()) as file:
            file.write(slots_of(job.target), slots_of(job.source))

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()


def _halves(copy: Job.Copy) -> Iterator[Job]:
    rows, places = (np.array_split(slots_of(side), 2) for side in (copy.source, copy.target))
    for taken, put in zip(rows, places, strict=True):
        source, target = span(copy.source.space, taken), span(copy.target.space, put)
        yield Job(copy=Job.Copy(source=source, target=target))


def _chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, max(size, 1)))
