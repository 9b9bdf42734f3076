"""Fleets that share a Redis."""

import asyncio

import pytest
from redis import Redis

from kvmesh.cluster.naming import own_fleet
from kvstore.errors import KVMeshError
from kvstore.index import Index
from kvstore.redis_client import fleet_of, redis_host, with_fleet
from kvstore.stubs.kvmesh_pb2 import Card


async def test_fleets_started_together_differ_and_keep_their_names_in_any_order(redis, tmp_path):
    async def run(state, seconds):
        async with own_fleet(redis.url, tmp_path / state) as url:
            await asyncio.sleep(seconds)
            return url

    urls = await asyncio.gather(run("a", 1.5), run("b", 1.5))
    assert urls.count(redis.url) == 1
    assert [await run("b", 0.01), await run("a", 0.01)] == urls[::-1]


async def test_a_name_that_was_asked_for_is_not_shared(redis, tmp_path):
    async with own_fleet(url := with_fleet(redis.url, "blue"), tmp_path / "a"):
        with pytest.raises(KVMeshError, match="runs the fleet 'blue'"):
            await own_fleet(url, tmp_path / "b").__aenter__()


async def test_a_fleet_whose_name_was_taken_takes_another_unless_workers_had_joined(
    redis, tmp_path
):
    for state in "ab":
        async with own_fleet(redis.url, tmp_path / state) as url:
            assert url == redis.url
        await asyncio.sleep(0.01)
    async with own_fleet(redis.url, tmp_path / "c"):
        async with own_fleet(redis.url, tmp_path / "a") as url:
            assert fleet_of(url)
        index = Index(redis.url)
        await index.members(Card(replica="by-hand", incarnation="1", address="127.0.0.1:1"))
        await index.close()
        with pytest.raises(KVMeshError, match="with its worker 'by-hand'"):
            await own_fleet(redis.url, tmp_path / "b").__aenter__()


async def test_a_killed_fleets_hold_is_waited_out(redis, tmp_path):
    with Redis.from_url(redis.url) as client:
        client.set("kvmesh:serve", "another", px=400)
    async with own_fleet(redis.url, tmp_path) as url:
        assert url == redis.url


async def test_each_fleet_sees_only_its_own_members(redis):
    for name in ("", "blue", "green"):
        index = Index(with_fleet(redis.url, name))
        card = Card(replica=name, incarnation="1", address="127.0.0.1:1")
        assert await index.members(heartbeat=card) == [card]
        await index.close()


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("redis://:p%3Fw@cache:1/2", "cache"),
        ("rediss://[::1]:1?ssl_ca_certs=/a%20b", "::1"),
        ("redis+sentinel://:word@one:1,two:2/service", "one"),
        ("unix:///run/redis.sock?db=1", None),
    ],
)
def test_a_name_leaves_the_rest_of_a_url_alone(url, host):
    named = with_fleet(with_fleet(url, "old"), "new")
    assert (fleet_of(url), fleet_of(named), with_fleet(named, "")) == ("", "new", url)
    assert redis_host(named) == host
