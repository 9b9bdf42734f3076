import ipaddress
import os
import re
import shutil
import subprocess
import uuid

import pytest

from testbed.fleets import KVMESH, processes_marked

OFFLINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def test_the_demo_measures_contacts_nobody_and_leaves_nothing(tiny_model, tmp_path):
    if not shutil.which("strace") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("needs strace, iproute2 and network namespaces")
    marker, calls = uuid.uuid4().hex, tmp_path / "calls"
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-s0"]
    environment = {"MARKER": marker, "KVMESH_HOST_CACHE": "256MiB", "KVMESH_ENGINE": "transformers"}
    demo = subprocess.run(
        [*OFFLINE, *trace, "-o", calls, *KVMESH, "demo", tiny_model],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "Sending: cold" in demo.stderr
    rows = {cells[0]: cells[3:5] for line in demo.stdout.splitlines() if (cells := _cells(line))}
    assert rows["cold"] == rows["timestamp in front"] == ["0", "-"]
    reused, origin = rows["again, same replica"]
    assert (int(reused) > 2000, origin) == (True, "its own cache")
    assert rows["again, other replica"] == [reused, "peer replica-0"]
    assert (
        rows["another tenant"] == rows["under an adapter"] == rows["adapter updated"] == ["0", "-"]
    )
    assert rows["adapter rolled back"] == [reused, "its own cache"]
    assert processes_marked(marker) == []
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls.read_text())
    assert addresses
    assert {a for a in addresses if not ipaddress.ip_address(a).is_loopback} == set()


def _cells(line):
    return re.split(r"\s{2,}", line)
