"""Ray nodes on this machine: starting one that contacts nobody, and finding one that runs."""

import asyncio
import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import urlsplit

import psutil

from kvmesh.cluster.ray_start import RAYLET_STOP_SECONDS, REFUSED_STATUS, REPLICA_DRAIN_SECONDS
from kvstore.children import import_path, kept_process, socket_folder
from kvstore.errors import KVMeshError
from kvstore.network import address_toward, is_listening, is_loopback
from worker.actor import REAL_HOME_VARIABLE

NO_OUTSIDE_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would report that reporting is off. No client can open this URL.
    "RAY_USAGE_STATS_REPORT_URL": "off:",
    # Otherwise Ray finds this host's address by way of a public DNS server, and binds to it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
NO_RAY = "Ray is not installed: install it, or run `kvmesh worker` and `kvmesh router`."
REFUSED = (
    "Ray's head refuses this token: set RAY_AUTH_TOKEN to the cluster's, "
    "or RAY_AUTH_MODE=disabled if the cluster has none."
)
ONE_FLEETS_OWN = "kvmesh-serve"
"""The name of a node that ends with the `kvmesh serve` that started it."""
_SETTINGS = {
    # Replicas preallocate their tiers. Ray's monitor would take that for a leak.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray would run replicas at a niceness of 15, where any other busy process starves them.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_ARGUMENTS = [
    # The least that Ray allows. Nothing of kvmesh's goes through the object store.
    f"--object-store-memory={80 << 20}",
    # Free ports, so that nodes can share a machine.
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
]
_TOKEN_FILE = "~/.ray/auth_token"
_POLL_SECONDS = 0.05


class Raylet(NamedTuple):
    head: str
    """The address of the cluster's head."""
    host: str
    folder: str
    socket: str
    name: str
    is_head: bool

    @classmethod
    def of(cls, command: Sequence[str]) -> "Raylet":
        flags = dict(argument.partition("=")[::2] for argument in command)
        wanted = ("gcs-address", "node_ip_address", "temp_dir", "raylet_socket_name", "node-name")
        head, host, folder, path, name = (flags.get(f"--{flag}", "") for flag in wanted)
        return cls(head, host, folder, path, name, "--head" in flags)


class OwnNode:
    """A node that this process has started."""

    def __init__(self, process: "subprocess.Popen[bytes]", ready: Path, output: IO[bytes]) -> None:
        self._process, self._ready, self._output = process, ready, output

    async def started(self) -> Raylet:
        while self._process.poll() is None:
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                return Raylet.of(psutil.Process(int(self._ready.read_text())).cmdline())
            await asyncio.sleep(_POLL_SECONDS)
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        refused = self._process.returncode == REFUSED_STATUS
        raise KVMeshError(REFUSED if refused else f"Ray did not start: {last_words}")

    async def ended(self) -> None:
        while self._process.poll() is None:
            await asyncio.sleep(10 * _POLL_SECONDS)


def has_token() -> bool:
    named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    return bool(named) or os.path.exists(os.path.expanduser(_TOKEN_FILE))


def head_arguments(port: int) -> list[str]:
    return ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]


@contextlib.contextmanager
def own_node(host: str, arguments: Sequence[str], leaves: bool = True) -> Iterator[OwnNode]:
    """No process or file of it outlives this process. One that `leaves` stops in good order."""
    if not importlib.util.find_spec("ray"):
        raise KVMeshError(NO_RAY)
    folder = socket_folder()
    # With this file at home, Ray does not ask cloud metadata servers where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    ready = folder / "ready"
    program = [sys.executable, "-P", "-m", "kvmesh.cluster.ray_start", str(ready), host]
    with (
        tempfile.TemporaryFile() as output,
        kept_process(
            [*program, *_ARGUMENTS, f"--temp-dir={folder}", *arguments],
            [folder],
            REPLICA_DRAIN_SECONDS + RAYLET_STOP_SECONDS if leaves else 0,
            env=_environment(folder),
            cwd=folder,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        yield OwnNode(process, ready, output)


def _environment(home: Path) -> dict[str, str]:
    defaults = _SETTINGS | {REAL_HOME_VARIABLE: os.path.expanduser("~")}
    if os.path.exists(token := os.path.expanduser(_TOKEN_FILE)):
        defaults["RAY_AUTH_TOKEN_PATH"] = token
    path = import_path()  # Packages under the real home folder would not be found otherwise.
    return defaults | os.environ | NO_OUTSIDE_CONTACT | {"HOME": str(home), "PYTHONPATH": path}


def running_raylets() -> dict[psutil.Process, Raylet]:
    """The nodes here that fleets can share."""
    running = {
        process: Raylet.of(process.info["cmdline"] or ())
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "raylet"
    }
    # A container may see another's processes, and have other files or another network.
    return {
        process: raylet
        for process, raylet in running.items()
        if raylet.name != ONE_FLEETS_OWN and os.path.exists(raylet.socket)
        if _is_own(raylet.host) and _on_this_network(process.pid)
    }


def local_raylet(address: str) -> Raylet | None:
    """This machine's node of the cluster at `address`, or of its only cluster for "auto"."""
    found = list(running_raylets().values())
    if address != "auto":
        found = [raylet for raylet in found if _is_at(raylet.head, address)]
    elif len({raylet.head for raylet in found}) != 1:
        raise KVMeshError(
            "--ray auto needs a node of exactly one Ray cluster here: give the head's HOST:PORT."
        )
    return max(found, key=lambda raylet: raylet.is_head, default=None)


def reach_head(address: str) -> str:
    """This machine's own address on the way to the head, once that is known to listen."""
    host, port = _host_and_port(address)
    if not (is_listening(host, port) and (own := address_toward(host))):
        raise KVMeshError(f"No Ray head listens at {address}: start it, or check --ray.")
    return own


def _is_at(head: str, address: str) -> bool:
    (head_host, head_port), (host, port) = _host_and_port(head), _host_and_port(address)
    if is_loopback(host):
        return head_port == port and _is_own(head_host)
    return head_port == port and bool(_resolved(head_host) & _resolved(host))


def _is_own(host: str) -> bool:
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return is_loopback(host) or bool(own & _resolved(host))


def _on_this_network(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net")
    except OSError:  # Another user's, or a kernel that does not say.
        return True


def _resolved(host: str) -> set[object]:
    with contextlib.suppress(OSError, UnicodeError):
        return {address[0] for *_, address in socket.getaddrinfo(host, None)}
    return set()


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise KVMeshError(
        f"--ray must be the head's HOST:PORT, as for `ray start --address`, not {address[:200]!r}."
    )
