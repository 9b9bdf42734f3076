from pathlib import Path

import pytest

from testbed.namespaces import isolated


@pytest.mark.timeout(900)
@isolated
def test_fleets_on_two_ray_nodes(pytestconfig):
    """Those tests share their hosts, and so one namespace."""
    tests = str(Path(__file__).with_name("on_two_nodes.py"))
    assert pytest.main(["-qx", f"--engine={pytestconfig.getoption('engine')}", tests]) == 0
