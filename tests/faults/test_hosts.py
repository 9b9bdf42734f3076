"""Two hosts with different clocks, in network namespaces that the test makes, are partitioned."""

import os
import signal
import subprocess
import time

from kvmesh.private_redis import private_redis
from kvstore.children import child_process
from testbed.faults import with_faults
from testbed.fleets import Fleet, wait_until
from testbed.namespaces import isolated

HERE, THERE = "192.0.2.1", "192.0.2.2"
# A process cannot have a wall clock of its own. gRPC's Python must agree with its core's.
A_DAY_BEHIND = """
import sys, time
_time = time.time
time.time = lambda: _time() - 86400 * ("grpc" not in sys._getframe(1).f_code.co_filename)
"""
A_DAY_AHEAD = ["unshare", "-T", "--monotonic", "86400", "--fork", "--kill-child"]
# UCX finds network devices in /sys, which shows the namespace that mounted it.
OWN_SYS = ["unshare", "-m", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "-"]


def run(*command):
    subprocess.run([part for words in command for part in words.split()], check=True)


@isolated
def test_a_partition_between_hosts_whose_clocks_differ(
    tiny_model, flags, traffic, wait_sharing, tmp_path
):
    with Fleet(UCX_TLS="tcp", KVMESH_CLUSTER_SECRET="secret", HF_HUB_OFFLINE="1") as fleet:
        holder = fleet.enter_context(child_process(["unshare", "-n", "sleep", "infinity"]))
        wait_until(
            lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        )
        there = f"nsenter -n -t {holder.pid}"
        run(f"ip link add wire type veth peer name wire netns {holder.pid}")
        for host, address in (("env", HERE), (there, THERE)):
            run(host, f"ip address add {address}/24 dev wire")
            run(host, "ip link set wire up")
            run(host, "ip link set lo up")
        redis = fleet.enter_context(private_redis(settings=f"bind 127.0.0.1 {HERE}\n"))
        fleet.start_router(redis=redis._replace(url=redis.url.replace("127.0.0.1", HERE)))
        fleet.start_worker("a", tiny_model, *flags, "--host", HERE, prefix=OWN_SYS)
        fleet.start_worker(
            "b",
            tiny_model,
            *flags,
            "--host",
            THERE,
            prefix=[*there.split(), *OWN_SYS, *A_DAY_AHEAD],
            env=with_faults(fleet.environment, tmp_path / "site", A_DAY_BEHIND),
        )
        fleet.wait_ready("ab")
        body = {"model": "tiny", "prompt": "hi", "max_tokens": 1}
        created = fleet.call("/v1/completions", body, {"x-kvmesh-replica": "b"}).body["created"]
        assert time.time() - created > 86000
        wait_sharing(fleet)
        wait_sharing(fleet, "b", "a")
        with traffic.flowing(fleet):
            # Frames for a wrong hardware address vanish with no error, as in a real partition.
            for host, other in (("env", THERE), (there, HERE)):
                run(host, f"ip neighbour replace {other} lladdr 02:00:00:00:00:99 dev wire")
            wait_until(lambda: not fleet.replicas().get("b", {}).get("ready"))
            goal = traffic.answered + 10
            wait_until(lambda: traffic.answered > goal)
            for host, other in (("env", THERE), (there, HERE)):
                run(host, f"ip neighbour delete {other} dev wire")
            fleet.wait_ready("ab")
        wait_sharing(fleet)
        wait_sharing(fleet, "b", "a")
        fleet.wait_idle()
        fleet.signal("b", signal.SIGTERM)  # unshare does not pass it on.
