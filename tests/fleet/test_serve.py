"""`kvmesh serve` on Ray with a real model, through the official client."""

import ipaddress
import json

import openai
import pytest
from transformers import AutoTokenizer

from testbed.fleets import Fleet, alive, run_kvmesh
from testbed.models import REAL_MODEL, Reference

QUESTION = [{"role": "user", "content": "Explain how rainbows form."}]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in "worker", "router":
        (folder / f"{name}.py").write_text("raise SystemExit('the user\\'s own module')")
    with Fleet("smol", KVMESH_ADMIN_KEY="admin") as fleet:
        flags = ["--engine", "transformers", "--dtype", "float32", "--host-cache", "512MiB"]
        yield fleet.serve(REAL_MODEL, *flags, cwd=folder)
        started = fleet.process_tree("serve")
        fleet.processes["serve"].terminate()
        assert fleet.processes["serve"].wait(60) == 0
        assert alive(started) == []


@pytest.fixture
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_peer_hit_on_2050_tokens_equals_a_local_hit_and_transformers(fleet):
    text = " ".join(f"Crate {number} weighs {number * 7 % 53} kilos." for number in range(300))
    prompt = AutoTokenizer.from_pretrained(REAL_MODEL).encode(text)[:2050]
    cold, local, peer = (fleet.complete(prompt, f"replica-{n}", max_tokens=16) for n in (0, 0, 1))
    assert (cold.cached, local.record["local_tokens"], peer.record["peer_tokens"]) == (
        0,
        2048,
        2048,
    )
    assert (peer.tokens, peer.logprobs) == (local.tokens, local.logprobs)
    tokens, logprobs = Reference(REAL_MODEL).generate(prompt, 16)
    assert cold.tokens == peer.tokens == tokens
    assert peer.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_chat_streams_what_it_would_return_whole(client):
    options = {"model": "smol", "messages": QUESTION, "max_tokens": 10, "temperature": 0}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=3)
    chunks = list(
        client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
    )
    choice = whole.choices[0]
    assert "".join(c.choices[0].delta.content for c in chunks[:-1]) == choice.message.content
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 10
    assert chunks[0].choices[0].delta.role == choice.message.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == choice.finish_reason == "length"
    assert chunks[-1].usage.total_tokens == whole.usage.prompt_tokens + 10


def test_the_next_turn_of_a_chat_hits_on_the_other_replica(client):
    def ask(messages, replica, limit):
        return client.chat.completions.create(
            model="smol",
            messages=messages,
            max_completion_tokens=limit,
            temperature=0,
            extra_headers={"x-kvmesh-replica": replica},
        )

    messages = [{"role": "user", "content": [{"type": "text", "text": "Describe a lighthouse."}]}]
    first = ask(messages, "replica-0", 34)
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    cached = ask(messages, "replica-1", 1).usage.prompt_tokens_details.cached_tokens
    assert cached == (first.usage.total_tokens - 1) // 16 * 16 > first.usage.prompt_tokens


def test_a_chat_ends_by_itself(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = client.chat.completions.create(
        model="smol", messages=messages, temperature=0
    ).choices
    assert (choice.finish_reason, "Paris" in choice.message.content) == ("stop", True)
    assert "<|im_end|>" not in choice.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_is_cut_out(client, stream):
    options = {"model": "smol", "prompt": "1, 2, 3, 4,", "max_tokens": 12, "temperature": 0}
    answer = client.completions.create(**options, stop=["never", ", 7"], stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == (" 5, 6", "stop")


def test_seed_temperature_and_top_p_shape_sampling(client):
    def sample(**options):
        answer = client.completions.create(model="smol", prompt="Once", max_tokens=6, **options)
        return answer.choices[0].text

    seeded = sample(temperature=1.5, seed=1)
    assert seeded == sample(temperature=1.5, seed=1) != sample(temperature=1.5, seed=2)
    assert sample(temperature=1.5, top_p=1e-6) == sample(temperature=0) != seeded


def test_several_prompts_and_choices_come_back_in_order(client):
    prompts = ["1, 2, 3, 4,", "a, b, c, d,"]
    options = {"max_tokens": 2, "temperature": 0, "logprobs": 2}
    choices = client.completions.create(model="smol", prompt=prompts, n=2, **options).choices
    assert [choice.text for choice in choices] == [" 5", " 5", " e,", " e,"]
    assert choices[2].logprobs.text_offset == [0, 2]
    assert [len(top) for top in choices[2].logprobs.top_logprobs] == [2, 2]


def test_the_client_raises_its_own_errors(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id]
    with pytest.raises(openai.NotFoundError, match="gpt"):
        client.chat.completions.create(model="gpt", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="response_format"):
        client.chat.completions.create(
            model="smol", messages=QUESTION, response_format={"type": "json_object"}
        )


def test_status_shows_the_replicas_to_the_admin_key(fleet):
    assert "KVMESH_ADMIN_KEY" in run_kvmesh("status", "--url", fleet.url).stderr
    shown = run_kvmesh("status", "--url", fleet.url, env=fleet.environment).stdout
    assert [line.split()[:2] for line in shown.splitlines()[2:4]] == [
        ["replica-0", "ready"],
        ["replica-1", "ready"],
    ]
    printed = run_kvmesh("status", "--url", fleet.url, "--json", env=fleet.environment).stdout
    blocks = json.loads(printed)["replicas"][0]["blocks"]
    assert blocks["free"] + blocks["cached"] + blocks["pinned"] == blocks["capacity"] > 0


def test_everything_listens_on_loopback_only(fleet):
    listening = [
        (process.name(), ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")))
        for process in fleet.process_tree("serve")
        for connection in process.net_connections()
        if not connection.raddr
    ]
    assert len(listening) > 6
    assert [entry for entry in listening if not entry[1].is_loopback] == []
