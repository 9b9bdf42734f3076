"""Prometheus metrics of this router's own requests. They are made from the records."""

import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from router.observe.record import PARTS, Record

OTHER = "(other)"
VERSION_LENGTH = 12
_TRAFFIC_LABELS = ("tenant", "model", "model_version", "adapter", "adapter_version")
_MAX_LABEL_SETS, _MAX_VERSION_SETS = 256, 64
_IDLE_SECONDS = 3600.0
_LENGTH_EDGES = (512, 2048, 8192, 32768)
_LENGTHS = ("0-511", "512-2047", "2048-8191", "8192-32767", "32768+")
_RESULTS = ("hit", "miss")
_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160)
_SOURCES = [
    *(("local", tier) for tier in ("engine", "device", "host", "disk")),
    *(("peer", tier) for tier in ("device", "host", "disk")),
]
_CAUSES = ("failed_fetch", "declined", "evicted", "new")

Labels = tuple[str, ...]


class LabelRoom:
    """Admits a bounded number of label sets. One that has long been idle gives up its place."""

    def __init__(self, size: int, on_retire: Callable[[Labels], None]) -> None:
        self._size, self._on_retire = size, on_retire
        self._used: OrderedDict[Labels, float] = OrderedDict()

    def admits(self, labels: Labels, now: float) -> bool:
        if labels not in self._used and len(self._used) >= self._size:
            idlest, used = next(iter(self._used.items()))
            if now - used < _IDLE_SECONDS:
                return False
            del self._used[idlest]
            self._on_retire(idlest)
        self._used[labels] = now
        self._used.move_to_end(labels)
        return True


class RequestMetrics:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        disable_created_metrics()
        self.registry, self._clock = CollectorRegistry(), clock
        self._room = LabelRoom(_MAX_LABEL_SETS, self._retire)
        self._version_room = LabelRoom(_MAX_VERSION_SETS, self._retire)
        self._traffic = [
            self._counter(name, help, *_TRAFFIC_LABELS)
            for name, help in {
                "requests": "Requests that were prefilled. Denominator of the request hit rate.",
                "hit_requests": "Requests that reused a token or more. Numerator of the hit rate.",
                "prompt_tokens": "Their prompts' tokens. Denominator of token reuse.",
                "reused_tokens": "Prompt tokens that came from a cache. Numerator of token reuse.",
                "work_seconds": "The sum of C(n), for n prompt tokens. Denominator of work saved.",
                "saved_work_seconds": "The sum of C(h), for h reused. Numerator of work saved.",
            }.items()
        ]
        self.arrivals = self._counter("arrivals", "Requests as they arrive, trials too.", "route")
        self._outcomes = self._counter("outcomes", "Requests that ended.", "outcome", "status")
        self._retries = self._counter("retries", "Attempts after a request's first.")
        self._sources = self._counter(
            "reused_tokens_by_source", "Reused tokens, by where they were.", "source", "tier"
        )
        self._missed = self._counter(
            "computed_tokens", "Prompt tokens that were computed, by the reason.", "cause"
        )
        self._parts = self._counter(
            "ttft_part_seconds", "TTFT, in parts that add up to kvmesh_ttft_seconds_sum.", "part"
        )
        self._predicted_tokens = self._counter(
            "predicted_reused_tokens", "What the router expected of kvmesh_reused_tokens_total."
        )
        self._predicted_ttft = self._counter(
            "predicted_ttft_seconds", "What the router expected of kvmesh_ttft_seconds_sum."
        )
        self._trials = [
            self._counter(f"trial_{name}", f"{what} with x-kvmesh-cache, in no rate.", "cache")
            for name, what in {
                "requests": "Requests",
                "prompt_tokens": "Prompt tokens of requests",
                "reused_tokens": "Reused tokens of requests",
            }.items()
        ]
        self._histograms = {
            name: Histogram(
                f"kvmesh_{name}_seconds",
                help,
                ("prompt_tokens", "result"),
                registry=self.registry,
                buckets=_SECONDS,
            )
            for name, help in {
                "ttft": "From a request's arrival to its first content, reasoning or tool call.",
                "queue": "Waiting, at the router and in the engine.",
                "transfer": "Looking up, fetching and loading the prefix.",
                "prefill": "From the request's first step to its first token.",
            }.items()
        }
        # A rate misses whatever a series has when it first appears.
        for outcome in (("ok", "200"), ("refused", "429"), ("failed", "502"), ("failed", "503")):
            self._outcomes.labels(*outcome)
        for histogram, length, result in product(self._histograms.values(), _LENGTHS, _RESULTS):
            histogram.labels(length, result)
        for source in _SOURCES:
            self._sources.labels(*source)
        for cause in _CAUSES:
            self._missed.labels(cause)
        for part in PARTS:
            self._parts.labels(part)

    def turn_away(self, status: int) -> None:
        """For a request that got no record: one with a bad key, body or model."""
        self._outcomes.labels("refused" if status < 500 else "failed", status).inc()

    def observe(self, record: Record) -> None:
        if record.cache:
            tokens = record.prompt_tokens if record.prefill_ms is not None else 0
            for counter, value in zip(self._trials, (1, tokens, record.reused_tokens), strict=True):
                counter.labels(record.cache).inc(value)
            return
        self._outcomes.labels(record.outcome, record.status or "").inc()
        if record.attempts > 1:
            self._retries.inc(record.attempts - 1)
        if record.counts:
            self._observe_reuse(record)
            self._observe_times(record)

    def _observe_reuse(self, record: Record) -> None:
        labels, tokens, reused = self._labels(record), record.prompt_tokens, record.reused_tokens
        values = 1, reused > 0, tokens, reused, record.work_ms / 1e3, record.saved_work_ms / 1e3
        for counter, value in zip(self._traffic, values, strict=True):
            counter.labels(*labels).inc(value)
        for source, tiers in (("local", record.local_tiers), ("peer", record.peer_tiers)):
            for tier, count in tiers.items():
                self._sources.labels(source, tier).inc(count)
        missed = [record.recomputed_tokens, record.declined_tokens, record.evicted_tokens]
        for cause, count in zip(_CAUSES, [*missed, tokens - reused - sum(missed)], strict=True):
            if count > 0:
                self._missed.labels(cause).inc(count)
        self._predicted_tokens.inc(record.predicted_cached_tokens)

    def _observe_times(self, record: Record) -> None:
        length = _LENGTHS[bisect_right(_LENGTH_EDGES, record.prompt_tokens)]
        result, parts = "hit" if record.reused_tokens else "miss", record.parts()
        for name, histogram in self._histograms.items():
            histogram.labels(length, result).observe(getattr(record, f"{name}_ms") / 1e3)
        for part, milliseconds in parts.items():
            self._parts.labels(part).inc(milliseconds / 1e3)
        self._predicted_ttft.inc(record.predicted_ttft_ms / 1e3)

    def _labels(self, record: Record) -> Labels:
        """Past the bound a request loses its tenant first, and then all. Sums stay right."""
        versions = (
            record.base_model,
            (record.model_version or "")[:VERSION_LENGTH],
            record.model if record.adapter else "",
            (record.adapter or "")[:VERSION_LENGTH],
        )
        now = self._clock()
        if record.tenant != OTHER and self._room.admits(own := (record.tenant, *versions), now):
            return own
        if self._version_room.admits(shared := (OTHER, *versions), now):
            return shared
        return (OTHER,) * len(_TRAFFIC_LABELS)

    def _retire(self, labels: Labels) -> None:
        for counter in self._traffic:
            counter.remove(*labels)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"kvmesh_{name}_total", help, labels, registry=self.registry)
