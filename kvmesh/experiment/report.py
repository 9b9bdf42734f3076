"""An experiment's figures as one HTML page that loads nothing, as JSON, and as text."""

import json
import math
import os
import textwrap
from pathlib import Path

import jinja2

from kvmesh.experiment.charts import Plot
from kvmesh.experiment.summary import Figures
from kvmesh.simulate.trace import write_file
from kvmesh.tables import table
from kvstore.errors import KVMeshError

_RATES = {
    "request_hit_rate": "requests hit",
    "token_reuse": "tokens reused",
    "work_saved": "work saved",
}


def check_destination(path: Path, *others: str | Path | None) -> None:
    """Before the run, so that its results are not lost after it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise KVMeshError(f"--report must name an .html file, not {path}.")
    for file in (path, path.with_suffix(".json")):
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise KVMeshError(f"Cannot write {file}: give --report a file in a writable folder.")
        if any(other and Path(other).resolve() == file.resolve() for other in others):
            raise KVMeshError(f"The report would overwrite {file}: give --report another name.")


def write_report(figures: Figures, path: Path) -> str:
    """Returns a line that says where it is."""
    write_file(path.with_suffix(".json"), json.dumps(figures).encode())
    write_file(path, as_html(figures).encode(errors="replace"))
    return f"The report is {path}, and its figures and samples are in {path.with_suffix('.json')}."


def as_html(figures: Figures) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "duration": _duration,
        "percent": _percent,
        "interval": _interval,
    }
    times = [ms for arm in figures["arms"].values() for ms, _ in arm["curve"]]
    return environment.get_template("report.html").render(
        figures,
        rates=_RATES,
        large=Plot.around(times, 470, 225),
        small=Plot.around(times, 250, 100),
    )


def as_text(figures: Figures) -> str:
    rows = []
    for arm in figures["arms"].values():
        times = [_number(estimate["value"]) for estimate in arm["ttft_ms"].values()]
        ratio = arm["against_off"]
        against = f"{_number(ratio['value'])}x ({_interval(ratio)})" if ratio else ""
        rates = [_percent(arm[rate]) for rate in _RATES]
        rows.append([arm["label"], arm["failed"], *times, against, *rates])
    header = ["arm", "failed", "mean", "p50", "p90", "p99", "against off (95%)", *_RATES.values()]
    workload, diagnosis = figures["workload"], figures["diagnosis"]
    heading = (
        f"{'Simulated' if figures['simulated'] else 'Measured'}: {workload['requests']:,} requests "
        f"of {workload['name']} on {figures['fleet']}. Times are to the first token, in ms."
    )
    verdict = f"{diagnosis['headline']}. {diagnosis['evidence']} {diagnosis['advice']}"
    heading, *rest = (textwrap.fill(text, 100) for text in (heading, verdict, *figures["notes"]))
    return "\n\n".join([heading, table(header, rows), *rest])


def _number(value: float) -> str:
    """Three figures, or the whole number."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{min(max(decimals, 0), 2)}f}"


def _duration(ms: float) -> str:
    return f"{ms / 1e3:,.4g} s" if ms >= 1e3 else f"{ms:.3g} ms"


def _percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def _interval(estimate: dict[str, float | None]) -> str:
    low, high = estimate["low"], estimate["high"]
    if low is None:
        return "too few to say"
    return f"{_number(low)} or more" if high is None else f"{_number(low)} to {_number(high)}"
