import contextlib
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
from redis import Redis, RedisError

from kvmesh.private_redis import PrivateRedis, private_redis, redis_program
from kvstore.children import child_process
from kvstore.network import free_port
from testbed.adapters import save_random_adapter
from testbed.fleets import Fleet, wait_until

ADMIN = {"key": "admin-key"}
RECOVERY_SECONDS = 10


@pytest.fixture(scope="module")
def fleet(tiny_model, flags):
    with Fleet(KVMESH_ADMIN_KEY="admin-key").start_router() as fleet:
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags, "--enable-lora")
        fleet.wait_ready("ab")
        yield fleet


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [save_random_adapter(tiny_model, tmp_path_factory.mktemp("lora"), n) for n in (1, 2)]


@contextlib.contextmanager
def frozen(fleet, client):
    fleet.redis.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not fleet.admin("/admin/replicas").body["redis"])
    yield
    fleet.redis.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def restarted_empty(fleet, client):
    fleet.redis.process.kill()
    wait_until(lambda: not fleet.admin("/admin/replicas").body["redis"])
    yield
    address = urlsplit(fleet.redis.url)
    fleet.redis = fleet.enter_context(private_redis(address.port, address.password))


@contextlib.contextmanager
def flushed(fleet, client):
    yield
    client.flushall()


@contextlib.contextmanager
def full(fleet, client):
    client.config_set("maxmemory", 1)
    wait_until(lambda: "errorstat_OOM" in client.info("errorstats"))
    yield
    client.config_set("maxmemory", 0)


@contextlib.contextmanager
def rolled_back(fleet, client):
    old = {key: client.dump(key) for key in client.keys()}  # noqa: SIM118
    yield
    for key, value in old.items():
        client.restore(key, 60_000, value, replace=True)


@contextlib.contextmanager
def full_of_junk(fleet, client):
    client.zadd("kvmesh:members", {b"\xff\x00junk": 2e12, b"": 2e12})
    yield
    for key in client.keys():  # noqa: SIM118
        client.set(key, b"\x00junk")


@pytest.mark.parametrize(
    "fault", [frozen, restarted_empty, flushed, full, rolled_back, full_of_junk]
)
def test_serving_goes_on_and_nothing_goes_backwards(fleet, traffic, adapters, wait_sharing, fault):
    key = fleet.admin("/admin/keys", {"tenant": "acme"}).body
    fleet.load_adapter("sql", adapters[0])
    with (
        Redis.from_url(fleet.redis.url) as client,
        traffic.flowing(fleet, **ADMIN),
        fault(fleet, client),
    ):
        version = fleet.load_adapter("sql", adapters[1])
        assert fleet.admin("/admin/keys/revoke", {"id": key["id"]}).status == 200
        goal = traffic.answered + 10
        wait_until(lambda: traffic.answered > goal)
    wait_sharing(fleet, seconds=RECOVERY_SECONDS, **ADMIN)
    assert fleet.complete("hi", model="sql", **ADMIN).record["adapter"] == version
    assert fleet.call("/v1/models", headers=fleet.headers(key["key"])).status == 401
    fleet.wait_idle()


def is_promoted(standby):
    with contextlib.suppress(RedisError):  # Sentinel closes its clients' connections.
        return standby.info("replication")["role"] == "master"


def test_sharing_comes_back_after_sentinel_fails_over(
    tiny_model, flags, traffic, wait_sharing, tmp_path
):
    first, port = free_port(), free_port()
    (config := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass word\n"
        f"sentinel monitor cache 127.0.0.1 {first} 1\n"
        "sentinel auth-pass cache word\nsentinel down-after-milliseconds cache 500\n"
    )
    with Fleet() as fleet:
        primary = fleet.enter_context(private_redis(first, "word", "repl-diskless-sync-delay 0\n"))
        follows = f"replicaof 127.0.0.1 {first}\nmasterauth word\n"
        standby = fleet.enter_context(
            Redis.from_url(fleet.enter_context(private_redis(0, "word", follows)).url)
        )
        wait_until(lambda: standby.info("replication")["master_link_status"] == "up")
        command = [redis_program(), str(config), "--sentinel"]
        sentinel = fleet.enter_context(child_process(command, stdout=subprocess.DEVNULL))
        url = f"redis+sentinel://:word@127.0.0.1:{free_port()},127.0.0.1:{port}/cache"
        fleet.start_router(redis=PrivateRedis(url, sentinel))
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags)
        fleet.wait_ready("ab")
        with traffic.flowing(fleet):
            wait_sharing(fleet)
            primary.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: is_promoted(standby))
        wait_sharing(fleet, seconds=RECOVERY_SECONDS)
        fleet.wait_idle()
