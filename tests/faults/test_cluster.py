from pathlib import Path

import pytest

from testbed.hosts import run_isolated


@pytest.mark.timeout(900)
def test_fleets_on_two_ray_nodes(pytestconfig):
    engine = f"--engine={pytestconfig.getoption('engine')}"
    assert run_isolated(Path(__file__).with_name("on_two_nodes.py"), engine)
