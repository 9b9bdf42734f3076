import subprocess

import psutil
import pytest

from testbed.compose import ROOT, Containers, make_secrets, resolve
from testbed.fleets import Fleet, wait_until
from testbed.models import random_prompt
from testbed.namespaces import isolated, needs

pytestmark = needs("docker-compose")


def test_every_profile_is_valid_and_has_health_checks_and_no_open_port(tmp_path):
    services = resolve(make_secrets(tmp_path), "--profile", "*")
    assert services["gpu-worker"]["build"]["args"]["BASE"].startswith("vllm/vllm-openai:")
    assert [name for name in services if "healthcheck" not in services[name]] == ["namespaces"]
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", ())} == {"127.0.0.1"}


def test_there_is_no_default_password_and_secrets_are_never_overwritten(tmp_path):
    secrets = make_secrets(tmp_path)
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    with pytest.raises(subprocess.CalledProcessError):
        make_secrets(tmp_path)
    for name in secrets.keys() - {"GRAFANA_PASSWORD"}:
        with pytest.raises(subprocess.CalledProcessError):
            resolve(secrets | {name: ""})


@needs("promtool")
def test_prometheus_accepts_its_configuration():
    config = ROOT / "deploy/prometheus/prometheus.yml"
    assert subprocess.run(["promtool", "check", "config", "--syntax-only", config]).returncode == 0


@needs("wget")
@isolated
def test_the_services_own_commands_make_a_fleet_that_shares(tiny_model, reference, tmp_path):
    secrets = make_secrets(tmp_path)
    services = resolve(secrets | {"MODEL": str(tiny_model)})
    services["router"]["environment"]["KVMESH_HOST_CACHE"] = "64MiB"
    with Containers(services, tmp_path) as containers, Fleet(str(tiny_model), **secrets) as fleet:
        containers.up("router")
        fleet.url = f"http://{containers.addresses['router']}:8000"
        wait_until(lambda: [replica["peers"] for replica in fleet.replicas().values()] == [1, 1])
        hosts = {replica["url"].split(":")[1][2:] for replica in fleet.replicas().values()}
        assert hosts == {str(containers.addresses[host]) for host in ("worker", "worker-1")}
        prompt, key = random_prompt(520, 0), secrets["KVMESH_API_KEY"]
        answers = [fleet.complete(prompt, name, key) for name in fleet.replicas()]
        assert [answer.record["peer_tokens"] for answer in answers] == [0, 512]
        assert answers[1].tokens == reference.generate(prompt, 8)[0]
        assert fleet.call("/v1/models").status == 401
        assert (tmp_path / "state/state/control.json").exists()
        commands = str([child.cmdline() for child in psutil.Process().children(recursive=True)])
        assert not any(secret in commands for secret in secrets.values())
        containers.processes["router"].terminate()
        assert containers.processes["router"].wait(60) == 0
