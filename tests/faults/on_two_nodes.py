"""Fleets on a Ray cluster of two hosts. test_cluster.py runs these, in order, in a namespace."""

import ipaddress
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
from redis import Redis

from kvmesh.private_redis import private_redis
from testbed.fleets import Fleet, alive, run_kvmesh, wait_until
from testbed.hosts import HERE, Switch
from testbed.namespaces import needs

HEAD, OTHER = "192.0.2.2", "192.0.2.3"
RAY, MODEL, REPLICAS = f"{HEAD}:6380", "tests/tiny", ["replica-0", "replica-1"]
TOKEN, SECRET = "the-token-of-ray", "the-secret-of-the-fleet"


def hub_cache_with(model, folder):
    entry, revision = folder / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(model, entry / "snapshots" / revision)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(revision)
    return str(folder)


@pytest.fixture(scope="module")
def hosts():
    with Switch() as switch:
        yield {address: switch.add_host(address) for address in (HEAD, OTHER)}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def start_node(hosts, tiny_model, traces, tmp_path_factory):
    """Each has the model at a path of its own."""

    def start(nodes, host):
        folder = tmp_path_factory.mktemp("node")
        role = ["--head", "--host", "auto"] if host == HEAD else ["--ray", RAY]
        own = {"HF_HUB_CACHE": hub_cache_with(tiny_model, folder), "HF_HUB_OFFLINE": "1"}
        trace = ["strace", "-Dfs0", "--seccomp-bpf", "-e", "connect", "-o", traces / folder.name]
        with (log := folder / "log").open("w") as output:
            node = nodes.start(
                host,
                *("node", *role, "--", "--num-cpus", 1),
                prefix=[*hosts[host], *(trace if shutil.which("strace") else ())],
                env=nodes.environment | own,
                stderr=output,
            )
        wait_until(lambda: log.read_text() or node.poll() is not None, 120)
        assert f"The node at {host} is up" in log.read_text()
        return folder

    return start


@pytest.fixture(scope="module")
def nodes(start_node):
    """A lost one is noticed in seconds."""
    quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
    with Fleet(RAY_AUTH_TOKEN=TOKEN, **quick) as nodes:
        start_node(nodes, HEAD)
        start_node(nodes, OTHER)
        yield nodes


@pytest.fixture(scope="module")
def environment(nodes, tmp_path_factory):
    """A driver's: it has no copy of the model."""
    with private_redis(settings=f"bind 127.0.0.1 {HERE}\n") as redis:
        yield {
            "KVMESH_REDIS": redis.url.replace("127.0.0.1", HERE),
            "RAY_AUTH_TOKEN": TOKEN,
            "UCX_TLS": "tcp",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("empty")),
        }


@pytest.fixture(scope="module")
def fleet(environment, flags):
    """Its driver is on a host with no Ray node."""
    with Fleet(**environment, KVMESH_CLUSTER_SECRET=SECRET) as fleet:
        yield fleet.serve(MODEL, "--ray", RAY, *flags)


def hosts_of(fleet):
    return {name: urlsplit(replica["url"]).hostname for name, replica in fleet.replicas().items()}


def actors_on(nodes):
    processes = [process for host in (HEAD, OTHER) for process in nodes.process_tree(host)]
    return {p for p in alive(processes) if p.name().startswith("ray::Replica")}


def test_replicas_spread_over_the_nodes_and_share_by_tcp(fleet, nodes, wait_sharing):
    assert sorted(hosts_of(fleet).values()) == [HEAD, OTHER]
    wait_sharing(fleet, *REPLICAS)
    wait_sharing(fleet, *reversed(REPLICAS))
    assert [replica["transports"] for replica in fleet.replicas().values()] == [{"tcp": 1}] * 2
    started = [*fleet.process_tree("serve"), *nodes.process_tree(HEAD), *nodes.process_tree(OTHER)]
    commands = " ".join(part for process in alive(started) for part in process.cmdline())
    assert not [secret for secret in (TOKEN, SECRET, "redis://") if secret in commands]


def test_the_doctor_shows_the_speed_between_the_hosts(fleet):
    assert "2 by tcp, measured at" in fleet.command("doctor")


def test_a_wrong_token_is_refused_in_one_line(fleet):
    wrong = fleet.environment | {"RAY_AUTH_TOKEN": "another"}
    ended = run_kvmesh("serve", MODEL, "--ray", RAY, "--port", 0, "--fleet", "x", env=wrong)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "set RAY_AUTH_TOKEN" in ended.stderr.splitlines()[-1]


def test_a_worker_finds_its_own_address_and_joins_with_no_fleet_name(
    fleet, hosts, tiny_model, flags, wait_sharing
):
    worker = fleet.start_worker("own", tiny_model, *flags, "--host", "0.0.0.0", prefix=hosts[OTHER])
    fleet.wait_ready([*REPLICAS, "own"])
    assert hosts_of(fleet)["own"] == OTHER
    wait_sharing(fleet, "replica-0", "own")
    worker.terminate()
    wait_until(lambda: "own" not in fleet.replicas())


