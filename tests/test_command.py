import os
import socket

import pytest

from kvmesh import options
from kvmesh.cli import parser
from kvstore.errors import KVMeshError
from kvstore.network import free_port
from testbed.fleets import run_kvmesh
from testbed.models import save_random_model


def one_line(*arguments, **environment):
    result = run_kvmesh(*arguments, env=os.environ | environment)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def resolve(*arguments):
    return options.resolve(parser().parse_args(["serve", "model", *map(str, arguments)]))


def test_a_taken_port_says_what_to_do():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken" in one_line("serve", "model", "--port", port)


def test_a_missing_model_says_what_to_do(tmp_path):
    assert "check the name" in one_line("serve", "no/such", "--port", 0, HF_HUB_OFFLINE="1")
    assert "config.json" in one_line("serve", tmp_path, "--port", 0)


def test_a_missing_redis_says_what_to_do():
    assert "apt-get install redis-server" in one_line("serve", "model", "--port", 0, PATH="/none")
    assert "--redis" in one_line("router")
    assert "does not answer" in one_line(
        "serve", "m", "--port", 0, "--redis", "redis://127.0.0.1:9"
    )


def test_a_replicas_refusal_reaches_the_user(tmp_path):
    folder = save_random_model(tmp_path, "mistral", sliding_window=32, num_hidden_layers=1)
    result = run_kvmesh("serve", folder, "--port", 0, "--engine", "transformers")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "sliding-window" in result.stderr.splitlines()[-1]


def test_status_with_no_router_says_so():
    assert "No kvmesh router answers" in one_line("status", "--url", "127.0.0.1:9")


def test_nothing_listens_off_loopback_without_credentials():
    redis = ["--redis", "redis://127.0.0.1:9"]
    assert "will not listen" in one_line("router", *redis, "--host", "0.0.0.0")
    assert "KVMESH_CLUSTER_SECRET" in one_line("worker", "m", *redis, "--host", "192.0.2.1")


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    file = tmp_path / "kvmesh.toml"
    file.write_bytes(b'\xef\xbb\xbfport = 1\r\n\r\nreplicas = 1\r\nhost-cache = " 4 GB "\r\n')
    monkeypatch.setenv("KVMESH_PORT", "2")
    monkeypatch.setenv("KVMESH_REPLICAS", "2")
    settings = resolve("--config", file, "--port", 3, "--device-cache", "1.5GiB")
    assert (settings.port, settings.replicas) == (3, 2)
    assert (settings.host_cache, settings.device_cache) == (4 * 10**9, 3 << 29)


def test_a_bad_setting_is_named(tmp_path):
    (file := tmp_path / "kvmesh.toml").write_text("replica = 2")
    with pytest.raises(KVMeshError, match="unknown setting 'replica'. Did you mean 'replicas'"):  # noqa: RUF043
        resolve("--config", file)
    with pytest.raises(KVMeshError, match="--replicas must be a whole number from 1"):
        resolve("--replicas", 0)


def test_a_ray_that_cannot_be_joined_says_what_to_do():
    assert "HOST:PORT" in one_line("node", "--ray", "ray://head:10001")
    assert "No Ray head listens" in one_line("node", "--ray", f"127.0.0.1:{free_port()}")
    assert "--head" in one_line("node")


def test_a_ray_head_needs_a_token(tmp_path):
    nothing = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": ""}
    assert "Set RAY_AUTH_TOKEN" in one_line("node", "--head", **nothing)


def test_scale_wants_a_count():
    assert "N must be a whole number from 1" in one_line("scale", "none")
