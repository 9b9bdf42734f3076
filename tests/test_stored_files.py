"""Remembered digests, the state directory, and tenants in the configuration file."""

import os
import shutil
from pathlib import Path

import pytest

from kvmesh.tenants import read_tenants
from kvstore import file_digests
from kvstore.adapters import AdapterStore, adapter_version
from kvstore.errors import KVMeshError
from router.control.record import Adapter, key_digest
from router.control.state import StateDirectory

STATE_FORMAT_1 = Path(__file__).with_name("state-format-1")


def test_a_digest_is_remembered_until_its_file_is_touched(tmp_path, monkeypatch):
    reads, digest_files = [], file_digests.digest_files
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_SETTLED_NS", -(10**9))
    monkeypatch.setattr(file_digests, "digest_files", lambda p: reads.append(p) or digest_files(p))
    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    first, before = file_digests.remembered_digest([weights]), weights.stat()
    assert (file_digests.remembered_digest([weights]), len(reads)) == (first, 1)

    (memo,) = (tmp_path / "cache").glob("kvmesh/*/*")
    memo.write_bytes(bytes(64))
    assert (file_digests.remembered_digest([weights]), len(reads)) == (first, 2)

    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"other")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests.remembered_digest([weights]) != first


def test_a_file_written_just_now_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_SETTLED_NS", 3600 * 10**9)
    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    file_digests.remembered_digest([weights])
    assert not (tmp_path / "cache").exists()


def test_a_state_directory_of_format_1_opens_whole(tmp_path):
    state = StateDirectory(shutil.copytree(STATE_FORMAT_1, tmp_path / "state"))
    record, (version,) = state.read(), AdapterStore(state.path / "adapters").versions()
    state.close()
    assert record.keys() == {key_digest(b"added"): "initech", key_digest(b"listed"): "acme"}
    assert record.adapters == {"sql": Adapter("model", version, None, ["acme"])}
    assert adapter_version(state.adapters.path(version)) == version
    assert (record.scope("acme").fleet_epoch, record.scope("acme").tenant_epoch) == (7, 2)


@pytest.mark.parametrize(("content", "advice"), [('{"format": 2}', "upgrade"), ("{", "restore")])
def test_a_record_that_cannot_be_read_is_left_alone(tmp_path, content, advice):
    (tmp_path / "control.json").write_text(content)
    state = StateDirectory(tmp_path)
    with pytest.raises(KVMeshError, match=advice):
        state.read()
    state.close()
    assert (tmp_path / "control.json").read_text() == content


def test_a_key_may_be_given_in_any_of_three_ways(monkeypatch):
    monkeypatch.setenv("KEYS", " three, four\n")
    table = {"api-keys": " one ", "api_key_digests": [key_digest(b"two").upper()]}
    (tenant,) = read_tenants({"acme": table | {"api_keys_env": "KEYS"}}, "").values()
    assert set(tenant.key_digests) == {key_digest(k) for k in (b"one", b"two", b"three", b"four")}


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"acme": {"api_key": "k"}}, "Did you mean 'api_keys'"),
        ({"acme": {"api_keys": [""]}}, "empty"),
        ({"acme": {"api_keys": [7]}}, "api_keys"),
        ({"acme": {"api_keys_env": "NOT_SET_ANYWHERE"}}, "NOT_SET_ANYWHERE"),
        ({"acme": {"quota": "lots"}}, "quota must be a size"),
        ({"acme": {"api_keys": "k"}, "globex": {"api_keys": "k"}}, "same key"),
        ({"acme": {"api_keys": "admin"}}, "KVMESH_ADMIN_KEY"),
        ({"open": {}}, "reserved"),
        ({"api_keys": ["k"]}, r"\[tenants.NAME\]"),
    ],
)
def test_a_bad_tenant_is_named(tables, cause):
    with pytest.raises(KVMeshError, match=cause):
        read_tenants(tables, "admin")
