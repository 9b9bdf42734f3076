"""The connector in a user's own `vllm serve`, on a Qwen-shaped model with little KV memory.

Requests go straight to the servers. A router is there only to watch them, and for the last tests.
Server b runs its rank in a process apart from its scheduler.
"""

import http.client
import json
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis as redis_client
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from kvstore.adapters import WEIGHTS_FILE, AdapterStore
from testbed.fleets import Fleet, wait_until
from testbed.models import Reference, save_random_model
from testbed.vllm_servers import Server, connector_flags

BLOCK, BLOCK_BYTES = 128, 128 * 4 * 2 * 128 * 4
ENGINE_BLOCKS, STORE_BLOCKS = 25, 20


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("qwen"), "qwen3", head_dim=64)


@pytest.fixture(scope="module")
def reference(qwen):
    return Reference(qwen)


@pytest.fixture(scope="module")
def fleet(qwen):
    with Fleet().start_router() as fleet:
        fleet.servers = []
        for name, apart in (("a", "0"), ("b", "1")):
            variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": apart}
            server = fleet.enter_context(Server(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **variables))
            connector = connector_flags(
                redis_url=fleet.redis.url,
                host_cache=STORE_BLOCKS * BLOCK_BYTES,
                url=server.url,
                replica_id=name,
            )
            flags = ["--dtype", "float32", "--max-model-len", 3072, "--enable-lora"]
            flags += ["--kv-cache-memory-bytes", ENGINE_BLOCKS * BLOCK_BYTES]
            flags += ["--max-num-batched-tokens", 300, "--max-num-seqs", 16]
            fleet.servers.append(server.launch(qwen, *flags, *connector))
        for server in fleet.servers:
            server.wait_served()
        fleet.wait_ready("ab")
        yield fleet


@pytest.fixture
def servers(fleet):
    fleet.wait_ready("ab")
    yield fleet.servers
    fleet.wait_idle()


@pytest.fixture
def new_adapter(qwen, tmp_path):
    """Stages a random adapter, and gives its folder."""

    def stage(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=8, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(qwen), config)
        model.save_pretrained(tmp_path / str(seed))
        store = AdapterStore(tmp_path / "staged")
        return store.path(store.stage(tmp_path / str(seed)))

    return stage


def load_adapter(server, name, folder, **fields):
    body = json.dumps({"lora_name": name, "lora_path": str(folder), **fields}).encode()
    url, headers = f"{server.url}/v1/load_lora_adapter", {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, body, headers)).close()


def test_each_server_hits_the_others_prefix_and_counts_it(servers, reference, new_prompt):
    for owner, reader in (servers, servers[::-1]):
        prompt, before = new_prompt(), reader.metric("kvmesh_events_total", "blocks_fetched")
        cold, local, peer = (server.complete(prompt) for server in (owner, owner, reader))
        assert (cold.cached, local.cached, peer.cached) == (0, 512, 512)
        assert (peer.tokens, peer.logprobs) == (local.tokens, local.logprobs)
        assert peer.tokens == reference.generate(prompt, 8)[0]
        assert reader.metric("kvmesh_events_total", "blocks_fetched") == before + 4


def test_the_gateways_salt_is_the_scope(servers, new_prompt):
    (a, b), prompt = servers, new_prompt()
    a.complete(prompt, cache_salt="acme")
    hits = [b.complete(prompt, cache_salt=salt).cached for salt in (None, "other", "acme")]
    assert hits == [0, 0, 512]


def test_a_staged_adapter_shares_under_any_name_and_with_no_other(servers, new_adapter, new_prompt):
    (a, b), prompt, folder = servers, new_prompt(), new_adapter(1)
    load_adapter(a, "sql", folder)
    load_adapter(b, "renamed", folder)
    load_adapter(b, "sql", new_adapter(2))
    cold, local = (a.complete(prompt, model="sql") for _ in range(2))
    base, other, peer = (b.complete(prompt, model=name) for name in ("tiny", "sql", "renamed"))
    assert [x.cached for x in (cold, base, other, peer)] == [0, 0, 0, 512]
    assert peer.logprobs == local.logprobs != base.logprobs


@pytest.mark.parametrize("fault", ["unstaged", "overwritten"])
def test_an_adapter_of_unsure_bytes_bypasses(servers, new_adapter, new_prompt, tmp_path, fault):
    (a, b), prompt, folder = servers, new_prompt(), new_adapter(3)
    load_adapter(b, fault, shutil.copytree(folder, tmp_path / "sound" / folder.name))
    if fault == "unstaged":
        folder = shutil.copytree(folder, tmp_path / "adapter")
    else:
        (new_adapter(4) / WEIGHTS_FILE).replace(folder / WEIGHTS_FILE)
    load_adapter(a, fault, folder)
    before = a.metric("kvmesh_bypassed_requests_total", "adapter")
    assert [server.complete(prompt, model=fault).cached for server in (a, b)] == [0, 0]
    assert a.metric("kvmesh_bypassed_requests_total", "adapter") == before + 1


