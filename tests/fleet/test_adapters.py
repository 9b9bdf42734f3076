import json
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvstore.adapters import CONFIG_FILE, WEIGHTS_FILE
from testbed.fleets import under_load, wait_until

KEY = "acme-key"


@pytest.fixture
def fleet(tenant_fleet):
    yield tenant_fleet
    for adapter in tenant_fleet.admin("/admin/adapters").body["adapters"]:
        tenant_fleet.admin("/v1/unload_lora_adapter", {"lora_name": adapter["name"]})
    wait_until(lambda: not any(r["adapters"] for r in tenant_fleet.replicas().values()))


def altered(source, folder, tensors=lambda tensors: tensors, **config):
    shutil.copytree(source, folder)
    (folder / CONFIG_FILE).write_text(
        json.dumps(json.loads((source / CONFIG_FILE).read_text()) | config)
    )
    save_file(tensors(load_file(source / WEIGHTS_FILE)), folder / WEIGHTS_FILE)
    return folder


def stored_versions(fleet):
    return {path.name[6:] for path in Path(fleet.state_home).glob("kvmesh/*/adapters/lora1-*")}


def test_new_bytes_under_one_name_and_path_never_reuse_old_blocks(
    fleet, adapters, new_prompt, tmp_path
):
    prompt, versions = new_prompt(), []
    for folder, peft in adapters:
        versions.append(
            fleet.load_adapter("sql", shutil.copytree(folder, tmp_path, dirs_exist_ok=True))
        )
        cold, peer = (fleet.complete(prompt, replica, KEY, model="sql") for replica in "ab")
        assert (cold.cached, peer.cached, peer.record["adapter"]) == (0, 512, versions[-1])
        tokens, logprobs = peft.generate(prompt, 8)
        assert cold.tokens == peer.tokens == tokens
        assert peer.logprobs == pytest.approx(logprobs, abs=2e-3)
    assert versions[0][:12] in fleet.command("adapter", "rollback", "sql")
    back = fleet.complete(prompt, "b", KEY, model="sql")
    assert (back.cached, back.tokens) == (512, adapters[0][1].generate(prompt, 8)[0])


def test_adapters_share_by_their_bytes_and_by_nothing_else(fleet, adapters, new_prompt, tmp_path):
    (first, _), (second, _) = adapters
    resaved = altered(first, tmp_path / "resaved", base_model_name_or_path="elsewhere")
    shutil.copy(first / WEIGHTS_FILE, resaved)
    config = (resaved / CONFIG_FILE).read_text().replace(", ", ",\r\n")
    (resaved / CONFIG_FILE).write_text(config, "utf-8-sig")
    sources = {"acme": first, "other": second, 'same "bytes"': resaved}
    sources["scaled"] = altered(first, tmp_path / "scaled", lora_alpha=17)
    for name, folder in sources.items():
        fleet.load_adapter(name, folder)
    prompt = new_prompt()
    cached = {
        model: fleet.complete(prompt, "a", KEY, model=model).cached for model in (*sources, "tiny")
    }
    assert cached == {"acme": 0, "other": 0, 'same "bytes"': 512, "scaled": 0, "tiny": 0}
    fleet.load_adapter("acme", first, load_inplace=True)
    assert fleet.complete(prompt, "b", KEY, model="acme").cached == 512
    assert fleet.complete(prompt, "b", KEY, cache_salt="acme").cached == 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_names_the_adapter_and_its_digest(fleet, adapters, stream):
    version = fleet.load_adapter("sql", adapters[0][0])
    body = json.dumps({"model": "sql", "prompt": "hi", "max_tokens": 4, "stream": stream}).encode()
    request = urllib.request.Request(f"{fleet.url}/v1/completions", body, fleet.headers(KEY))
    with urllib.request.urlopen(request) as answer:
        text = answer.read().decode()
    assert answer.headers["x-kvmesh-adapter"] == version
    assert ('"model":"sql"' in text, version in text) == (True, False)


def test_a_limited_adapter_is_invisible_to_other_tenants(fleet, adapters):
    fleet.command("adapter", "load", "private", adapters[0][0], "--tenant", "acme")
    version = fleet.load_adapter("private", adapters[1][0])

    def listed(key):
        return [
            model["id"] for model in fleet.call("/v1/models", None, fleet.headers(key)).body["data"]
        ]

    def refusal(model):
        reply = fleet.call(
            "/v1/completions", {"model": model, "prompt": "hi"}, fleet.headers("globex-key")
        )
        return reply.status, reply.body["error"]["message"].replace(model, "NAME")

    assert (listed(KEY), listed("globex-key")) == (["tiny", "private"], ["tiny"])
    assert refusal("private") == refusal("absent") == refusal(f"lora1-{version}")
    assert fleet.complete("hi", key=KEY, model="private").record["adapter"] == version


