import uuid

import pytest
from redis import Redis

from kvstore.identity import Scope, owner_of
from router.proxy import ROUTES
from testbed.fleets import wait_until


@pytest.fixture
def fleet(tenant_fleet):
    return tenant_fleet


def body_for(route, text):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return {"model": "tiny"} | {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/tokenize": {"prompt": text},
    }[route]


def cached_blocks(fleet):
    fleet.wait_idle()
    return sum(replica["blocks"]["cached"] for replica in fleet.replicas().values())


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_answers_without_a_valid_key(fleet, route):
    for headers in ({}, {"Authorization": "Bearer acme-ke"}, {"x-kvmesh-admin-key": "admin-key"}):
        assert fleet.call(route, body_for(route, "hi"), headers).status == 401


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "/tokenize"])
def test_tenants_share_nothing_on_any_route(fleet, route, pytestconfig):
    if pytestconfig.getoption("engine") != "vllm" and "completions" not in route:
        pytest.skip("the built-in engine has no such route")
    text = uuid.uuid4().hex * 21

    def reused(key, replica):
        headers = fleet.headers(key) | {"x-kvmesh-replica": replica}
        reply = fleet.call(route, body_for(route, text), headers)
        assert reply.status == 200, reply.body
        record = fleet.admin(f"/admin/requests/{reply.headers['x-request-id']}").body
        assert record["prefill_ms"] is not None
        return record["local_tokens"] + record["peer_tokens"]

    assert [reused("acme-key", "a"), reused("globex-key", "a"), reused("shop-key", "b")] == [0] * 3
    assert min(reused("acme-key", "a"), reused("acme-key", "b")) >= 640


def test_a_share_group_opts_in(fleet, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a", "shop-key")
    shared = fleet.complete(prompt, "b", "mall-key")
    assert (shared.cached, shared.record["tenant"]) == (512, "mall")


def test_naming_another_tenants_salt_gains_nothing(fleet, new_prompt):
    prompt = new_prompt()
    fleet.complete(prompt, "a", "acme-key")
    stolen = Scope(owner_of("tenant", "acme"), fleet.admin("/admin/replicas").body["epoch"]).salt()
    for salt in (stolen, "acme"):
        assert fleet.complete(prompt, "a", "globex-key", cache_salt=salt, user="acme").cached == 0
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 1, "cache_salt": stolen}
    url, fleet.url = fleet.url, fleet.replicas()["a"]["url"]
    try:
        direct = fleet.call("/v1/completions", body)
    finally:
        fleet.url = url
    # The salt was the right one: it hits for whoever may talk to the engine itself.
    assert direct.body["usage"]["prompt_tokens_details"]["cached_tokens"] == 512


def test_a_tenant_can_neither_pin_nor_administer(fleet):
    tenant = {"x-api-key": "acme-key", "x-kvmesh-replica": "nowhere"}
    assert fleet.call("/v1/completions", body_for("/v1/completions", "hi"), tenant).status == 200
    for path in ("/v1/load_lora_adapter", "/admin/purge", "/admin/keys"):
        assert fleet.call(path, {}, fleet.headers("acme-key")).status == 401


def test_keys_are_added_and_revoked_without_a_restart(fleet):
    key = fleet.command("key", "add", "initech").strip()
    assert fleet.complete("hi", key=key).record["tenant"] == "initech"
    (key_id,) = [
        row.split()[0] for row in fleet.command("key", "list").splitlines() if "ini" in row
    ]
    fleet.command("key", "revoke", key_id)
    assert fleet.call("/v1/models", headers=fleet.headers(key)).status == 401
    assert fleet.call("/v1/models", headers=fleet.headers("spare-key")).status == 200


def test_a_purge_is_at_once_and_spares_other_tenants(fleet, new_prompt):
    prompt = new_prompt()
    for key in ("acme-key", "globex-key"):
        fleet.complete(prompt, "a", key)
    fleet.command("purge", "--tenant", "acme")
    assert fleet.complete(prompt, "a", "acme-key").cached == 0
    assert fleet.complete(prompt, "b", "globex-key").cached == 512
    fleet.command("purge")
    wait_until(lambda: cached_blocks(fleet) == 0)
    assert fleet.complete(prompt, "b", "globex-key").cached == 0
    assert fleet.complete(prompt, "a", "globex-key").cached == 512
    assert "No tenant is named 'acne'" in fleet.command("purge", "--tenant", "acne", status=1)


def test_a_quota_caps_a_tenants_blocks(fleet, new_prompt):
    fleet.admin("/admin/purge", {})
    for _ in range(3):
        fleet.complete(new_prompt(), "a", "small-key")
    # The tiny model's KV takes 4 KiB a token.
    assert cached_blocks(fleet) * fleet.replicas()["a"]["identity"]["block_size"] == 512


def test_a_flood_leaves_another_tenants_hot_prefix(fleet, new_prompt):
    hot = new_prompt()
    for _ in range(3):
        fleet.complete(hot, "a", "acme-key")
    for _ in range(36):
        fleet.complete(new_prompt(), "a", "globex-key", max_tokens=1)
    fleet.wait_idle()
    assert fleet.replicas()["a"]["blocks"]["free"] == 0
    assert fleet.complete(hot, "b", "acme-key").cached == 512


@pytest.mark.parametrize("scope", [{}, {"tenant": "acme"}, {"replica": "a"}, {"replica": "b"}])
def test_sharing_is_switched_without_a_restart(fleet, new_prompt, scope):
    before, during, others = new_prompt(), new_prompt(), new_prompt()
    fleet.complete(before, "a", "acme-key")
    assert fleet.admin("/admin/sharing", {"on": False} | scope).status == 200
    fleet.complete(during, "a", "acme-key")
    fleet.complete(others, "a", "globex-key")
    assert fleet.complete(before, "b", "acme-key").cached == 0
    assert fleet.complete(before, "a", "acme-key").cached == 512
    assert fleet.complete(others, "b", "globex-key").cached == (512 if "tenant" in scope else 0)
    if not scope:
        assert "not sharing: switched off for the fleet" in fleet.command("status")
        with Redis.from_url(fleet.redis.url) as redis:
            wait_until(lambda: {redis.scard(k) for k in redis.keys("kvmesh:blocks:*")} == {1})
    assert fleet.admin("/admin/sharing", {"on": True} | scope).status == 200
    assert fleet.complete(during, "b", "acme-key").cached == 512
