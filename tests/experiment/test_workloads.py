import dataclasses
import subprocess
import sys

import pytest

from kvmesh.cli import parser
from kvmesh.experiment.arguments import BUILT_IN
from kvmesh.experiment.bodies import route_and_body
from kvmesh.experiment.plan import Plan
from kvmesh.experiment.report import check_destination
from kvmesh.experiment.survey import Survey
from kvstore.cost import CostModel
from kvstore.errors import KVMeshError
from testbed.workloads import chats, conversations, repeats, write_lines

LAPTOP = Survey("m", {"m": "m"}, "", 2, 8192, 16, CostModel(4e-3), 256, 0.07, [])
H100S = Survey("m", {"m": "m"}, "", 8, 131072, 16, CostModel(28e-6, 1e-9), 8192, 0.006, [])


def plan(*flags):
    return Plan(parser().parse_args(["experiment", *map(str, flags)]))


def prompts(workload):
    return [
        route_and_body(request, number, workload.block_size)[1]["prompt"]
        for number, request in enumerate(workload.requests)
    ]


@pytest.mark.parametrize("fleet", [LAPTOP, H100S], ids=["laptop", "h100s"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_workload_is_fitted_to_the_fleet(name, fleet):
    workload = plan(name).workload(fleet)
    measured, seconds = workload.requests[workload.warm_up :], workload.seconds(workload.measured)
    work = sum(fleet.costs.prefill(request.tokens) for request in measured)
    assert work / fleet.replicas / seconds == pytest.approx(0.5)
    assert 30 < seconds < 55 and len(measured) >= 30
    assert max(request.tokens for request in measured) <= 2 * fleet.usual_tokens
    keys = [key for request in workload.requests for key in request.keys]
    assert 0.3 < 1 - len(set(keys)) / len(keys) < 0.9
    assert plan(name).workload(fleet) == workload != plan(name, "--seed", 1).workload(fleet)


def test_a_long_trace_is_scaled_to_the_model_and_keeps_its_sharing(tmp_path):
    path = write_lines(tmp_path / "trace", repeats(2, 2, blocks=99, apart_ms=1, answer_tokens=400))
    assert plan(path).workload(H100S).scale == 1
    workload = plan(path).workload(LAPTOP)
    first, other, again, _ = prompts(workload)
    assert (workload.scale, len(first), workload.requests[0].answer_tokens) == (8, 6400, 50)
    assert first[:-64] == again[:-64] and first[-64:-60] != again[-64:-60]
    assert first[:4] != other[:4]
    with pytest.raises(KVMeshError, match="cannot be scaled"):
        plan(path).workload(dataclasses.replace(LAPTOP, max_length=64))


def test_a_trace_is_paced_and_cut_and_only_its_earlier_requests_warm(tmp_path):
    path = write_lines(tmp_path / "trace", conversations(300, 600)[::-1])
    whole = plan(path, "--speedup", 2)
    assert whole.workload(LAPTOP).requests[-1].arrival == pytest.approx(300, rel=0.02)
    assert "times what the fleet can prefill" in whole.notes(whole.workload(LAPTOP), LAPTOP)[0]
    cut = plan(path, "--scale", 32, "--load", 0.5, "--seconds", 60).workload(LAPTOP)
    assert cut.speedup < 1 and 70 < cut.requests[-1].arrival <= 80
    few = plan(path, "--requests", 30).workload(H100S)
    assert (len(few.earlier), len(few.measured)) == (10, 30)
    assert few.requests[9].arrival <= few.requests[10].arrival


def test_real_requests_are_sent_as_they_were_logged(tmp_path):
    (chat,) = chats(1, 0, 1, stamp_first=False)
    lines = [
        chat,
        {"prompt": "a", "max_tokens": 900, "usage": {"completion_tokens": 7}, "tenant": "t"},
        {"request": {"input": "a"}, "output_length": 5},
        {"url": "/v1/messages", "body": chat["body"]},
    ]
    workload = plan(write_lines(tmp_path / "log", lines)).workload(LAPTOP)
    assert [route_and_body(request, 0, 64) for request in workload.requests] == [
        ("/v1/chat/completions", chat["body"]),
        ("/v1/completions", {"prompt": "a", "max_tokens": 7, "ignore_eos": True}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 5, "ignore_eos": True}),
        ("/v1/messages", chat["body"]),
    ]


def test_adapters_are_found_by_name_or_version_even_after_scaling(tmp_path):
    fleet = dataclasses.replace(LAPTOP, served={"m": "m", "legal": "legal", "1f3a": "legal"})
    names = [{"model": "legal"}, {"adapter": "1f3a"}, {"model": "unknown"}]
    path = write_lines(tmp_path / "log", [{"prompt": "words", **name} for name in names])
    requests = plan(path, "--scale", 2).workload(fleet).requests
    assert list(map(fleet.model_for, requests)) == ["legal", "legal", "m"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["ragg"], "neither a file nor one of multi-turn, rag, agent"),
        ([__file__], "line 1"),
        (["--arms", "off,hot"], "--arms"),
        (["--warm-up", "1"], "--warm-up"),
        (["--requests", "0"], "--requests"),
        (["--load", "high"], "--load"),
        (["rag", "--speedup", "2"], "are for a file"),
    ],
)
def test_bad_input_is_named_before_any_fleet_is_asked(flags, cause):
    with pytest.raises(KVMeshError, match=cause):
        plan(*flags)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("r.json", ".html"), ("none/r.html", "Cannot write"), ("trace.html", "would overwrite")],
)
def test_a_report_that_cannot_be_written_is_refused_first(tmp_path, name, cause):
    with pytest.raises(KVMeshError, match=cause):
        check_destination(tmp_path / name, tmp_path / "trace.json")


def test_help_imports_nothing_heavy():
    heavy = "{'numpy', 'aiohttp', 'jinja2', 'msgspec'}"
    script = f"import sys, kvmesh.cli; kvmesh.cli.parser(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
