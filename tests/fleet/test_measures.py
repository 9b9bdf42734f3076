"""Records, metrics, logs and explanations of real traffic, on either engine."""

import http.client
import json
import re
import subprocess
import urllib.request
import uuid
from functools import partial
from pathlib import Path

import pytest

from kvmesh.simulate.trace import read_trace
from router.observe.record import PARTS
from testbed.fleets import Fleet, wait_until
from testbed.metrics import get_text, needs_promtool, scrape

KEY = "acme-key"
DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def fleet(tenant_fleet):
    return tenant_fleet


def send(fleet, body, replica=None, cache=None, route="/v1/completions", key=KEY):
    """The answer's usage and the request's record."""
    body = {"model": "tiny", "max_tokens": 3, "ignore_eos": True, "temperature": 0} | body
    if body.get("stream") and "completions" in route:
        body["stream_options"] = {"include_usage": True}
    extra = {"x-kvmesh-replica": replica, "x-kvmesh-cache": cache}
    headers = fleet.headers(key) | {name: value for name, value in extra.items() if value}
    request = urllib.request.Request(fleet.url + route, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        parts = re.findall(r"^(?:data: )?(\{.*)", response.read().decode(), re.MULTILINE)
    record = fleet.admin(f"/admin/requests/{response.headers['x-request-id']}").body
    return json.loads(parts[-1]).get("usage"), record


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


def explain(fleet, *bodies, tenant="acme"):
    reply = fleet.admin(
        "/admin/explain", {"requests": [{"body": body, "tenant": tenant} for body in bodies]}
    )
    assert reply.status == 200, reply.body
    return reply.body


def logged(fleet, name):
    return [json.loads(line) for line in (fleet.logs / name).read_text().split("\n")[:-1]]


def test_counters_agree_with_the_responses_usage(fleet, new_prompt):
    prompt, text, before = new_prompt(), uuid.uuid4().hex * 17, scrape(fleet)
    answers = [
        *(send(fleet, {"prompt": prompt, "stream": on == "b"}, on) for on in "aabb"),
        send(fleet, {"prompt": prompt + new_prompt(200), "stream": True}),
        send(fleet, {"prompt": prompt, "n": 3, "temperature": 1}, "a"),
        send(fleet, {"prompt": [new_prompt(140), new_prompt(30)]}),
        *(
            send(fleet, chat(text) | {"stream": stream}, route="/v1/chat/completions")
            for stream in (True, False)
        ),
    ]
    after, usages = scrape(fleet), [usage for usage, _ in answers]

    def growth(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    reused, tokens = sum(map(cached, usages)), sum(usage["prompt_tokens"] for usage in usages)
    assert growth("requests_total", tenant="acme") == growth("ttft_seconds_count") == 9
    assert growth("hit_requests_total") == sum(cached(usage) > 0 for usage in usages) == 6
    assert growth("prompt_tokens_total", tenant="acme", model="tiny") == tokens
    assert growth("reused_tokens_total") == growth("reused_tokens_by_source_total") == reused
    assert growth("reused_tokens_by_source_total", source="peer", tier="host") == 512
    assert growth("computed_tokens_total") == tokens - reused
    assert growth("ttft_part_seconds_total") == pytest.approx(growth("ttft_seconds_sum"))
    for usage, record in answers:
        assert record["output_tokens"] == usage["completion_tokens"]
        assert (record["outcome"], record["status"]) == ("ok", 200)
        assert min(parts := [record[f"{part}_ms"] for part in PARTS]) >= 0
        assert sum(parts) == pytest.approx(record["ttft_ms"])


def test_work_saved_counts_the_engines_own_cache(fleet, new_prompt, pytestconfig):
    prompt = new_prompt()
    cold, warm = (send(fleet, {"prompt": prompt}, "a")[1] for _ in range(2))
    tier = "engine" if pytestconfig.getoption("engine") == "vllm" else "host"
    assert (cold["local_tiers"], warm["local_tiers"]) == ({}, {tier: 512})
    assert cold["saved_work_ms"] == 0 < cold["work_ms"]
    assert 0.99 < warm["saved_work_ms"] / warm["work_ms"] < 1
    assert cold["prefix_group"] == warm["prefix_group"] is not None
    assert warm["model_version"] == fleet.replicas()["a"]["identity"]["weights"]
    assert warm["template_version"]


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_the_other_apis_streams_are_timed_to_their_first_content(fleet, route, pytestconfig):
    if pytestconfig.getoption("engine") != "vllm":
        pytest.skip("the built-in engine has no such route")
    text = uuid.uuid4().hex * 17
    body = chat(text) if "messages" in route else {"input": text, "max_output_tokens": 3}
    cold, warm = (send(fleet, body | {"stream": True}, "a", route=route)[1] for _ in range(2))
    assert (cold["local_tokens"], warm["local_tokens"], warm["outcome"]) == (0, 512, "ok")
    # Timed to an opening event instead, it would leave nothing for the prefill or the way back.
    assert min(cold["prefill_ms"], cold["ttft_ms"] - cold["routing_ms"] - cold["queue_ms"]) > 0


def test_a_request_with_the_cache_off_reuses_and_saves_nothing(fleet, new_prompt):
    warm, fresh = {"prompt": new_prompt()}, {"prompt": new_prompt()}
    send(fleet, warm, "a")
    fleet.wait_idle()
    before = scrape(fleet)
    for body in (warm, warm, fresh, fresh):
        usage, record = send(fleet, body, "a", "off")
        assert (cached(usage), record["predicted_cached_tokens"], record["cache"]) == (0, 0, "off")
    fleet.wait_idle()
    after = scrape(fleet)
    for name in ("requests_total", "ttft_seconds_count", "replica_transferred_blocks_total"):
        assert after.total(name) == before.total(name)
    assert after.total("replica_bypassed_requests_total") == 0
    assert after.total("trial_requests_total") == before.total("trial_requests_total") + 4
    assert [cached(send(fleet, body, "a")[0]) for body in (warm, fresh)] == [512, 0]


def test_a_local_request_stays_on_its_replica_and_in_its_tenants_scope(fleet, new_prompt):
    ask = partial(send, fleet, {"prompt": new_prompt()}, key="globex-key")
    ask("b", "local")
    routed = ask(None, "local")[1]
    assert (routed["replica"], routed["local_tokens"]) == ("b", 512)
    assert routed["reason"] == "holds the longest prefix"
    elsewhere = ask("a", "local")[1]
    assert (elsewhere["peer_tokens"], elsewhere["declined_tokens"]) == (0, 512)
    assert cached(ask("a", "shared")[0]) == 0
    assert ask("b", "shared")[1]["peer_tokens"] == 512
    fleet.admin("/admin/purge", {"tenant": "globex"})
    assert cached(ask("b", "local")[0]) == 0


def test_only_those_who_may_pin_may_switch_the_cache(fleet, new_prompt):
    body = {"model": "tiny", "prompt": new_prompt(), "max_tokens": 1}
    send(fleet, body)
    reply = fleet.call("/v1/completions", body, {"x-api-key": KEY, "x-kvmesh-cache": "off"})
    assert cached(reply.body["usage"]) == 512
    bad = fleet.call("/v1/completions", body, fleet.headers(KEY) | {"x-kvmesh-cache": "no"})
    assert (bad.status, "shared, local, off" in bad.body["error"]["message"]) == (400, True)


def test_a_refused_prompt_is_not_taken_for_cached(fleet, new_prompt):
    body = {"model": "tiny", "prompt": new_prompt(), "temperature": -1}
    reply = fleet.call("/v1/completions", body, fleet.headers(KEY) | {"x-kvmesh-cache": "local"})
    refused = fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
    assert (refused["outcome"], refused["status"], refused["ttft_ms"]) == ("refused", 400, None)
    record = send(fleet, {"prompt": body["prompt"]}, refused["replica"], "local")[1]
    assert record["predicted_cached_tokens"] == record["evicted_tokens"] == 0


def test_a_client_that_leaves_is_recorded_as_cancelled_with_its_prefill(fleet, new_prompt):
    body = {"model": "tiny", "prompt": new_prompt(), "max_tokens": 4000, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port)
    connection.request(
        "POST", "/v1/completions", json.dumps(body | {"stream": True}), fleet.headers(KEY)
    )
    response = connection.getresponse()
    path = f"/admin/requests/{response.headers['x-request-id']}"
    wait_until(lambda: fleet.admin(path).body["prefill_ms"])
    assert fleet.admin(path).body["outcome"] is None
    response.close()
    connection.close()
    wait_until(lambda: fleet.admin(path).body["outcome"])
    record = fleet.admin(path).body
    assert (record["outcome"], record["prompt_tokens"]) == ("cancelled", 514)
    assert 0 < record["output_tokens"] < 4000


@pytest.mark.parametrize("path", ["/metrics", "/admin/requests", "/admin/trace", "/admin/overview"])
def test_a_tenant_sees_no_measures(fleet, path):
    for headers in ({}, {"Authorization": f"Bearer {KEY}"}):
        assert fleet.call(path, None, headers).status == 401
        for post in ("/admin/requests", "/admin/requests/own", "/admin/explain"):
            assert fleet.call(post, {"ids": []}, headers).status == 401


def test_any_router_resolves_any_request(fleet):
    with Fleet(KVMESH_ADMIN_KEY="admin-key").start_router(redis=fleet.redis) as second:
        second.wait_ready("ab")
        records = [send(router, {"prompt": "hi"})[1] for router in (fleet, second)]
        ids = [record["id"] for record in records]
        for router in (fleet, second):
            assert [router.admin(f"/admin/requests/{name}").body for name in ids] == records
            many = router.admin("/admin/requests", {"ids": [*ids, "none"]}).body
            assert many == {"records": records, "missing": ["none"], "unreachable": []}
            assert router.admin("/admin/requests?limit=2").body["records"] == records[::-1]
    assert fleet.admin(f"/admin/requests/{ids[1]}").status == 404
    assert fleet.admin("/admin/requests?limit=0").status == 400


def test_records_are_logged_without_prompts_and_export_as_a_trace(fleet, tmp_path):
    text = uuid.uuid4().hex * 17
    first, second = (send(fleet, {"prompt": text + end * 300})[1] for end in "xy")
    wait_until(lambda: second in logged(fleet, "requests"))
    assert text[:16] not in (fleet.logs / "requests").read_text()
    (path := tmp_path / "trace.jsonl").write_text(get_text(fleet, "/admin/trace"))
    trace = read_trace(path, None, None)
    one, other = trace.requests()[-2:]
    assert (other.tokens, other.answer_tokens, other.tenant) == (first["prompt_tokens"], 3, "acme")
    assert len(set(one.keys) & set(other.keys)) * trace.block_size == 512


def test_evictions_are_counted_audited_and_explained(fleet, new_prompt):
    """This tenant's quota holds one such prompt."""
    old, new, before = {"prompt": new_prompt()}, {"prompt": new_prompt()}, scrape(fleet)
    send(fleet, old, "a", key="small-key")
    hit = send(fleet, old, "a", key="small-key")[1]
    fleet.wait_idle()
    send(fleet, new, "a", key="small-key")
    fleet.wait_idle()
    blocks = 512 // fleet.replicas()["a"]["identity"]["block_size"]
    name = "replica_evicted_blocks_total"
    wait_until(lambda: scrape(fleet).total(name) >= before.total(name) + blocks)
    (line,) = wait_until(lambda: [e for e in logged(fleet, "audit") if hit["id"] in e.values()])
    assert (line["event"], line["replica"], line["blocks"]) == ("hit", "a", blocks)
    assert line["identity"]["weights"] == hit["model_version"]
    evicted = {"event": "evicted", "key_prefix": line["key_prefix"], "identity": line["identity"]}
    wait_until(lambda: any(evicted.items() <= entry.items() for entry in logged(fleet, "audit")))
    (found,) = explain(fleet, {"prompt": old["prompt"] + new_prompt(256)}, tenant="small")[
        "requests"
    ]
    own = found["replicas"][0]["tiers"]
    assert (own["host"], found["never_seen_tokens"], found["tail_tokens"]) == (0, 256, 2)
    # vLLM's own cache has no quota, and still has the prompt.
    assert found["evicted_tokens"] + own.get("engine", 0) == 512
    assert send(fleet, old, "b", key="small-key")[1]["evicted_tokens"] == found["evicted_tokens"]


def test_explain_says_what_is_where_and_what_each_replica_would_cost(fleet, new_prompt):
    body = {"prompt": new_prompt()}
    send(fleet, body, "b")
    fleet.wait_idle()
    (found,) = explain(fleet, body)["requests"]
    assert (found["cached_tokens"], found["evicted_tokens"], found["choice"]) == (512, 0, "b")
    a, b = found["replicas"]
    assert (a["tiers"]["host"], b["tiers"]["host"], a["reused_tokens"]) == (0, 512, 512)
    assert a["transfer_ms"] > b["transfer_ms"]
    for _ in range(2):  # Asking leaves no trace.
        assert explain(fleet, body, tenant="globex")["requests"][0]["never_seen_tokens"] == 512
    for bad, cause in (({}, "prompt"), ({"model": "absent"}, "absent"), ({"model": 3}, "model")):
        reply = fleet.admin("/admin/explain", {"requests": [{"body": bad}]})
        assert cause in reply.body["error"]["message"]


def test_explain_shows_why_two_requests_do_not_share(fleet, tmp_path):
    rules = " ".join(f"Rule {number} holds." for number in range(50))
    paths = [tmp_path / "one.json", tmp_path / "other.json"]
    for path, time in zip(paths, ("09:41", "09:57"), strict=True):
        path.write_text(json.dumps(chat(f"It is {time}.\x1b {rules}")))
    text = fleet.command("explain", *paths, "--tenant", "acme", "--tenant", "globex")
    assert re.search(r"It is 09: >>> 41\.\\x1b.*\n.*It is 09: >>> 57\.", text), text
    assert int(re.search(r"(\d+) are in both requests", text)[1]) >= len(rules)
    assert "tenant differs: 'acme' against 'globex'" in text
    assert "date or time" in text
    same = explain(fleet, chat(rules), chat(rules) | {"cache_salt": "s"})["comparison"]
    assert same["identity_differences"] == [{"field": "cache_salt", "values": [None, "s"]}]
    assert (same["shared_tokens"], same["first_difference"]) == (0, None)


@needs_promtool
def test_promtool_accepts_the_metrics_and_deploy_names_only_those(fleet, adapters):
    fleet.load_adapter('a "quoted\\ name', adapters[0][0])
    send(fleet, {"prompt": "hi", "model": 'a "quoted\\ name'})
    text = scrape(fleet).text
    fleet.admin("/v1/unload_lora_adapter", {"lora_name": 'a "quoted\\ name'})
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert check.returncode == 0, check.stderr
    files = ("prometheus/alerts.yml", "grafana/dashboards/kvmesh.json")
    used = {n for file in files for n in re.findall(r"kvmesh_\w+", (DEPLOY / file).read_text())}
    # No request of this fleet bypasses the store.
    assert {name for name in used if name not in text} == {"kvmesh_replica_bypassed_requests_total"}
