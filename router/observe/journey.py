"""One request under way. Its path only notes times, and the record is worked out afterwards."""

import asyncio
import copy
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvstore.cost import CostModel
from kvstore.stubs.kvmesh_pb2 import Ending, Report
from router.observe.record import Record
from router.placement import Booking, Whereabouts
from router.replica import Replica

ENGINE_TIER = "engine"
# After a longer wait, what the index said at the start may have been evicted since.
_FRESH_SECONDS = 1.0


class Shape(NamedTuple):
    """How many sequences an engine makes of a request."""

    prompts: int = 1
    choices: int = 1

    @classmethod
    def of(cls, fields: dict[str, object]) -> "Shape":
        prompt, n = fields.get("prompt"), fields.get("n")
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = len(prompt) if is_batch and isinstance(prompt, list) else 1
        return cls(prompts, n if isinstance(n, int) and n > 1 else 1)


class Journey:
    def __init__(
        self,
        record: Record,
        started: float,
        shape: Shape,
        pinned: bool = False,
        shares: bool = True,
    ) -> None:
        """`shares` is false if its header or its tenant's switch keeps it from peers."""
        self.record, self.started = record, started
        self.replica: Replica | None = None
        self.found: Whereabouts = {}
        self.waited = 0.0
        """Seconds in the router's queue, in this attempt."""
        self.sent: float | None = None
        self.first_output: float | None = None
        self.ended: float | None = None
        self.reported = asyncio.Event()
        self.settled = asyncio.Event()
        self._shape, self._pinned, self._shares = shape, pinned, shares
        self._costs = CostModel()
        self._reports: list[Report] = []
        self._endings: list[Ending] = []

    @property
    def keys(self) -> Sequence[bytes]:
        return self.found[self.replica].keys if self.replica else ()

    @property
    def expects_news(self) -> bool:
        """A replica's reports travel apart from its answer, and may be just behind it."""
        if self.record.status != 200 and not self._reports:
            return False
        return len(self._endings) < self._shape.prompts * self._shape.choices

    def book(self, booking: Booking, found: Whereabouts) -> None:
        record, self.replica, self.found = self.record, booking.replica, found
        self.waited += booking.waited
        record.attempts += 1
        record.replica, record.prompt_tokens = booking.replica.id, booking.prompt_tokens
        record.predicted_cached_tokens = booking.prediction.cached_tokens
        record.predicted_ttft_ms = 1e3 * (time.monotonic() - self.started + booking.prediction.ttft)

    def start_again(self) -> None:
        """The attempt failed before the client had any of it."""
        self.record.retry_ms = 1e3 * (time.monotonic() - self.started)
        self.waited, self.sent, self._reports, self._endings = 0.0, None, [], []
        self.reported.clear()

    def add_report(self, report: Report, costs: CostModel) -> None:
        # Beam search and built-in tools go on to make sequences that the client did not send.
        if len(self._reports) < self._shape.prompts * self._shape.choices:
            self._reports.append(report)
            self._costs = costs
            self.reported.set()

    def add_ending(self, ending: Ending) -> None:
        if len(self._endings) < self._shape.prompts * self._shape.choices:
            self._endings.append(ending)

    def describe(self) -> Record:
        """The record, as far as it is known."""
        record = copy.copy(self.record)
        if replica := self.replica:
            record.model_version = replica.identity.weights
            record.template_version = replica.prompter.template_version
            record.held_tokens = max(self._held(other) for other in self.found)
            record.reason = self._reason(record, replica)
            self._describe_reuse(record, replica)
            self._describe_times(record)
        if self._endings:
            record.output_tokens = sum(ending.generated_tokens for ending in self._endings)
        return record

    def _held(self, replica: Replica) -> int:
        seen = self.found[replica]
        return replica.block_size * max(seen.known, seen.on_disk)

    def _reason(self, record: Record, chosen: Replica) -> str:
        if self._pinned:
            return "pinned by the caller"
        if record.attempts > 1:
            return "took over from a replica that failed"
        if len(self.found) == 1:
            return "the only replica"
        if not record.held_tokens:
            return "cached nowhere, so the least wait"
        holders = [other for other in self.found if self._held(other) == record.held_tokens]
        if chosen in holders:
            alone = len(holders) == 1
            return "holds the longest prefix" if alone else "the least wait of those that hold it"
        verb = "fetching" if record.predicted_cached_tokens > self._held(chosen) else "computing"
        return f"{verb} here beats waiting for {min(holder.id for holder in holders)}"

    def _describe_reuse(self, record: Record, replica: Replica) -> None:
        costs = self._costs
        if not (reports := [report for report in self._reports if not report.repeat]):
            return
        record.prompt_tokens = sum(report.prompt_tokens for report in reports)
        record.local_tokens = sum(report.local_tokens for report in reports)
        record.peer_tokens = sum(report.peer_tokens for report in reports)
        record.recomputed_tokens = sum(report.recomputed_tokens for report in reports)
        record.declined_tokens = sum(report.declined_tokens for report in reports)
        record.local_tiers, record.peer_tiers = {}, {}
        local, peer = record.local_tiers, record.peer_tiers
        for report in reports:
            record.work_ms += 1e3 * costs.prefill(report.prompt_tokens)
            record.saved_work_ms += 1e3 * costs.prefill(report.local_tokens + report.peer_tokens)
            record.source = report.source or record.source
            record.bypass = report.bypass or record.bypass
            for total, tiers in ((local, report.local_tiers), (peer, report.peer_tiers)):
                for tier, tokens in tiers.items():
                    total[tier] = total.get(tier, 0) + tokens
        if (in_engine := record.local_tokens - sum(local.values())) > 0:
            local[ENGINE_TIER] = in_engine
        held = self._still_held(replica, self.waited + reports[0].queue_ms / 1e3)
        unused = min(held, record.prompt_tokens) - record.reused_tokens - record.recomputed_tokens
        record.declined_tokens = max(record.declined_tokens, unused)

    def _still_held(self, chosen: Replica, waited: float) -> int:
        """Tokens that a replica had, though the chosen one may never have heard of them."""
        most = 0
        for replica, seen in self.found.items():
            if self._shares and replica.can_fetch and chosen.can_fetch and seen.stored is not None:
                most = max(most, self._held(replica) if waited < _FRESH_SECONDS else 0)
            elif replica is not chosen:
                sent = replica.block_size * replica.sent.match(seen.keys)
                most = max(most, self._held(replica), sent)
        return most

    def _describe_times(self, record: Record) -> None:
        if self.sent is None:
            return
        before = 1e3 * (self.sent - self.started)
        record.routing_ms = max(before - record.retry_ms - 1e3 * self.waited, 0.0)
        away = None if self.first_output is None else 1e3 * (self.first_output - self.sent)
        if self._reports:
            first = self._reports[0]
            parts = [first.queue_ms, first.transfer_ms, first.prefill_ms]
            if away is None:
                away = sum(parts) + self._way_there_and_back(self.sent)
            # An engine may note its first token after sending it.
            left = away
            for place, part in enumerate(parts):
                parts[place] = min(part, left)
                left -= parts[place]
            record.queue_ms = parts[0] + 1e3 * self.waited
            record.transfer_ms, record.prefill_ms, record.delivery_ms = parts[1], parts[2], left
        if away is not None:
            record.ttft_ms = before + away

    def _way_there_and_back(self, sent: float) -> float:
        """With no first token to time, it is what the whole answer took beyond the engine."""
        if self.ended is None or self.record.outcome != "ok" or not self._endings:
            return 0.0
        return max(1e3 * (self.ended - sent) - max(end.total_ms for end in self._endings), 0.0)
