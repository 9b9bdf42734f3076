"""Hosts on one switch, as network namespaces inside a namespace that reaches nothing else."""

import contextlib
import os
import subprocess

from kvstore.children import child_process
from testbed.fleets import wait_until

HERE = "192.0.2.1"
# UCX finds network devices in /sys, which shows the namespace that mounted it.
_OWN_SYS = ["unshare", "-m", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "-"]


class Switch(contextlib.ExitStack):
    """This process is the host at HERE."""

    def __init__(self):
        super().__init__()
        devices = subprocess.check_output(["ip", "-brief", "link"], text=True)
        assert "UP" not in devices, "use testbed.namespaces.isolated"
        _ip("link add switch type bridge")
        _plug_in(HERE, "switch")

    def add_host(self, address):
        """Gives the prefix that runs a command there."""
        holder = self.enter_context(child_process(["unshare", "-n", "sleep", "infinity"])).pid
        wait_until(
            lambda: os.readlink(f"/proc/{holder}/ns/net") != os.readlink("/proc/self/ns/net")
        )
        there = ["nsenter", "-n", "-t", str(holder)]
        _ip(f"link add to{holder} type veth peer name wire netns {holder}")
        _ip(f"link set to{holder} master switch up")
        _plug_in(address, "wire", there)
        return [*there, *_OWN_SYS]


def _plug_in(address, device, there=()):
    for command in (f"address add {address}/24 dev {device}", f"link set {device} up"):
        _ip(command, there)
    _ip("link set lo up", there)


def _ip(command, there=()):
    subprocess.run([*there, "ip", *command.split()], check=True)
