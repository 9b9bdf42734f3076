"""Runs docker-compose.yml's own commands and environment as local processes.

Each service gets a network namespace, a host name and its volumes, on one bridge. The images are
not used: this machine's programs stand in for theirs. Call it as root of private network and mount
namespaces.
"""

import contextlib
import ipaddress
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from kvstore.children import child_process
from testbed.fleets import START_SECONDS, wait_until

ROOT = Path(__file__).parent.parent
NETWORK = ipaddress.ip_network("192.0.2.0/24")
# What an image would set, and what lets these processes find this checkout.
_INHERITED = ("PYTHONPATH", "OMP_NUM_THREADS", "TMPDIR")


def make_secrets(folder):
    subprocess.run(["sh", ROOT / "deploy/make-secrets.sh"], cwd=folder, check=True)
    return dict(line.split("=") for line in (folder / ".env").read_text().splitlines())


def resolve(variables, *flags):
    """The services, as Compose itself understands them."""
    command = ["docker-compose", "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"]} | variables
    text = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return json.loads(text.replace("$$", "$"))["services"]


def _shell(line):
    subprocess.run(["sh", "-ec", line], check=True)


class Containers(contextlib.ExitStack):
    def __init__(self, services, folder):
        super().__init__()
        self.services, self._folder, self.processes = services, folder, {}
        self._hosts = {
            f"{name}-{number}" if number else name: name
            for name, service in services.items()
            for number in range(service.get("deploy", {}).get("replicas", 1))
        }
        gateway, *free = NETWORK.hosts()
        self.addresses = dict(zip(self._hosts, free, strict=False))
        self._prefixes = {}
        lines = [f"{address} {host}\n" for host, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        _shell(
            f"ip link set lo up; ip link add bridge0 up type bridge; "
            f"ip address add {gateway}/24 dev bridge0; mount --bind {folder}/hosts /etc/hosts"
        )

    def up(self, name):
        """Start a service after those that it depends on, and wait for its health check."""
        service = self.services[name]
        for other in service.get("depends_on", {}).keys() & self.services.keys():
            self.up(other)
        hosts = [h for h, of in self._hosts.items() if of == name and h not in self.processes]
        for host in hosts:
            self._create(host, service)
            command = child_process([*self._prefixes[host], *service["command"]], 60)
            self.processes[host] = self.enter_context(command)
        for host in hosts if "healthcheck" in service else ():
            wait_until(lambda host=host: self._is_healthy(host, service), START_SECONDS)

    def _create(self, host, service):
        holding = ["unshare", "--net", "--mount", "--uts", "sleep", "infinity"]
        pid = self.enter_context(child_process(holding)).pid
        wait_until(lambda: psutil.Process(pid).name() == "sleep")
        _shell(f"ip link add to{pid} up master bridge0 type veth peer name eth0 netns {pid}")
        enter = ["nsenter", "--net", "--mount", "--uts", "--target", str(pid)]
        steps = [
            f"hostname {host}",
            f"ip link set lo up; ip address add {self.addresses[host]}/24 dev eth0",
            "ip link set eth0 up; mount -t sysfs sysfs /sys",
            *(f"mount -t tmpfs tmpfs {folder}" for folder in ("/run", "/var/lib", "/var/cache")),
            "mkdir /var/lib/kvmesh /var/cache/huggingface",
        ]
        for volume in service.get("volumes", ()):
            source, target = volume["source"], volume["target"]
            if volume["type"] == "volume":
                (source := self._folder / source).mkdir(exist_ok=True)
            else:
                steps.append(f"touch {target}")
            steps.append(shlex.join(["mount", "--bind", str(source), target]))
        _shell(shlex.join([*enter, "sh", "-ec", "; ".join(steps)]))
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": "/var/lib/kvmesh",
            "HF_HOME": "/var/cache/huggingface",
            "HOSTNAME": host,
            **service.get("environment", {}),
        }
        self._prefixes[host] = [*enter, "env", "-i", *map("=".join, environment.items())]

    def _is_healthy(self, host, service):
        assert self.processes[host].poll() is None, f"{host} has exited"
        kind, *test = service["healthcheck"]["test"]
        command = [*self._prefixes[host], *(["sh", "-c"] if kind == "CMD-SHELL" else []), *test]
        return not subprocess.run(command, capture_output=True).returncode