def test_a_bad_adapter_is_named_and_the_old_version_keeps_serving(fleet, adapters, tmp_path):
    source = adapters[0][0]
    version = fleet.load_adapter("sql", source)

    def each(change):
        return lambda tensors: {
            name: change(tensor).contiguous() for name, tensor in tensors.items()
        }

    bad = {
        "limit is 16": altered(source, tmp_path / "rank", r=64),
        "has shape": altered(source, tmp_path / "shape", each(lambda t: torch.cat((t, t), 1))),
        "not finite": altered(source, tmp_path / "nan", each(lambda t: t / 0)),
        "fits no linear layer": altered(
            source,
            tmp_path / "layers",
            lambda ts: {n.replace(".3.", ".9."): t for n, t in ts.items()},
        ),
        "use_dora": altered(source, tmp_path / "dora", use_dora=True),
        "damaged": altered(source, tmp_path / "torn"),
        "not valid JSON": altered(source, tmp_path / "json"),
        "safetensors": altered(source, tmp_path / "pickle"),
        "not a folder": tmp_path / "absent",
    }
    (bad["damaged"] / WEIGHTS_FILE).write_bytes((source / WEIGHTS_FILE).read_bytes()[:-9])
    (bad["not valid JSON"] / CONFIG_FILE).write_text("{")
    (bad["safetensors"] / WEIGHTS_FILE).rename(bad["safetensors"] / "adapter_model.bin")
    for cause, folder in bad.items():
        reply = fleet.admin("/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": str(folder)})
        assert (reply.status, cause in reply.body["error"]["message"]) == (400, True), reply.body
    assert fleet.complete("hi", key=KEY, model="sql").record["adapter"] == version
    wait_until(lambda: stored_versions(fleet) == {version})


def test_a_running_request_finishes_on_its_version_even_when_unloaded(fleet, adapters, new_prompt):
    (first, peft), (second, _) = adapters
    prompt, version = new_prompt(40), fleet.load_adapter("sql", first)
    with ThreadPoolExecutor(1) as client:
        running = client.submit(fleet.complete, prompt, "a", KEY, model="sql", max_tokens=400)
        wait_until(lambda: fleet.replicas()["a"]["decoding"])
        fleet.load_adapter("sql", second)
        fleet.admin("/v1/unload_lora_adapter", {"lora_name": "sql"})
    assert running.result().record["adapter"] == version
    tokens = running.result().tokens
    assert tokens[-8:] == peft.generate(prompt + tokens[:-8], 8)[0]


def test_unloading_frees_blocks_and_files(fleet, adapters, new_prompt):
    fleet.admin("/admin/purge", {})
    for folder, _ in adapters:
        fleet.load_adapter("sql", folder)
        fleet.complete(new_prompt(), "a", KEY, model="sql")
    assert len(stored_versions(fleet)) == 2
    fleet.command("adapter", "unload", "sql")
    wait_until(lambda: not stored_versions(fleet) and not fleet.replicas()["a"]["blocks"]["cached"])
    body = {"model": "sql", "prompt": "hi"}
    assert fleet.call("/v1/completions", body, fleet.headers(KEY)).status == 404


def test_fifty_hot_updates_under_load_give_no_stale_answer(fleet, adapters, new_prompt):
    prompt = new_prompt(258)
    versions = [fleet.load_adapter("sql", folder) for folder, _ in adapters]
    right = {
        v: peft.generate(prompt, 3)[0] for v, (_, peft) in zip(versions, adapters, strict=True)
    }
    assert right[versions[0]] != right[versions[1]]

    def ask(client):
        answer = fleet.complete(prompt, "ab"[client % 2], KEY, model="sql", max_tokens=3)
        assert answer.tokens == right[answer.record["adapter"]]
        return answer.record["adapter"]

    with under_load(ask):
        for update in range(50):
            fleet.load_adapter("sql", adapters[update % 2][0])
            assert ask(update // 2) == versions[update % 2]


def test_a_hundred_adapters_work_with_few_resident(fleet, adapters, new_prompt, tmp_path):
    source, peft = adapters[0]
    fleet.load_adapter("first", source)
    for number in range(99):
        fleet.load_adapter(
            f"n{number}", altered(source, tmp_path / str(number), lora_alpha=20 + number)
        )
    prompt = new_prompt(20)

    def ask(model):
        return fleet.complete(prompt, "a", KEY, model=model, max_tokens=1).logprobs[0]

    with ThreadPoolExecutor(12) as clients:
        first, *others = clients.map(ask, ["first", *(f"n{number}" for number in range(99))])
    assert first == pytest.approx(peft.generate(prompt, 1)[1][0], abs=2e-3)
    assert len({first, *others}) == 100
    replica = fleet.replicas()["a"]
    assert (len(replica["adapters"]), len(replica["resident_adapters"]) <= 16) == (100, True)


def test_the_base_model_is_untouched_by_adapters_in_its_batch(
    fleet, adapters, reference, new_prompt, tmp_path
):
    for number in range(5):  # More than an engine has slots.
        fleet.load_adapter(
            "n", altered(adapters[0][0], tmp_path / str(number), lora_alpha=40 + number)
        )
        fleet.complete("hi", "a", KEY, model="n", max_tokens=1)
    with under_load(lambda _: fleet.complete("hi", "a", KEY, model="n", max_tokens=40), clients=2):
        for prompt in (new_prompt(20) for _ in range(5)):
            expected = reference.generate(prompt, 8)[1]
            assert fleet.complete(prompt, "a", KEY).logprobs == pytest.approx(expected, abs=2e-3)


def test_an_honest_fleet_passes_verification(fleet, adapters):
    for number, (folder, _) in enumerate(adapters):
        fleet.load_adapter(f"n{number}", folder)
    report = json.loads(fleet.command("verify", "--json"))
    assert (report["ok"], report["warnings"]) == (True, [])
    assert all(replica["checks"] >= 2 for replica in report["replicas"].values())
