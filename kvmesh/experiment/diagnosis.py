"""Why waiting did or did not fall. Reuse must lead to less prefill, and that to a lower TTFT."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvmesh.experiment import statistics
from kvmesh.experiment.samples import Arm, Parts, Run, Sample, paired

_LITTLE_REUSE = 0.2
"""Of the prefill work."""
_FOLLOWS = 0.25
"""Each step of the chain must gain at least this much of what the one before it gained."""
_NOTABLE = 0.1
_FOUND = ("local", "peer", "recomputed", "not_fetched")
_HEADLINES = {
    "incomplete": "Nothing to compare",
    "failures": "Requests failed",
    "little_reuse": "Little reuse",
    "same_prefill": "Reuse, but no less prefill",
    "same_ttft": "Less prefill, but much the same TTFT",
    "unclear": "Too few requests to be sure",
    "helped": "The cache cut the wait",
}
_ADVICE = {
    "capacity": "Look at capacity: {evicted:.0%} of the prompts' tokens had been cached, and were "
    "evicted before they were needed again. Raise --host-cache or the tenant's quota, or add a "
    "disk tier. `kvmesh simulate` says how much is enough.",
    "not_kept": "Look at `kvmesh status` and the bypass counters: {not_kept:.0%} of the prompts' "
    "tokens had been computed before, yet were neither found nor evicted. A gateway that changes "
    "each request's prompt or cache_salt does this too.",
    "templates": "Look at the templates: {displaced:.0%} of the text had been sent before, but "
    "behind something that differs, such as a timestamp. Put what varies last. `kvmesh explain` "
    "on the requests of lines {lines[0]} and {lines[1]} shows the first difference.",
    "traffic": "Look at the traffic and its templates: {new:.0%} of the prompts' tokens were new, "
    "so no cache could have had them. If two requests should share a beginning, "
    "`kvmesh explain` says why they do not.",
    "recomputation": "Look at recomputation: {recomputed:.0%} of the prompts' tokens were computed "
    "again after a fetch failed. The replicas' logs say why each failed.",
    "not_fetched": "Look at the cost model: {not_fetched:.0%} of the prompts' tokens were cached, "
    "but not fetched. Either computing was predicted to be quicker, as it is over a slow link or "
    "disk, or sharing is off. `kvmesh status` shows both.",
    "cost_model": "Look at the cost model: prefill time hardly follows the tokens that are left to "
    "compute. Either the prompts are so short that a step's fixed cost is most of it, or steps are "
    "filled by other requests.",
    "queue": "Look at the queue, which takes {queue:,.0f} ms of the {ttft:,.0f} ms that are left. "
    "Requests wait for other work or for KV memory: add replicas, or send less.",
    "imbalance": "Look at routing: the queue takes {queue:,.0f} ms of the {ttft:,.0f} ms that are "
    "left, and {replica} got {busiest:.0%} of the requests.",
    "routing": "Look at routing, which takes {routing:,.0f} ms of the {ttft:,.0f} ms that are "
    "left. The router tokenises and asks Redis in that time: check its CPU, or add a router.",
    "transfer": "Look at transfer, which takes {transfer:,.0f} ms of the {ttft:,.0f} ms that are "
    "left. Moving KV costs nearly what computing it did: `kvmesh status` shows the transports.",
    "buffering": "Look for buffering on the way to the client, which takes {delivery:,.0f} ms of "
    "the {ttft:,.0f} ms that are left. A proxy or a gateway may be holding the stream back.",
}


class Diagnosis(NamedTuple):
    finding: str
    cause: str | None
    headline: str
    evidence: str
    advice: str


def diagnose(run: Run, off: Arm | None, subject: Arm | None) -> Diagnosis:
    if not (off and subject):
        return _plain("incomplete", "A diagnosis needs the arm with the cache off, and another.")
    pairs = paired(off.samples, subject.samples)
    failed_off, failed_on = (sum(bool(pair[side].error) for pair in pairs) for side in (0, 1))
    # A failure's time is a penalty, and says nothing of where the time goes.
    answered = [pair for pair in pairs if pair[0].parts_ms and pair[1].parts_ms]
    if not answered and any(not (before.error or after.error) for before, after in pairs):
        return _plain("incomplete", "The router's records of the requests could not be read.")
    waited_off, waited_on = (sum(run.wait_ms(pair[side]) for pair in pairs) for side in (0, 1))
    is_worse = failed_on > failed_off and waited_on >= waited_off
    if not answered or is_worse or failed_on - failed_off > _NOTABLE * len(pairs):
        return _plain(
            "failures",
            f"Of {len(pairs):,} requests, {failed_on:,} failed with {subject.label} and "
            f"{failed_off:,} with the cache off. {len(answered):,} can be compared.",
            "Deal with the errors first.",
        )
    return _follow_chain(run, *zip(*answered, strict=True))


def _follow_chain(run: Run, off: Sequence[Sample], on: Sequence[Sample]) -> Diagnosis:
    before, after, shares = mean_parts(off), mean_parts(on), token_shares(on)
    ttft_before, ttft = sum(before.values()), sum(after.values())
    cached = [sum(map(sample.origins().__getitem__, _FOUND)) for sample in on]
    work = sum(run.costs.prefill(sample.tokens) for sample in on)
    found = sum(map(run.costs.prefill, cached)) / work
    saved = sum(run.costs.prefill(sample.reused) for sample in on) / work
    prefill_fall = 1 - after["prefill"] / (before["prefill"] or 1)
    displaced = run.workload.displaced()
    replica, requests = Counter(sample.replica for sample in on).most_common(1)[0]
    facts: dict[str, object] = {**shares, **after, "ttft": ttft}
    facts |= {"replica": replica, "busiest": requests / len(on)}
    facts |= {"displaced": displaced.share, "lines": displaced.lines}
    evidence = (
        f"The fleet had cached {found:.1%} of the prefill work. Mean prefill went from "
        f"{before['prefill']:,.0f} to {after['prefill']:,.0f} ms, and mean TTFT from "
        f"{ttft_before:,.0f} to {ttft:,.0f} ms."
    )

    def verdict(finding: str, cause: str | None) -> Diagnosis:
        advice = _ADVICE[cause].format_map(facts) if cause else ""
        return Diagnosis(finding, cause, _HEADLINES[finding], evidence, advice)

    missed = {
        "capacity": shares["evicted"],
        "not_kept": shares["not_kept"],
        "templates": displaced.share,
    }
    unused = {"recomputation": shares["recomputed"], "not_fetched": shares["not_fetched"]}
    if found < _LITTLE_REUSE:
        return verdict("little_reuse", _notable(missed) or "traffic")
    # Any fall beyond the work that was really saved may be drift between the arms.
    if min(prefill_fall, saved) < _FOLLOWS * found:
        return verdict("same_prefill", _notable(unused) or "cost_model")
    if 1 - ttft / ttft_before < _FOLLOWS * prefill_fall:
        waits = {name: after[name] for name in ("queue", "routing", "transfer")}
        waits["buffering"] = after["delivery"]
        cause = max(waits, key=waits.__getitem__)
        is_uneven = run.replicas > 1 and requests / len(on) > min(2 / run.replicas, 0.9)
        return verdict("same_ttft", "imbalance" if cause == "queue" and is_uneven else cause)
    speedup = statistics.ratio_of_means(*([s.ttft_ms or 0 for s in side] for side in (off, on)))
    if speedup.low is None or speedup.low <= 1:
        return _plain("unclear", evidence, "That may be chance: measure more requests.")
    helped = verdict("helped", _notable(missed | unused, _NOTABLE / 2))
    if helped.cause:
        return helped._replace(advice=f"There is more to gain. {helped.advice}")
    return helped._replace(
        advice=f"{shares['local'] + shares['peer']:.0%} of the prompts' tokens were reused. "
        f"{shares['new']:.0%} were new, and no cache could have had those."
    )


def _plain(finding: str, evidence: str, advice: str = "") -> Diagnosis:
    return Diagnosis(finding, None, _HEADLINES[finding], evidence, advice)


def _notable(shares: dict[str, float], least: float = _NOTABLE) -> str | None:
    largest = max(shares, key=shares.__getitem__)
    return largest if shares[largest] >= least else None


def mean_parts(samples: Sequence[Sample]) -> dict[str, float]:
    rows = [msgspec.structs.asdict(sample.parts_ms) for sample in samples if sample.parts_ms]
    return {
        name: sum(row[name] for row in rows) / (len(rows) or 1) for name in Parts.__struct_fields__
    }


def token_shares(samples: Sequence[Sample]) -> dict[str, float]:
    counts: Counter[str] = Counter()
    for sample in samples:
        if sample.parts_ms:
            counts.update(sample.origins())
    return {origin: count / counts.total() for origin, count in counts.items()}
