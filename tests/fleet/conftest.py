import itertools

import pytest

from testbed.fleets import Fleet
from testbed.models import random_prompt

_seeds = itertools.count()


@pytest.fixture
def new_prompt():
    """Makes prompts that no other test has sent."""
    return lambda length=514: random_prompt(length, next(_seeds))


TENANTS = """
[tenants.acme]
api_keys = ["acme-key"]

[tenants.globex]
api_keys_env = "GLOBEX_KEYS"

[tenants.shop]
api_keys = ["shop-key"]
share_group = "retail"

[tenants.mall]
api_keys = ["mall-key"]
share_group = "retail"

[tenants.small]
api_keys = ["small-key"]
quota = "2 MiB"
"""


@pytest.fixture(scope="session")
def engine_flags(pytestconfig):
    engine = ["--engine", pytestconfig.getoption("engine"), "--dtype", "float32"]
    return [*engine, "--host-cache", "64MiB", "--enable-lora", "--max-lora-rank", 16]


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    """Two adapters' folders, each with PEFT's own generation under it."""
    from testbed.adapters import adapted_reference, save_random_adapter

    folders = [save_random_adapter(tiny_model, tmp_path_factory.mktemp("lora"), n) for n in (1, 2)]
    return [(folder, adapted_reference(tiny_model, folder)) for folder in folders]


@pytest.fixture(scope="session")
def tenant_fleet(tiny_model, engine_flags, tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "kvmesh.toml").write_text(TENANTS)
    with Fleet(KVMESH_ADMIN_KEY="admin-key", GLOBEX_KEYS="spare-key, globex-key") as fleet:
        fleet.logs = logs = tmp_path_factory.mktemp("logs")
        fleet.start_router(
            "--config", config, "--record-blocks", "--request-log", logs / "requests"
        )
        flags = [*engine_flags, "--audit-log", logs / "audit"]
        for name in "ab":
            # Workers share no folder with the router or with each other.
            own = {"TMPDIR": str(tmp_path_factory.mktemp(name)), "XDG_STATE_HOME": "/nonexistent"}
            fleet.start_worker(name, tiny_model, *flags, env=fleet.environment | own)
        fleet.wait_ready("ab")
        yield fleet
        fleet.wait_idle()
