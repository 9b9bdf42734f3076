import argparse
import json
import re

import msgspec
import pytest

from kvmesh.simulate.arguments import POLICIES, add_arguments
from kvmesh.simulate.command import simulate
from kvmesh.simulate.profile import Profile, read_profile
from kvmesh.simulate.rules import RULES
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import read_trace
from kvstore.errors import KVMeshError
from router.observe.record import Record
from testbed.workloads import conversations, write_lines


@pytest.fixture
def run(tmp_path, capsys):
    def run(lines, *flags, text=False):
        trace = tmp_path / "trace.jsonl"
        trace.write_text(lines) if isinstance(lines, str) else write_lines(trace, lines)
        parser = argparse.ArgumentParser()
        add_arguments(parser)
        simulate(parser.parse_args([str(trace), *map(str, flags), *["--json"] * (not text)]))
        output = capsys.readouterr().out
        return output if text else json.loads(output)["policies"]

    return run


def line(when, ids, answer=10, **more):
    sizes = {"input_length": 512 * len(ids), "output_length": answer}
    return {"timestamp": when, **sizes, "hash_ids": list(ids), **more}


def test_a_lone_request_takes_what_the_profile_says_under_every_policy(run):
    profile, results = Profile(), run([line(0, range(16), answer=101)])
    prefill = profile.a * 8192 + profile.b * 8192 * 8193 / 2
    decode = profile.min_step + profile.kv_read * 8243
    assert list(results) == list(POLICIES) == ["kvmesh", *RULES]
    for result in results.values():
        assert result["ttft_ms"]["mean"] == pytest.approx(1e3 * prefill, abs=2)
        assert result["tpot_ms"]["mean"] == pytest.approx(1e3 * decode, rel=1e-3)


def test_only_kvmeshs_store_hits_on_another_replica(run):
    twice = [line(0, range(16)), line(5000, range(16))]
    flags = ("--policy", "round-robin")
    assert run(twice, *flags)["round-robin"]["token_reuse"] == 0
    shared = run(twice, *flags, "--baselines-share")["round-robin"]
    assert shared["peer_token_share"] == shared["token_reuse"] == pytest.approx(0.5, abs=1e-3)
    assert (
        run(twice, *flags, "--baselines-share", "--link", "1GB")["round-robin"]["token_reuse"] == 0
    )


@pytest.mark.parametrize("field", ["tenant", "adapter"])
@pytest.mark.parametrize(("second", "reuse"), [("a", 0.5), ("b", 0)])
def test_tenants_and_adapters_share_no_blocks(run, field, second, reuse):
    lines = [line(0, range(4), **{field: "a"}), line(5000, range(4), **{field: second})]
    result = run(lines, "--policy", "kvmesh")["kvmesh"]
    assert result["token_reuse"] == pytest.approx(reuse, abs=1e-3)


@pytest.mark.parametrize("policy", ["kvmesh", "round-robin"])
def test_a_disk_tier_keeps_what_memory_cannot(run, policy):
    lines = [line(5000 * n, range(n % 4 * 8, n % 4 * 8 + 8)) for n in range(8)]
    flags = ("--replicas", 1, "--policy", policy, "--engine-tokens", 5000, "--host-tokens", 4096)
    without, with_disk = (run(lines, *flags, "--disk-tokens", n)[policy] for n in (0, "1M"))
    assert without["token_reuse"] < 0.2 < with_disk["token_reuse"] == pytest.approx(0.5, abs=1e-3)
    assert with_disk["ttft_ms"]["mean"] < without["ttft_ms"]["mean"]


def test_a_burst_on_one_prefix_is_computed_once(run):
    burst = [line(0, [*range(40), 100 + number]) for number in range(16)]
    result = run(burst, "--policy", "kvmesh")["kvmesh"]
    assert result["token_reuse"] == pytest.approx(15 / 16 * 40 / 41)
    assert result["peer_token_share"] > 0


def test_a_prompt_larger_than_every_cache_is_served(run):
    flags = ("--engine-tokens", "1k", "--host-tokens", "1k", "--replicas", 2)
    results = run([line(when, range(20)) for when in range(4)], *flags)
    assert {result["refused"] for result in results.values()} == {0}


def test_kvmesh_leads_with_many_tenants_and_adapters_wrong_costs_and_several_routers(run):
    lines = conversations(400, 50, tenants=12, adapters=24, think_seconds=8)
    flags = ("--replicas", 4, "--engine-tokens", "200k", "--host-tokens", "300k")
    results = run(lines, *flags)
    ours = results.pop("kvmesh")
    best = min(result["ttft_ms"]["mean"] for result in results.values())
    assert ours["refused"] == 0
    assert 1.2 * ours["ttft_ms"]["mean"] < best
    for handicap in (("--prediction-error", 0.3), ("--routers", 3)):
        result = run(lines, *flags, "--policy", "kvmesh", *handicap)["kvmesh"]
        assert 1.1 * result["ttft_ms"]["mean"] < best
    assert run(lines, *flags, "--policy", "kvmesh")["kvmesh"] == ours


