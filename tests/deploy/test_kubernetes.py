"""The manifests, as a real API server judges them. No pod runs."""

import contextlib
import json
import subprocess

import yaml

from kvmesh.cli import parser
from kvmesh.options import OPTIONS
from kvstore.children import child_process
from testbed.compose import ROOT, make_secrets
from testbed.fleets import wait_until
from testbed.namespaces import isolated, needs

pytestmark = needs("kubectl")


def objects_of(overlay):
    """A RayCluster comes as its pods' templates, since only KubeRay's operator knows its kind."""
    text = subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes" / overlay])
    for found in yaml.safe_load_all(text):
        if found["kind"] != "RayCluster":
            yield found
            continue
        groups = [found["spec"]["headGroupSpec"], *found["spec"]["workerGroupSpecs"]]
        for number, group in enumerate(groups):
            named = {
                "apiVersion": "v1",
                "kind": "PodTemplate",
                "metadata": {"name": f"ray{number}"},
            }
            yield named | {"template": group["template"]}


@contextlib.contextmanager
def api_server(folder):
    """Gives the kubectl command that reaches it."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    key, tokens = folder / "key.pem", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    tokens.write_text("token,test,1,system:masters\n")
    flags = {
        "etcd-servers": "http://localhost:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": "192.0.2.1",
        "service-cluster-ip-range": "198.51.100.0/24",
        "cert-dir": folder,
        "token-auth-file": tokens,
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    server = ["kube-apiserver", *(f"--{flag}={value}" for flag, value in flags.items())]
    kubectl = ["kubectl", "--server=https://127.0.0.1:6443", "--token=token"]
    kubectl += ["--insecure-skip-tls-verify", f"--cache-dir={folder}/cache"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        child_process(["etcd", f"--data-dir={folder}/etcd"], 1, **quiet),
        child_process(server, 1, **quiet),
    ):
        asking = [*kubectl, "get", "namespace", "default"]
        wait_until(lambda: not subprocess.run(asking, **quiet).returncode, 120)
        yield kubectl


@needs("kube-apiserver", "etcd", "openssl")
@isolated
def test_an_api_server_accepts_every_object(tmp_path):
    def accepts(*objects):
        command = [*kubectl, "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return not subprocess.run(command, input=listed, text=True).returncode

    with api_server(tmp_path) as kubectl:
        assert accepts(*objects_of("plain"))
        assert accepts(*(objects := list(objects_of("ray"))))
        assert not accepts(objects[-1] | {"misspelt": 1})


def test_pods_use_commands_settings_and_secrets_that_exist(tmp_path):
    secrets = {*make_secrets(tmp_path), "HF_TOKEN"}
    settings = {f"KVMESH_{name.upper()}" for name in (*OPTIONS, "config")}
    commands = set()
    for found in (*objects_of("plain"), *objects_of("ray")):
        template = found.get("template") or found.get("spec", {}).get("template")
        for container in template["spec"]["containers"] if template else ():
            assert template["metadata"]["labels"]["app.kubernetes.io/part-of"] == "kvmesh"
            assert {"livenessProbe", "readinessProbe"} <= container.keys()
            program, *arguments = container.get("command", ["ray"])
            if program == "kvmesh":
                parser().parse_args(arguments)
                commands.add(arguments[0])
            known = set(secrets) if "envFrom" in container else set()
            for variable in container["env"]:
                assert variable["name"] in settings or not variable["name"].startswith("KVMESH_")
                if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                    assert secret["key"] in secrets
                assert "$(" not in variable.get("value", "") or "REDIS_PASSWORD" in known
                known.add(variable["name"])
    assert commands == {"router", "worker", "serve"}
