"""What happened to recent requests. No record holds any of a prompt."""

import asyncio
from collections import OrderedDict

import msgspec

from kvstore.stubs.kvmesh_pb2 import Report
from kvstore.tasks import Pulse
from router.placement import Booking

_KEPT = 10_000
_REPORT_WAIT_SECONDS = 1.0


class Record(msgspec.Struct, kw_only=True):
    id: str
    tenant: str
    model: str
    adapter: str | None = None
    replica: str | None = None
    status: int | None = None
    attempts: int = 0
    failure: str | None = None
    """Why an attempt failed, where that is known."""
    prompt_tokens: int = 0
    local_tokens: int = 0
    peer_tokens: int = 0
    source: str | None = None
    """The replica that the peer tokens came from."""
    predicted_cached_tokens: int = 0
    routing_ms: float = 0.0
    queue_ms: float | None = None
    transfer_ms: float | None = None
    prefill_ms: float | None = None
    ttft_ms: float | None = None
    predicted_ttft_ms: float = 0.0

    def book(self, booking: Booking, routing_seconds: float) -> None:
        self.attempts += 1
        self.replica, self.prompt_tokens = booking.replica.id, booking.prompt_tokens
        self.routing_ms = 1e3 * routing_seconds
        self.predicted_cached_tokens = booking.prediction.cached_tokens
        self.predicted_ttft_ms = self.routing_ms + 1e3 * booking.prediction.ttft

    def add_report(self, report: Report) -> None:
        self.prompt_tokens = report.prompt_tokens
        self.local_tokens, self.peer_tokens = report.local_tokens, report.peer_tokens
        self.source = report.source or None
        self.queue_ms, self.transfer_ms = report.queue_ms, report.transfer_ms
        self.prefill_ms = report.prefill_ms
        # The router sees the first token only of a stream, and then overwrites this sum.
        if self.ttft_ms is None:
            self.ttft_ms = self.routing_ms + self.queue_ms + self.transfer_ms + self.prefill_ms


class Records:
    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._reported = Pulse()

    def add(self, record: Record) -> None:
        self._records[record.id] = record
        if len(self._records) > _KEPT:
            self._records.popitem(last=False)

    def add_report(self, report: Report) -> Record | None:
        if record := self._records.get(report.request):
            record.add_report(report)
            self._reported.fire()
        return record

    async def get(self, request_id: str) -> Record | None:
        """A replica's report travels apart from its answer, and may be just behind it."""
        record = self._records.get(request_id)
        try:
            async with asyncio.timeout(_REPORT_WAIT_SECONDS):
                while record and record.status == 200 and record.prefill_ms is None:
                    await self._reported.next.wait()
        except TimeoutError:
            pass
        return record