def test_an_adapter_replaced_under_a_running_request_publishes_no_late_blocks(
    fleet, servers, new_adapter, new_prompt
):
    (a, b), prompt, old, new = servers, new_prompt(260), new_adapter(5), new_adapter(6)
    for server in servers:
        load_adapter(server, "swapped", old)
    with ThreadPoolExecutor() as clients:
        running = clients.submit(a.complete, prompt, model="swapped", max_tokens=400)
        wait_until(lambda: fleet.replicas()["a"]["decoding"])
        load_adapter(a, "swapped", new, load_inplace=True)
        assert not running.done()
    assert b.complete(prompt + running.result().tokens, model="swapped").cached == 256


def test_preempted_requests_are_right_and_publish_right_blocks(servers, reference, new_prompt):
    (a, b), prompts = servers, [new_prompt(760) for _ in range(4)]
    with ThreadPoolExecutor() as clients:
        answers = list(clients.map(lambda prompt: a.complete(prompt, max_tokens=40), prompts))
    assert a.metric("num_preemptions_total")
    assert [answer.tokens for answer in answers] == [reference.generate(p, 40)[0] for p in prompts]
    turns = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    again = [b.complete(turn) for turn in turns]
    assert [answer.tokens for answer in again] == [reference.generate(t, 8)[0] for t in turns]
    assert 768 in [answer.cached for answer in again]


def test_a_prompt_larger_than_the_store_reuses_what_fits(servers, reference, new_prompt):
    (a, b), prompt = servers, new_prompt(3000)
    a.complete(prompt)
    answer = b.complete(prompt)
    assert answer.tokens == reference.generate(prompt, 8)[0]
    # Blocks that earlier tests made hot under other salts keep their place.
    assert STORE_BLOCKS // 2 * BLOCK <= answer.cached <= STORE_BLOCKS * BLOCK


def test_blocks_evicted_after_the_lookup_are_computed(fleet, servers, reference, new_prompt):
    (a, b), prompt = servers, new_prompt()
    index = redis_client.Redis.from_url(fleet.redis.url)
    listing = f"kvmesh:blocks:{fleet.replicas()['a']['incarnation']}:host"
    before = index.smembers(listing)
    a.complete(prompt)
    listed = {key for key in index.smembers(listing) - before if len(key) == 8}
    a.complete(new_prompt(3000))
    wait_until(lambda: not index.smembers(listing) & listed)
    assert index.sadd(listing, *listed) >= 4  # The index as it was just before the eviction.
    answer = b.complete(prompt)
    assert (answer.cached, answer.tokens) == (0, reference.generate(prompt, 8)[0])


def test_requests_succeed_while_publishing_fails(fleet, servers, reference, new_prompt):
    (a, b), prompt = servers, new_prompt()
    fleet.redis.process.send_signal(signal.SIGSTOP)
    answer = a.complete(prompt)
    fleet.redis.process.send_signal(signal.SIGCONT)
    assert answer.tokens == reference.generate(prompt, 8)[0]

    def shares():
        prompt = new_prompt()
        return (a.complete(prompt).cached, b.complete(prompt).cached) == (0, 512)

    wait_until(shares)


def test_a_router_can_front_them(fleet, servers, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a")
    record = fleet.complete(prompt, "b").record
    assert (record["peer_tokens"], record["source"]) == (512, "a")


def test_every_slot_comes_back_when_the_client_or_the_owner_goes_in_mid_fetch(
    fleet, reference, new_prompt
):
    (a, b), left, orphaned = fleet.servers, new_prompt(), new_prompt()
    a.complete(left)
    a.complete(orphaned)
    fleet.wait_idle()
    for process in a.process_tree("vllm"):
        process.suspend()
    leaving = http.client.HTTPConnection("127.0.0.1", b.port)
    body = json.dumps({"model": "tiny", "prompt": left})
    leaving.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    with ThreadPoolExecutor() as clients:
        staying = clients.submit(b.complete, orphaned)
        # Both wait at the frozen owner for a second, unless this machine is slower than that.
        wait_until(lambda: fleet.replicas()["b"]["prefilling"] == 2 or staying.done())
        leaving.close()
        wait_until(lambda: fleet.replicas()["b"]["prefilling"] < 2)
        a.kill()
    answer = staying.result()
    assert (answer.cached, answer.tokens) == (0, reference.generate(orphaned, 8)[0])
    fleet.wait_idle()
    wait_until(lambda: b.metric("kv_cache_usage_perc") == 0)
