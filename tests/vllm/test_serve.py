"""`kvmesh serve` on vLLM: what passes through the router, and how a replica starts and ends."""

import base64
import io
import json
import os
import signal
import urllib.error
import urllib.request
import uuid

import psutil
import pytest
from PIL import Image

from testbed.fleets import Fleet, run_kvmesh, wait_until
from testbed.vllm_servers import save_random_vision_model

SECRET = "a secret of the tests"
A, B = "replica-0", "replica-1"
YES_OR_NO = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
YES_OR_NO |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = save_random_vision_model(tmp_path_factory.mktemp("vision"))
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    compact = {"backend": "xgrammar", "disable_any_whitespace": True}
    flags = [*tools, "--structured-outputs-config", json.dumps(compact)]
    with Fleet(KVMESH_CLUSTER_SECRET=SECRET) as fleet:
        yield fleet.serve(model, "--dtype", "float32", "--host-cache", "64MiB", "--", *flags)


def post(fleet, route, replica=A, **body):
    reply = fleet.call(
        route, {"model": "tiny", "temperature": 0} | body, {"x-kvmesh-replica": replica}
    )
    assert reply.status == 200, reply.body
    return reply


def chat(fleet, content, replica=A, **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 40} | fields
    return post(fleet, "/v1/chat/completions", replica, **body).body


def picture(last_pixel, **fields):
    image, encoded = Image.linear_gradient("L").resize((64, 64)).convert("RGB"), io.BytesIO()
    image.putpixel((63, 63), (last_pixel, 0, 0))
    image.save(encoded, "PNG")
    url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}} | fields


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


def call_engine(fleet, replica, route, body=None, key=SECRET):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    url, data = fleet.replicas()[replica]["url"] + route, body and json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as answer:
        return json.load(answer)


def test_auto_picks_vllm(fleet):
    assert {replica["identity"]["engine"] for replica in fleet.replicas().values()} == {"vllm"}


@pytest.mark.parametrize(
    ("route", "prompt"),
    [
        ("/v1/completions", lambda text: {"prompt": text, "max_tokens": 2}),
        (
            "/v1/chat/completions",
            lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2},
        ),
        ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 2}),
        (
            "/v1/messages",
            lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2},
        ),
    ],
)
def test_each_route_delivers_the_salt(fleet, route, prompt):
    body = prompt(uuid.uuid4().hex * 17)

    def reused(replica, salt):
        reply = post(fleet, route, replica, cache_salt=salt, **body)
        record = fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
        assert record["prefill_ms"] is not None
        return record["local_tokens"] + record["peer_tokens"]

    assert [reused(A, "one"), reused(A, "two"), reused(B, "three"), reused(B, "one")] == [
        0,
        0,
        0,
        512,
    ]


def test_tokenize_passes_through(fleet):
    assert post(fleet, "/tokenize", prompt="four").body["count"] == 4


def test_the_router_arrives_at_the_engines_tokens(fleet):
    """It can predict a hit only if its keys, and so its tokens, are the engine's."""
    call = {"id": "1", "type": "function", "function": {"name": "vote", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": uuid.uuid4().hex},
        {"role": "user", "content": [{"type": "text", "text": "Étape " * 9}] * 2},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done " * 70},
    ]
    tools = [{"type": "function", "function": {"name": "vote", "parameters": YES_OR_NO}}]
    body = {"messages": messages, "tools": tools, "max_tokens": 1}
    post(fleet, "/v1/chat/completions", **body)
    fleet.wait_idle()
    reply = post(fleet, "/v1/chat/completions", B, **body)
    record = fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
    assert record["predicted_cached_tokens"] == record["peer_tokens"] >= 384


def test_tools_structured_output_and_n_pass_through(fleet):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": YES_OR_NO}}
    (choice,) = chat(fleet, "Well?", response_format=schema)["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"yes"}
    tool = {
        "type": "function",
        "function": {"name": "vote", "parameters": YES_OR_NO, "strict": True},
    }
    chosen = {"type": "function", "function": {"name": "vote"}}
    (choice,) = chat(fleet, "Well?", tools=[tool], tool_choice=chosen, max_tokens=200)["choices"]
    call = choice["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"]).keys()) == ("vote", {"yes"})
    assert len(chat(fleet, "Well?" * 60, n=3, temperature=1, max_tokens=4)["choices"]) == 3
    fleet.wait_idle()


def test_an_image_hits_only_itself_whatever_id_a_client_gives(fleet):
    def ask(replica, image):
        content = [image, {"type": "text", "text": "What is it? " * 12}]
        return chat(fleet, content, replica, max_tokens=4, logprobs=True)

    _, local, peer = (ask(replica, picture(1, uuid="same")) for replica in (A, A, B))
    assert cached(local) == cached(peer) == 384
    assert peer["choices"][0]["logprobs"] == local["choices"][0]["logprobs"]
    assert cached(ask(B, picture(2, uuid="same"))) == 0


def test_images_whose_ids_reach_vllm_and_differ_in_high_bits_or_not_at_all_miss(fleet):
    def ask(replica, pixel, identifier):
        message = {"role": "user", "content": [picture(pixel, uuid=identifier)]}
        body = {"model": "tiny", "messages": [message], "max_tokens": 2}
        return cached(call_engine(fleet, replica, "/v1/chat/completions", body))

    ask(A, 10, "0" + "f" * 63)
    assert ask(B, 11, "8" + "f" * 63) == 0
    assert ask(B, 12, "0" + "f" * 63) == 0
    assert ask(B, 10, "another") == 256


@pytest.mark.parametrize("route", ["/invocations", "/tokenize", "/metrics", "/v1/completions"])
def test_every_route_of_the_engine_needs_the_secret(fleet, route):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        call_engine(fleet, A, route, {"model": "tiny", "prompt": "hi"}, key="a guess")


def test_a_killed_worker_takes_vllm_with_it_and_so_does_the_reverse(fleet):
    first, second = (psutil.Process(fleet.replicas()[name]["pid"]) for name in (A, B))
    doomed = [first, second, *first.children(recursive=True), *second.children(recursive=True)]
    servers = [p for p in doomed if "worker.vllm.command" in p.cmdline() and p.children()]
    assert len(servers) == 2
    assert not any(SECRET in part for process in doomed for part in process.cmdline())
    os.kill(first.pid, signal.SIGKILL)
    servers[1].kill()

    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, doomed)))


def test_a_failed_start_shows_vllms_own_error(tiny_model, redis):
    worker = ["worker", tiny_model, "--redis", redis.url]
    ended = run_kvmesh(*worker, "--", "--tensor-parallel-size", 3)
    assert ended.returncode == 1
    assert "must be divisible by tensor parallel size" in ended.stderr.splitlines()[-1]
