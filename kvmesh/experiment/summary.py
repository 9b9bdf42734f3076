"""From samples to the report's figures. The result is the JSON, and all that the page shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

import msgspec
import numpy as np

from kvmesh.experiment import statistics
from kvmesh.experiment.diagnosis import diagnose, mean_parts, token_shares
from kvmesh.experiment.samples import Arm, Run, Sample, paired
from kvstore.cost import Savings

Figures = dict[str, Any]

_BENEFIT = 0.9
"""A request benefited if its TTFT fell to this share of what it was with the cache off."""
_HARM = 1.1
_LATE_MS = 100
_NOTHING_SAVED = 0.02
_CURVE_POINTS = 150
_MOST_LENGTHS = 4
_MOST_ROWS = 12
_WORST = 5
_REASONS = {
    "recomputed": "a fetch failed",
    "not_fetched": "its prefix was cached, but not fetched",
    "evicted": "its prefix had been evicted",
    "not_kept": "its prefix had not been kept",
    "new": "most of its prompt was new",
}


def summarise(run: Run) -> Figures:
    return _Summary(run).figures()


class _Summary:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._arms = {arm.name: arm for arm in run.arms if arm.samples}
        self._off = self._arms.get("off")
        cached = [self._arms[name] for name in ("warm", "cold", "local") if name in self._arms]
        self._subject = max(cached, key=lambda arm: len(arm.samples), default=None)
        """The arm that is judged: the warm one, unless it was left out or cut short."""
        self._ms = run.wait_ms

    def figures(self) -> Figures:
        run, workload, subject = self._run, self._run.workload, self._subject
        lengths = [workload.requests[number].tokens for number in workload.measured]
        arms = {name: self._arm(arm) for name, arm in self._arms.items()}
        return {
            "simulated": run.simulated,
            "interrupted": run.interrupted,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "fleet": run.fleet,
            "costs": asdict(run.costs),
            "workload": {
                "name": workload.name,
                "requests": len(lengths),
                "warm_up_requests": workload.warm_up,
                "seconds": workload.seconds(workload.measured),
                "mean_tokens": sum(lengths) / len(lengths),
                "scale": workload.scale,
                "speedup": workload.speedup,
            },
            "failure_ms": run.failure_ms,
            "subject": subject and subject.name,
            "diagnosis": diagnose(run, self._off, subject)._asdict(),
            "notes": [*run.notes, *self._notes(), *_drift(arms)],
            "arms": arms,
            "by_length": self._by_length(),
            "by_outcome": self._by_outcome(),
            "no_benefit": self._no_benefit(self._off, subject) if self._off and subject else None,
            "samples": {name: msgspec.to_builtins(arm.samples) for name, arm in self._arms.items()},
        }

    def _arm(self, arm: Arm) -> Figures:
        savings, off = Savings(), self._off
        for sample in arm.samples:
            if sample.error or sample.parts_ms:
                savings.add(self._run.costs, sample.tokens, sample.reused)
        times = [self._ms(sample) for sample in arm.samples]
        ranks = {f"p{rank}": statistics.percentile(times, rank) for rank in (50, 90, 99)}
        ttft = {"mean": statistics.mean(times), **ranks}
        errors = Counter(sample.error for sample in arm.samples if sample.error)
        pairs = paired(off.samples, arm.samples) if off and arm is not off else []
        return {
            "label": arm.label,
            "requests": len(times),
            "failed": errors.total(),
            "errors": dict(errors.most_common(_MOST_ROWS)),
            "seconds": arm.seconds,
            "warm_up": {
                "requests": len(arm.warm_up),
                "failed": sum(bool(sample.error) for sample in arm.warm_up),
                "seconds": arm.warm_up_seconds,
            },
            "ttft_ms": {name: estimate._asdict() for name, estimate in ttft.items()},
            "against_off": self._speedup(pairs) if pairs else None,
            **savings.rates(),
            "parts_ms": mean_parts(arm.samples),
            "token_shares": token_shares(arm.samples),
            "curve": _curve(arm.samples),
        }

    def _speedup(self, pairs: Sequence[tuple[Sample, Sample]]) -> Figures:
        before, after = ([self._ms(sample) for sample in side] for side in zip(*pairs, strict=True))
        return statistics.ratio_of_means(before, after)._asdict()

    def _group(self, name: str, numbers: set[int]) -> Figures:
        """The same requests in every arm."""
        arms = {}
        for arm in self._arms.values():
            if samples := [sample for sample in arm.samples if sample.number in numbers]:
                median = statistics.percentile([self._ms(sample) for sample in samples], 50)
                arms[arm.name] = {"p50": median._asdict(), "curve": _curve(samples)}
        return {"name": name, "requests": len(numbers), "arms": arms}

    def _by_length(self) -> list[Figures]:
        lengths = {s.number: s.tokens for arm in self._arms.values() for s in arm.samples}
        powers = {number: tokens.bit_length() - 1 for number, tokens in lengths.items()}
        least, most = min(powers.values()), max(powers.values())
        step = math.ceil((most - least + 1) / _MOST_LENGTHS)
        groups = defaultdict(set)
        for number, power in powers.items():
            groups[power - (power - least) % step].add(number)
        return [
            self._group(f"{1 << power:,} to {(1 << power + step) - 1:,} tokens", groups[power])
            for power in sorted(groups)
        ]

    def _by_outcome(self) -> list[Figures]:
        groups: dict[str, set[int]] = {
            "Hit: half or more reused": set(),
            "Hit: under half reused": set(),
            "Miss": set(),
        }
        most, some, none = groups.values()
        for sample in self._subject.samples if self._subject else ():
            group = most if 2 * sample.reused >= sample.tokens else some if sample.reused else none
            if sample.parts_ms:
                group.add(sample.number)
        return [self._group(name, numbers) for name, numbers in groups.items() if numbers]

    def _no_benefit(self, off: Arm, subject: Arm) -> Figures:
        pairs = paired(off.samples, subject.samples)
        left = [pair for pair in pairs if self._ms(pair[1]) > _BENEFIT * self._ms(pair[0])]
        numbers = {sample.number for sample, _ in left}

        def rows(among: list[tuple[Sample, Sample]], name: Callable[[Sample], str]) -> list[Any]:
            groups = defaultdict(list)
            for pair in among:
                groups[name(pair[1])].append(pair)
            found: list[Figures] = [
                {
                    "name": key,
                    "requests": len(group),
                    "no_benefit": sum(before.number in numbers for before, _ in group),
                    "off_ms": float(np.mean([self._ms(before) for before, _ in group])),
                    "on_ms": float(np.mean([self._ms(after) for _, after in group])),
                }
                for key, group in groups.items()
            ]
            return sorted(found, key=lambda row: row["no_benefit"], reverse=True)[:_MOST_ROWS]

        slower = [pair for pair in left if self._ms(pair[1]) > _HARM * self._ms(pair[0])]
        slower.sort(key=lambda pair: self._ms(pair[0]) - self._ms(pair[1]))
        return {
            "requests": len(left),
            "of": len(pairs),
            "slower": len(slower),
            "by_reason": rows(left, _reason),
            "by_tenant": rows([p for p in pairs if p[1].tenant], lambda sample: sample.tenant),
            "by_adapter": rows([p for p in pairs if p[1].adapter], lambda sample: sample.adapter),
            "worst": [
                {"number": after.number, "id": after.id, "tokens": after.tokens}
                | {"reason": _reason(after), "off_ms": self._ms(before), "on_ms": self._ms(after)}
                for before, after in slower[:_WORST]
            ],
        }

    def _notes(self) -> Iterator[str]:
        if self._run.interrupted:
            yield "The run was interrupted. An arm ends before its first unanswered request."
        for arm in self._arms.values():
            name = f"With {arm.label}"
            if errors := Counter(sample.error for sample in arm.samples if sample.error):
                yield (
                    f"{name}, {errors.total():,} of {len(arm.samples):,} requests failed, and each "
                    f"counts as {self._run.failure_ms / 1e3:,.3g} s. "
                    f"Most often: {errors.most_common(1)[0][0]}"
                )
            if failed := sum(bool(sample.error) for sample in arm.warm_up):
                yield f"{name}, {failed:,} of {len(arm.warm_up):,} warm-up requests failed."
            if unknown := sum(not (sample.error or sample.parts_ms) for sample in arm.samples):
                yield f"{name}, {unknown:,} requests had no record, and count only in TTFT."
            if (late := max(sample.late_ms for sample in arm.samples)) > _LATE_MS:
                yield f"{name}, this client fell up to {late:,.0f} ms behind the schedule."
            if arm.name == "local" and any(sample.peer_tokens for sample in arm.samples):
                yield f"{name}, replicas still fetched from peers: upgrade the fleet."


def _drift(arms: dict[str, Figures]) -> Iterator[str]:
    for arm in arms.values():
        ratio = arm["against_off"]
        differs = (
            ratio and ratio["low"] is not None and (ratio["low"] > 1.05 or ratio["high"] < 0.95)
        )
        if differs and arm["work_saved"] < _NOTHING_SAVED and not arm["failed"]:
            yield (
                f"With {arm['label']}, next to nothing was reused, yet TTFT differs from the cache "
                "off. The fleet's speed may have changed between the arms: run it again."
            )


def _reason(sample: Sample) -> str:
    if sample.error:
        return "it failed"
    if not sample.parts_ms:
        return "it has no record"
    if 2 * sample.reused >= sample.tokens:
        parts = msgspec.structs.asdict(sample.parts_ms)
        return f"it hit, but its {max(parts, key=parts.__getitem__)} time was the longest part"
    return _REASONS[max(_REASONS, key=sample.origins().__getitem__)]


def _curve(samples: Sequence[Sample]) -> list[tuple[float, float]]:
    """Times, each with the share of requests that had a token by then. Failures never do."""
    times = sorted(s.ttft_ms for s in samples if s.ttft_ms is not None and not s.error)
    ranks = np.linspace(0, len(times) - 1, min(len(times), _CURVE_POINTS)).round().astype(int)
    return [(round(times[rank], 3), round((rank + 1) / len(samples), 4)) for rank in ranks.tolist()]
