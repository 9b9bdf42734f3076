"""tests/fleet/test_scale.py has the doctor on a live fleet."""

import json
import os

import pytest
from redis import Redis

from kvmesh.doctor import fleet, machine
from kvstore.network import free_port
from testbed.fleets import run_kvmesh


def replica(name, peers="ab", error="", **changes):
    link = {"transport": "tcp", "bytes_per_second": 2e9, "overhead": 1e-3, "error": error}
    return {
        "id": name,
        "ready": True,
        "model": "m",
        "device": "cuda:0",
        "cache": "shared",
        "identity": {"block_size": 16, "dtype": "float16"},
        "tiers": {"host": {"capacity": 1000}},
        "max_model_len": 8192,
        "costs": {"a": 3e-5, "fetch": 1e-5, "load": 0},
        "links": [link | {"replica": peer} for peer in peers if peer != name],
        "set_aside": 0,
        "not_sharing": None,
        "slow_transport": None,
    } | changes


def troubles(*replicas, redis=True):
    state = {"redis": redis, "confirmed": True, "sharing": {"off_for_tenants": []}}
    found = [f for f in fleet.examine(state | {"replicas": replicas}) if f.level != "ok"]
    assert all(finding.advice for finding in found)
    return [f"{finding.level} {finding.check}: {finding.found}" for finding in found]


def test_a_sound_fleet_has_no_trouble_until_redis_or_the_replicas_go():
    assert troubles(replica("a"), replica("b")) == []
    assert troubles(replica("a"), replica("b"), redis=False)[0].startswith("error redis")
    assert troubles() == ["error replicas: None is ready."]


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"cache": "off", "refusal": "hybrid attention"}, "error model: b cannot share: hybrid"),
        ({"cache": "local"}, "error sharing: b cannot share: the cache is local"),
        ({"identity": {"block_size": 16, "dtype": "float32"}}, "differ in dtype"),
        ({"error": "refused"}, "warning links: 1 of 2 cannot read (b from a): refused"),
        ({"slow_transport": "it reads by TCP"}, "warning transport"),
        ({"costs": {"a": 1e-5, "fetch": 2e-5, "load": 0}}, "warning speed: For b"),
        ({"tiers": {"host": {"capacity": 10}}}, "warning memory: The host tier of b holds 160"),
        ({"device": "cpu"}, "warning gpu"),
        ({"ready": False}, "warning replicas: Not ready: b"),
    ],
)
def test_each_fault_of_a_replica_is_named(changes, finding):
    (found,) = troubles(replica("a"), replica("b", **changes))
    assert finding in found


def test_a_fault_is_an_error_only_if_no_two_replicas_can_share():
    assert troubles(replica("a", error="no"), replica("b", error="no"))[0].startswith("error")
    assert troubles(replica("a"), replica("b"), replica("c", cache="off"))[0].startswith("warning")


async def test_a_redis_is_judged_by_using_it(redis):
    async def found(url):
        return " ".join(f"{f.level} {f.found}" for f in await machine.check_redis(url))

    assert "It answers in" in await found(redis.url + "?fleet=blue")
    assert "error It refuses the password" in await found(redis.url.replace("://:", "://:x"))
    assert "error It does not answer" in await found(f"redis://127.0.0.1:{free_port()}")
    assert "error Its URL" in await found("http://:word@host")
    with Redis.from_url(redis.url) as client:
        client.config_set("maxmemory", 1)
    assert "error It refuses a script that writes" in await found(redis.url)


@pytest.mark.parametrize(
    ("config", "found"),
    [
        ('{"model_type": "llama"}', "can share"),
        ('{"model_type": "gemma2"}', "it has sliding-window attention"),
        ('{"model_type": "unheard-of"}', "unheard-of"),
        ("[]", "not a model's config"),
    ],
)
def test_a_model_is_judged_by_its_config(tmp_path, config, found):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").touch()
    finding = machine.check_model(str(tmp_path))
    assert (found in finding.found, finding.level == "ok") == (True, found == "can share")


def test_a_machine_with_a_slow_transport_and_too_little_memory_fails():
    flags = ["--machine", "--json", "--host-cache", "900TB"]
    ended = run_kvmesh("doctor", *flags, env=os.environ | {"UCX_TLS": "tcp"})
    found = {(f["level"], f["check"]): f for f in json.loads(ended.stdout)["findings"]}
    assert ended.returncode == 1
    assert "--host-cache" in found["error", "memory"]["advice"]
    assert "by tcp" in found["warning", "transport"]["found"]


def test_a_url_where_no_router_answers_fails():
    ended = run_kvmesh("doctor", "--url", f"127.0.0.1:{free_port()}")
    assert (ended.returncode, "No kvmesh router answers" in ended.stdout) == (1, True)