def test_capacity_is_where_the_slo_stops_holding(run):
    # Each takes 124 ms, so one replica keeps up with about eight a second.
    lines = [line(1000 * n, range(8 * n, 8 * n + 8), answer=1) for n in range(60)]
    flags = ("--replicas", 1, "--policy", "round-robin", "--slo-ms", 150, "--capacity")
    found = run(lines, *flags)["round-robin"]["capacity"]
    assert 7.2 < found["speedup"] < 8.2
    table = run(lines, *flags, text=True)
    assert table.startswith("Simulated") and f"{found['requests_per_second']:.3g}/s" in table


def test_a_log_of_requests_is_saved_with_no_prompt_and_replays_alike(run, tmp_path):
    opening = [{"role": "user", "content": "a secret " * 500}]
    reply = [{"role": "assistant", "content": "no"}, {"role": "user", "content": "why?"}]
    log = [
        {"timestamp": "2027-01-01T00:00:00Z", "body": {"model": "m", "messages": opening}},
        {"timestamp": "2027-01-01T00:00:09Z", "body": {"model": "m", "messages": opening + reply}},
        {"model": "m", "prompt": "other", "max_tokens": 3},
    ]
    saved = tmp_path / "saved.jsonl"
    result = run(log, "--policy", "kvmesh", "--save-trace", saved)
    assert 0.45 < result["kvmesh"]["token_reuse"] < 0.5
    assert "secret" not in saved.read_text()
    assert run(saved.read_text(), "--policy", "kvmesh") == result


@pytest.mark.parametrize("field", ["overhead", "handling"])
def test_a_saved_profile_can_be_edited_and_used(run, tmp_path, field):
    path, flags = tmp_path / "profile.json", ([line(0, range(4))], "--policy", "kvmesh")
    before = run(*flags, "--save-profile", path)["kvmesh"]["ttft_ms"]["mean"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: 1.0}))
    assert run(*flags, "--profile", path)["kvmesh"]["ttft_ms"]["mean"] == pytest.approx(
        before + 1e3
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "truncated"),
        ("[]", "object"),
        ('{"timestamp": 1}', "input_length"),
        (json.dumps(line(-1, [1])), "timestamp"),
        (json.dumps(line(1, ["a"])), "hash_ids"),
        (json.dumps(line(1, [1]) | {"hash_ids": [1, 2]}), "--block-size"),
    ],
)
def test_a_bad_line_is_named_by_number(run, bad, cause):
    with pytest.raises(KVMeshError, match=f"line 3: .*{cause}"):
        run(f"{json.dumps(line(0, [1]))}\n\n{bad}\n")


@pytest.mark.parametrize(
    "flags",
    [
        ("--replicas", "0"),
        ("--replicas", "1.5"),
        ("--speedup", "nan"),
        ("--link", "fast"),
        ("--host-tokens", "lots"),
    ],
)
def test_a_bad_flag_is_named(run, flags):
    with pytest.raises(KVMeshError, match=flags[0]):
        run([line(0, [1])], *flags)


def test_an_empty_trace_is_refused(run):
    with pytest.raises(KVMeshError, match="has no requests"):
        run("\n")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "  \r\n\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: re.sub(r"\d+", r"\g<0>.0", text),
        lambda text: re.sub(r"\d+", r'"\g<0>"', text),
    ],
    ids=["windows", "old mac", "floats", "numbers as text"],
)
@pytest.mark.parametrize("kind", [line(0, [1, 2]), {"prompt": "words", "max_tokens": 10}])
def test_traces_and_logs_read_alike_however_they_were_saved(tmp_path, kind, saved):
    path = write_lines(tmp_path / "trace", [kind | {"timestamp": when} for when in (0, 1500)])
    clean = read_trace(path, None, tokeniser(None)).requests()
    path.write_text(saved(path.read_text()), "utf-8")
    assert read_trace(path, None, tokeniser(None)).requests() == clean
    assert (clean[1].arrival, clean[1].answer_tokens) == (1.5, 10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps([line(0, [1])]).encode(), "object on each line"),
        (json.dumps(line(0, [1]), indent=2).encode(), "object on each line"),
        (json.dumps(line(0, [1])).encode("utf-16"), "not UTF-8"),
        (b'{"prompt": "a", "timestamp": "01/02/2027"}', "line 1: its timestamp '01/02/2027'"),
    ],
)
def test_a_file_in_another_form_says_what_to_do(tmp_path, content, cause):
    (path := tmp_path / "trace").write_bytes(content)
    with pytest.raises(KVMeshError, match=cause):
        read_trace(path, None, tokeniser(None))


def test_a_profile_saved_on_windows_is_read(tmp_path):
    (path := tmp_path / "profile").write_text('{"step_tokens": 512.0}\r\n', "utf-8-sig")
    assert read_profile(path) == Profile(step_tokens=512)


def test_a_routers_request_log_is_a_trace(run):
    def record(when, **more):
        fields = {"id": "", "tenant": "t", "model": "m", "prompt_tokens": 33, "prefill_ms": 1}
        return msgspec.to_builtins(Record(time=when, **fields | more))

    blocks = {"block_size": 16, "block_ids": [7, 8]}
    log = [record(1, prefill_ms=None), record(2, **blocks), record(3, **blocks)]
    assert run(log, "--policy", "kvmesh")["kvmesh"]["token_reuse"] == 32 / 66
    with pytest.raises(KVMeshError, match="--record-blocks"):
        run([record(1)])
