"""`ray start` as a program that lasts as long as its raylet: READY_FILE HOST RAY_ARGUMENTS..."""

import contextlib
import signal
import sys
from pathlib import Path

import psutil

REPLICA_DRAIN_SECONDS, RAYLET_STOP_SECONDS = 30, 8
REFUSED_STATUS = 77


def main() -> None:
    ready, host, *arguments = sys.argv[1:]
    _ray_start(host, arguments)
    (raylet,) = [child for child in psutil.Process().children() if child.name() == "raylet"]
    signal.signal(signal.SIGTERM, lambda *_: _leave(raylet))
    Path(ready).write_text(f"{raylet.pid}\n")
    raylet.wait()
    sys.exit(1)


def _ray_start(host: str, arguments: list[str]) -> None:
    from ray._private import ray_constants, services
    from ray.exceptions import AuthenticationError
    from ray.scripts import scripts

    # Ray's one switch against finding this host by way of a public address also forbids a second
    # node. It stays off for Ray's other processes, and this one is told the answer.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address=None: host
    # No flag leaves out the Ray Client server, which would take a fixed port.
    scripts.get_ray_client_dependency_error = lambda: "not wanted"
    try:
        scripts.start.main([f"--node-ip-address={host}", *arguments], standalone_mode=False)
    except AuthenticationError:
        sys.exit(REFUSED_STATUS)
    except Exception as error:  # noqa: BLE001  Ray raises plain Exceptions.
        sys.exit(" ".join(str(error).split()) or repr(error))


def drain_replicas(raylets: list[psutil.Process]) -> int:
    """Gives how many there were. Ray starts each again unless its node then ends."""
    replicas = []
    for worker in (child for raylet in raylets for child in raylet.children()):
        with contextlib.suppress(psutil.Error):
            if "".join(worker.cmdline()).startswith("ray::ReplicaActor"):
                worker.terminate()
                replicas.append(worker)
    psutil.wait_procs(replicas, REPLICA_DRAIN_SECONDS)
    return len(replicas)


def _leave(raylet: psutil.Process) -> None:
    """The raylet tells the head as it ends, which would else wait for it."""
    drain_replicas([raylet])
    raylet.terminate()
    psutil.wait_procs([raylet], RAYLET_STOP_SECONDS)
    sys.exit(0)


if __name__ == "__main__":
    main()
