"""What every engine must do behind the router. `--engine` picks the engine."""

import http.client
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from router.observe.record import PARTS
from testbed.fleets import Fleet, wait_until

CLOSE = {"abs": 2e-3}


@pytest.fixture(scope="module")
def fleet(tiny_model, pytestconfig):
    flags = ["--engine", pytestconfig.getoption("engine"), "--dtype", "float32"]
    with Fleet().start_router() as fleet:
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags, "--host-cache", "256MiB")
        fleet.wait_ready("ab")
        yield fleet
        fleet.wait_idle()


def test_a_peer_hit_equals_a_local_hit_and_plain_transformers(fleet, reference, new_prompt):
    prompt = new_prompt()
    cold, local, peer = (fleet.complete(prompt, replica) for replica in "aab")
    assert (cold.cached, local.cached, peer.cached) == (0, 512, 512)
    assert (peer.tokens, peer.logprobs) == (local.tokens, local.logprobs)
    tokens, logprobs = reference.generate(prompt, 8)
    assert cold.tokens == peer.tokens == tokens
    assert peer.logprobs == pytest.approx(logprobs, **CLOSE)


def test_records_say_where_tokens_came_from(fleet, new_prompt):
    prompt = new_prompt(1026)
    fleet.complete(prompt[:514], "b")
    fleet.complete(prompt, "a")
    fleet.wait_idle()
    record = fleet.complete(prompt, "b").record
    wanted = {"replica": "b", "tenant": "open", "prompt_tokens": 1026, "source": "a"}
    wanted |= {"local_tokens": 512, "peer_tokens": 512, "predicted_cached_tokens": 1024}
    assert {name: record[name] for name in wanted} == wanted
    parts = [record[f"{part}_ms"] for part in PARTS]
    assert min(parts) >= 0
    assert record["ttft_ms"] == pytest.approx(sum(parts))
    assert record["predicted_ttft_ms"] > 0


def test_a_token_in_front_or_another_salt_misses(fleet, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a", cache_salt="one")
    for replica in "ab":
        assert fleet.complete([ord(replica), *prompt], replica, cache_salt="one").cached == 0
        assert fleet.complete(prompt, replica, cache_salt=replica).cached == 0
    assert fleet.complete(prompt, "b", cache_salt="one").cached == 512


def test_the_last_token_is_computed_when_every_block_is_cached(fleet, reference, new_prompt):
    prompt = new_prompt(1024)
    fleet.complete(prompt, "a")
    peer, block = fleet.complete(prompt, "b"), fleet.replicas()["b"]["identity"]["block_size"]
    assert (peer.cached, peer.tokens) == (1024 - block, reference.generate(prompt, 8)[0])


def test_blocks_filled_while_decoding_serve_the_next_turn_elsewhere(fleet, reference, new_prompt):
    prompt = new_prompt(500)
    turn = prompt + fleet.complete(prompt, "a", max_tokens=141).tokens + new_prompt(5)
    answer = fleet.complete(turn, "b")
    assert (answer.cached, answer.tokens) == (640, reference.generate(turn, 8)[0])


def test_concurrent_requests_get_their_own_answers(fleet, reference, new_prompt):
    shared = new_prompt(300)
    prompts = [shared + new_prompt(20 * number + 1) for number in range(10)]
    with ThreadPoolExecutor(10) as clients:
        answers = list(clients.map(fleet.complete, prompts))
    assert [a.tokens for a in answers] == [reference.generate(p, 8)[0] for p in prompts]


def test_the_router_arrives_at_the_engines_tokens_for_a_chat(fleet):
    body = {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "é" * 400}]}
    fleet.call("/v1/chat/completions", body)
    reply = fleet.call("/v1/chat/completions", body)
    record = fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
    cached = reply.body["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert record["predicted_cached_tokens"] == cached > 700
    assert record["replica"] == reply.headers["x-kvmesh-replica"]


def test_a_busy_owner_is_passed_over_and_still_lends_its_blocks(fleet, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a")
    with ThreadPoolExecutor(2) as clients:
        for _ in range(2):
            clients.submit(fleet.complete, new_prompt(4000), "a")
        wait_until(lambda: fleet.replicas()["a"]["prefilling"])
        record = fleet.complete(prompt).record
    assert (record["replica"], record["peer_tokens"]) == ("b", 512)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_generation(fleet, new_prompt, stream):
    fleet.wait_idle()
    before = fleet.replicas()["a"]["counters"].get("blocks_saved", 0)
    body = {"model": "tiny", "prompt": new_prompt(8), "max_tokens": 4000, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port)
    connection.request(
        "POST", "/v1/completions", json.dumps(body | {"stream": stream}), {"x-kvmesh-replica": "a"}
    )
    wait_until(lambda: fleet.replicas()["a"]["decoding"])
    connection.close()
    fleet.wait_idle()
    replica = fleet.replicas()["a"]
    saved = replica["counters"].get("blocks_saved", 0) - before
    assert saved * replica["identity"]["block_size"] < 2000


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"model": "tiny", ', 400, "JSON"),
        (b'{"model": "tiny", "prompt": "\xff"}', 400, "JSON"),
        (b'{"model": "tiny", "prompt": "\\ud800"}', 400, "JSON"),
        pytest.param(b'{"prompt":' + b"[" * 100_000, 400, "JSON", id="deep"),
        (b"[]", 400, "object"),
        (b'{"prompt": "hi"}', 400, "model"),
        ({"model": "absent", "prompt": "hi"}, 404, "absent"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [5, 999_999]}, 400, "id"),
        ({"prompt": [-1]}, 400, "prompt"),
        ({"prompt": "hi", "max_tokens": "many"}, 400, "max_tokens"),
        ({"prompt": "hi", "temperature": -1}, 400, "temperature"),
        ({"prompt": [5] * 9000}, 400, "maximum context length"),
        ({"prompt": "word " * 500_000}, 400, "maximum context length"),
        ({"prompt": "hi", "max_tokens": 9000, "stream": True}, 400, "8192"),
    ],
)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(fleet, body, status, cause):
    reply = fleet.call("/v1/completions", body if type(body) is bytes else {"model": "tiny"} | body)
    assert reply.status == status
    assert cause in reply.body["error"]["message"]
    assert reply.body["error"].keys() >= {"message", "type", "param", "code"}


def test_unknown_routes_replicas_and_records_are_404s(fleet):
    body = {"model": "tiny", "prompt": "hi"}
    pinned = fleet.call("/v1/completions", body, {"x-kvmesh-replica": "z"})
    assert (pinned.status, "Ready: a, b" in pinned.body["error"]["message"]) == (404, True)
    assert fleet.call("/v1/audio/speech", body).status == 404
    assert fleet.admin("/admin/requests/none").status == 404
    assert urllib.request.urlopen(f"{fleet.url}/health").status == 200
