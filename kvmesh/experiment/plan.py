"""From the command's flags and a fleet's speed to the workload that is replayed."""

import math
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from kvmesh.experiment import builtin
from kvmesh.experiment.arguments import ARMS, BUILT_IN, BUILT_IN_LOAD, BUILT_IN_SECONDS
from kvmesh.experiment.survey import Survey
from kvmesh.experiment.workload import Workload
from kvmesh.flags import number, whole
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace
from kvstore.errors import KVMeshError

_LEAST_REQUESTS = 30
_SAMPLED = 1000
# Where decoding is as slow as on a CPU, real answers would leave no time for prompts.
_DECODE_SHARE = 0.2
_ANSWER_TOKENS = 2, 64


class Plan:
    """Making one checks the flags and reads the file, before any fleet is started or asked."""

    def __init__(self, settings: Namespace) -> None:
        def given(name: str, least: float, most: float) -> float | None:
            text = getattr(settings, name)
            return None if text is None else number(f"--{name}", text, least, most)

        self.arms = _arms(settings.arms)
        self.timeout = number("--timeout", settings.timeout, 1e-3, 1e6)
        self._name: str = settings.trace
        self._warm_up = number("--warm-up", settings.warm_up, 0, 0.95)
        self._most = settings.requests and whole("--requests", settings.requests, 1, 1 << 24)
        self._seconds, self._scale = given("seconds", 1e-3, 1e6), given("scale", 1, 1 << 20)
        self._speedup, self._load = given("speedup", 1e-6, 1e9), given("load", 1e-3, 100)
        self._seed = whole("--seed", settings.seed, 0, 1 << 32)
        self._file: Workload | None = None
        if self._name not in BUILT_IN:
            self._file = _read(Path(self._name), settings.block_size)
        elif settings.speedup or settings.scale or settings.block_size:
            raise KVMeshError(
                "--speedup, --scale and --block-size are for a file. "
                "A built-in workload is fitted to the fleet, and --load sets its pace."
            )

    def workload(self, fleet: Survey) -> Workload:
        if self._file is None:
            return self._built_in(fleet)
        workload = self._file
        if (scale := self._scale or _scale_to_fit(workload, fleet.max_length)) > 1:
            workload = workload.scaled(scale)
        if self._load:
            workload = _paced(workload, fleet, self._load)
        return workload.faster(self._speedup or 1).split(self._warm_up, self._most, self._seconds)

    def _built_in(self, fleet: Survey) -> Workload:
        load, block = self._load or BUILT_IN_LOAD, fleet.usual_tokens // builtin.USUAL_BLOCKS
        if not block:
            raise KVMeshError(f"A context of {fleet.max_length} tokens is too short to measure.")
        least, most = _ANSWER_TOKENS
        decoding = _DECODE_SHARE * fleet.costs.prefill(fleet.usual_tokens)
        answer = round(decoding / max(fleet.decode_seconds, 1e-6))
        answer = max(min(answer, most, fleet.max_length // 3), least)
        make = partial(builtin.built_in, self._name, fleet.replicas, block, answer, self._seed)
        each = fmean(fleet.costs.prefill(line.input_length) for line in make(_SAMPLED).lines)
        count = math.ceil((self._seconds or BUILT_IN_SECONDS) * load * fleet.replicas / each)
        if self._seconds:
            count = min(count, self._most or count)
        else:
            count = self._most or max(count, _LEAST_REQUESTS)
        total = math.ceil(count / (1 - self._warm_up))
        trace = make(total)
        workload = Workload(self._name, trace.requests(), block, warm_up=total - count)
        return replace(_paced(workload, fleet, load), speedup=1.0)

    def notes(self, workload: Workload, fleet: Survey) -> list[str]:
        notes, requests = [], workload.requests
        if workload.seconds(workload.measured) and (load := _load(workload, fleet)) > 1:
            notes.append(
                f"With the cache off, this is about {load:,.3g} times what the fleet can prefill, "
                "so that arm's TTFT grows with the length of the run. --load sets another pace."
            )
        if workload.scale > 1 and workload.block_size < fleet.engine_block:
            notes.append(
                f"The scaled trace's blocks have {workload.block_size} tokens and the engine's "
                f"have {fleet.engine_block}, so the shortest shared prefixes are lost."
            )
        if workload.scale > 1 and self._file and self._file.requests[0].logged:
            notes.append("To scale the requests, their text was replaced by made-up tokens.")
        names = {r.adapter or r.model for r in requests}
        if unknown := sorted(name for name in names - fleet.served.keys() if name):
            listed = ", ".join(unknown[:5]) + " and others" * (len(unknown) > 5)
            notes.append(
                f"The fleet does not serve {listed}. Such requests went to {fleet.model}, "
                "with a cache for each name."
            )
        return notes


def _arms(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or set(names) - ARMS.keys():
        raise KVMeshError(f"--arms must be some of {','.join(ARMS)}, not {text!r}.")
    return [name for name in ARMS if name in names]


def _read(path: Path, block_size: str | None) -> Workload:
    if not path.exists():
        raise KVMeshError(f"{path} is neither a file nor one of {', '.join(BUILT_IN)}.")
    size = whole("--block-size", block_size, 1, 1 << 20) if block_size else None
    trace = read_trace(path, size, tokeniser(None), keep_bodies=True)
    return Workload(path.name, trace.requests(), trace.block_size)


def _scale_to_fit(workload: Workload, max_length: int) -> float:
    """Real requests are sent as they are unless --scale says otherwise."""
    longest = max(request.tokens + request.answer_tokens for request in workload.requests)
    if workload.requests[0].logged or longest <= max_length:
        return 1.0
    # Prompt and answer are each rounded up, and a power of two keeps blocks aligned.
    scale = 1 << math.ceil(math.log2(longest / max(max_length - 2, 1)))
    if scale > workload.block_size:
        raise KVMeshError(
            f"{workload.name} has a request of {longest:,} tokens, which cannot be scaled to the "
            f"model's {max_length:,}. Remove it, or give --scale and let it fail."
        )
    return scale


def _load(workload: Workload, fleet: Survey) -> float:
    """The share of the replicas' time that prefill would take with the cache off."""
    numbers = workload.measured
    work = sum(fleet.costs.prefill(workload.requests[number].tokens) for number in numbers)
    return work / fleet.replicas / workload.seconds(numbers)


def _paced(workload: Workload, fleet: Survey, load: float) -> Workload:
    if not workload.seconds(workload.measured):  # All at once, at any pace.
        return workload
    return workload.faster(load / _load(workload, fleet))
