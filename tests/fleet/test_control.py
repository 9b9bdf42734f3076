"""The control record through restarts and with a second router, and the other cache modes."""

import signal
from urllib.parse import urlsplit

import pytest

from kvmesh.private_redis import private_redis
from testbed.fleets import Fleet, wait_until

ADMIN = {"KVMESH_ADMIN_KEY": "admin-key"}


@pytest.fixture(scope="module")
def fleet(tiny_model, engine_flags):
    with Fleet(**ADMIN).start_router() as fleet:
        for name, cache in (("a", "shared"), ("local", "local"), ("off", "off")):
            fleet.start_worker(name, tiny_model, *engine_flags, "--cache", cache)
        fleet.wait_ready(["a", "local", "off"])
        yield fleet


@pytest.fixture
def second(fleet):
    with Fleet(**ADMIN, KVMESH_REDIS=fleet.redis.url) as second:
        second.start("router", "router", "--port", second.port)
        second.wait_ready(["a"])
        wait_until(lambda: second.admin("/admin/replicas").body["confirmed"])
        yield second


def ask(fleet, model, key="admin-key"):
    body = {"model": model, "prompt": "hi", "max_tokens": 1}
    return fleet.call("/v1/completions", body, fleet.headers(key))


def test_local_and_off_caches_neither_fetch_nor_lend(fleet, new_prompt):
    prompt = new_prompt()
    order = ("local", "local", "a", "off", "off")
    assert [fleet.complete(prompt, name).cached for name in order] == [0, 512, 0, 0, 0]
    fleet.complete(prompt := new_prompt(), "a")
    assert fleet.complete(prompt, "local").cached == 0


def test_without_an_admin_key_a_web_page_cannot_administer():
    with Fleet().start_router() as fleet:
        fleet.wait_ready([])
        for headers in (
            {"Origin": "https://example.com"},
            {"Host": "rebound.example.com"},
            {"Host": "a:b"},
        ):
            assert fleet.call("/admin/purge", {}, headers).status == 403
        assert fleet.call("/admin/purge", {}).status == 200
        assert "KVMESH_ADMIN_KEY" in fleet.command("key", "add", "acme", status=1)


def test_a_second_router_switches_with_the_first(fleet, second, adapters):
    assert not second.admin("/admin/replicas").body["controller"]
    for turn in range(6):
        through, other = (fleet, second)[:: 1 if turn % 3 else -1]
        version = through.load_adapter("sql", adapters[turn % 2][0])
        assert ask(other, "sql").headers["x-kvmesh-adapter"] == version


def test_a_router_cut_off_during_an_update_never_serves_the_old_version(fleet, second, adapters):
    fleet.load_adapter("sql", adapters[0][0])
    second.processes["router"].send_signal(signal.SIGSTOP)
    version = fleet.load_adapter("sql", adapters[1][0])
    fleet.processes["router"].send_signal(signal.SIGSTOP)
    second.processes["router"].send_signal(signal.SIGCONT)
    try:
        refused = ask(second, "sql")
        assert (refused.status, "confirm" in refused.body["error"]["message"]) == (503, True)
        wait_until(lambda: ask(second, "tiny").status == 200)
    finally:
        fleet.processes["router"].send_signal(signal.SIGCONT)
    served = wait_until(lambda: (reply := ask(second, "sql")).status == 200 and reply)
    assert served.headers["x-kvmesh-adapter"] == version


def test_a_worker_cut_off_during_changes_catches_up_when_it_returns(fleet, adapters):
    fleet.load_adapter("sql", adapters[0][0])
    fleet.signal("local", signal.SIGSTOP)
    try:
        version = fleet.load_adapter("new", adapters[1][0])
        assert fleet.admin("/admin/sharing", {"on": False}).status == 200
    finally:
        fleet.signal("local", signal.SIGCONT)
    wait_until(
        lambda: (back := fleet.replicas().get("local", {})).get("ready") and back["not_sharing"]
    )
    assert fleet.complete("hi", "local", model="new").record["adapter"] == version
    fleet.admin("/admin/sharing", {"on": True})


def test_the_record_survives_losing_redis_the_router_and_the_workers(
    fleet, adapters, tiny_model, engine_flags, new_prompt
):
    old, new = (fleet.load_adapter("sql", folder) for folder, _ in adapters)
    kept, revoked = (fleet.admin("/admin/keys", {"tenant": "acme"}).body for _ in range(2))
    fleet.admin("/admin/keys/revoke", {"id": revoked["id"]})
    epoch, redis = fleet.admin("/admin/replicas").body["epoch"], urlsplit(fleet.redis.url)
    for process in (*fleet.processes.values(), fleet.redis.process):
        process.kill()
        process.wait()
    fleet.enter_context(private_redis(redis.port, redis.password))
    fleet.start("router", "router", "--port", fleet.port)
    fleet.start_worker("a", tiny_model, *engine_flags)
    fleet.wait_ready(["a"])
    prompt = new_prompt(20)
    answer = fleet.complete(prompt, key=kept["key"], model="sql")
    assert (answer.record["adapter"], answer.tokens) == (new, adapters[1][1].generate(prompt, 8)[0])
    assert ask(fleet, "sql", revoked["key"]).status == 401
    assert fleet.admin("/admin/adapters/rollback", {"lora_name": "sql"}).body["version"] == old
    assert fleet.admin("/admin/replicas").body["epoch"] == epoch
