"""This router's records: completing them from replicas' reports, and keeping the latest."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice

from kvstore.cost import Savings
from kvstore.line_log import LineLog
from kvstore.stubs.kvmesh_pb2 import Status
from kvstore.tasks import wait_for
from router.observe.journey import Journey
from router.observe.metrics import RequestMetrics
from router.observe.prefixes import History, OpaqueIds
from router.observe.record import Record
from router.replica import Replica
from router.settings import RouterSettings

KEPT = 10_000
_KEPT_BLOCK_IDS = 1 << 20
_REPORT_WAIT_SECONDS = 1.0
_ID_LENGTH = 32


class Journal:
    def __init__(self, settings: RouterSettings) -> None:
        self.savings, self.history = Savings(), History()
        self.metrics = RequestMetrics()
        self.counters: Counter[str] = Counter()
        self._log = LineLog(settings.request_log, self.counters) if settings.request_log else None
        self._ids, self._with_blocks = OpaqueIds(settings.secret), settings.record_blocks
        self._open: dict[str, Journey] = {}
        self._closing: dict[Journey, asyncio.TimerHandle] = {}
        self._kept: OrderedDict[str, Record] = OrderedDict()
        self._kept_block_ids = 0

    def begin(self, journey: Journey) -> None:
        self._open[journey.record.id] = journey

    def end(self, journey: Journey) -> None:
        """The rest is left until the answer has gone out."""
        journey.ended = time.monotonic()
        journey.record.outcome = journey.record.outcome or "cancelled"
        delay = _REPORT_WAIT_SECONDS if journey.expects_news else 0
        self._closing[journey] = asyncio.get_running_loop().call_later(delay, self._settle, journey)

    def on_status(self, replica: Replica, status: Status) -> None:
        for report in status.reports:
            if journey := self._journey(report.request, replica):
                journey.add_report(report, replica.costs)
        for ending in status.endings:
            if journey := self._journey(ending.request, replica):
                journey.add_ending(ending)
                if journey in self._closing and not journey.expects_news:
                    self._settle(journey)

    async def settled(self) -> None:
        """Wait until every request that has ended is in the records and the metrics."""
        for journey in list(self._closing):
            await journey.settled.wait()

    async def get(self, ids: Iterable[str]) -> list[Record]:
        ids = dict.fromkeys(ids)
        for journey in [self._open[name] for name in ids if name in self._open]:
            if journey.ended is not None:
                await journey.settled.wait()
            elif journey.first_output is not None and not journey.reported.is_set():
                due = journey.first_output + _REPORT_WAIT_SECONDS
                await wait_for(journey.reported, due - time.monotonic())
        found = (self._open[n].describe() if n in self._open else self._kept.get(n) for n in ids)
        return [record for record in found if record]

    def latest(self, count: int) -> list[Record]:
        return list(islice(reversed(self._kept.values()), count))

    def close(self) -> None:
        for journey in list(self._closing):
            self._settle(journey)
        if self._log:
            self._log.close()

    def _journey(self, sequence: str, replica: Replica) -> Journey | None:
        """The built-in engine numbers a request's further sequences after its id."""
        journey = self._open.get(sequence[:_ID_LENGTH])
        return journey if journey and journey.replica is replica and journey.sent else None

    def _settle(self, journey: Journey) -> None:
        self._closing.pop(journey).cancel()
        del self._open[journey.record.id]
        journey.settled.set()
        record = journey.describe()
        self._describe_prefix(record, journey)
        self._keep(record)
        self.metrics.observe(record)
        if record.counts:
            record.add_to(self.savings)
        if self._log:
            self._log.append(record)

    def _describe_prefix(self, record: Record, journey: Journey) -> None:
        if not journey.replica:
            return
        keys, size = journey.keys, journey.replica.block_size
        record.prefix_group = self._ids.group(keys, size)
        if self._with_blocks:
            record.block_size, record.block_ids = self._ids.blocks(keys, size)
        if keys and record.ttft_ms is not None and not record.bypass:
            seen = min(size * self.history.seen(keys, journey.started), record.prompt_tokens)
            explained = record.reused_tokens + record.recomputed_tokens + record.declined_tokens
            if journey.replica.sent.capacity:  # A replica with no cache evicts nothing.
                record.evicted_tokens = max(seen - explained, 0)
            self.history.add(keys, journey.started + record.ttft_ms / 1e3)

    def _keep(self, record: Record) -> None:
        self._kept[record.id] = record
        self._kept_block_ids += len(record.block_ids or ())
        while len(self._kept) > KEPT or self._kept_block_ids > _KEPT_BLOCK_IDS:
            self._kept_block_ids -= len(self._kept.popitem(last=False)[1].block_ids or ())