def test_a_second_fleet_keeps_apart_and_leaves_no_actor_when_killed(
    fleet, nodes, hosts, environment, flags, traffic, tmp_path
):
    (config := tmp_path / "kvmesh.toml").write_text('[tenants.acme]\napi_keys = ["acme"]')
    first, first_actors = fleet.replicas(), actors_on(nodes)
    with Fleet(**environment, KVMESH_ADMIN_KEY="admin") as second:
        second.url = f"http://{HEAD}:{second.port}"
        own = ["--host", "0.0.0.0", "--config", config, "--threads", 1]
        second.serve(MODEL, "--ray", RAY, *flags, *own, replicas=1, prefix=hosts[HEAD])
        traffic.ask(fleet, number=0)
        assert traffic.ask(second, number=0, key="acme").cached == 0
        assert [(r["incarnation"], r["peers"]) for r in fleet.replicas().values()] == [
            (replica["incarnation"], 1) for replica in first.values()
        ]
        with Redis.from_url(environment["KVMESH_REDIS"]) as redis:
            (key,) = redis.keys("kvmesh:control:*")
            assert json.loads(redis.get(key).partition(b"\n")[2])["controller_url"] == second.url
        refusal = second.command("scale", 3, status=1)
        assert "still has 1 replica(s). No Ray node has 1 free core(s)" in refusal
        assert list(second.replicas()) == ["replica-0"]
        wait_until(lambda: len(actors_on(nodes) - first_actors) == 1)
        second.processes["serve"].kill()
        wait_until(lambda: actors_on(nodes) == first_actors, 60)
    traffic.ask(fleet)


def test_a_lost_nodes_replica_starts_on_the_other(fleet, nodes, traffic, wait_sharing):
    on_it = nodes.process_tree(OTHER)
    with traffic.flowing(fleet):
        nodes.processes[OTHER].kill()
        wait_until(lambda: not alive(on_it), 15)
        wait_until(lambda: hosts_of(fleet) == dict.fromkeys(REPLICAS, HEAD), 180)
        fleet.wait_ready(REPLICAS)
    wait_sharing(fleet, *REPLICAS)
    wait_sharing(fleet, *reversed(REPLICAS))


def test_scaling_uses_a_new_node_whose_replica_drains_on_sigterm(fleet, nodes, start_node, traffic):
    cache = start_node(nodes, OTHER)
    next(cache.rglob("main")).write_text("1" * 40)  # The hub has moved on, and the fleet must not.
    fleet.command("scale", 3)
    assert hosts_of(fleet)["replica-2"] == OTHER
    traffic.ask(fleet, "replica-2")
    with ThreadPoolExecutor(1) as client:
        running = client.submit(fleet.complete, "hi", "replica-2", max_tokens=300)
        wait_until(lambda: fleet.replicas()["replica-2"]["decoding"])
        nodes.processes[OTHER].terminate()
    assert (len(running.result().tokens), nodes.processes[OTHER].wait(60)) == (300, 0)


def test_a_nodes_replicas_can_be_drained_from_outside(fleet, hosts):
    actors = [psutil.Process(fleet.replicas()[name]["pid"]) for name in REPLICAS]
    with ThreadPoolExecutor(1) as client:
        running = client.submit(fleet.complete, "hi", "replica-0", max_tokens=600)
        wait_until(lambda: fleet.replicas()["replica-0"]["decoding"])
        assert fleet.start("drain", "node", "--drain", prefix=hosts[HEAD]).wait(60) == 0
        assert alive(actors) == []
    assert len(running.result().tokens) == 600


def test_a_stopped_fleet_leaves_the_cluster_running_and_empty(fleet, nodes):
    started = fleet.process_tree("serve")
    fleet.processes["serve"].terminate()
    assert (fleet.processes["serve"].wait(90), alive(started)) == (0, [])
    wait_until(lambda: not [p for p in alive(nodes.process_tree(HEAD)) if "Replica" in p.name()])
    assert nodes.processes[HEAD].poll() is None


@needs("strace")
def test_the_nodes_contacted_nobody_else(nodes, traces):
    calls = "".join(trace.read_text() for trace in traces.iterdir())
    found = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert {a for a in found if not ipaddress.ip_address(a).is_loopback} == {HERE, HEAD, OTHER}


def test_with_no_fleet_at_the_default_url_the_doctor_examines_the_machine(hosts):
    report = json.loads(run_kvmesh("doctor", "--json").stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert (report["ok"], report["fleet"]) == (True, None)
    assert found.keys() == {"redis", "gpu", "memory", "transport"}
    assert "by shared memory, at" in found["transport"]["found"]
