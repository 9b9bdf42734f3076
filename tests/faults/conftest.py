import pprint
import uuid

import pytest

from testbed.fleets import wait_until
from testbed.traffic import CheckedTraffic


@pytest.fixture(scope="session")
def traffic(reference):
    return CheckedTraffic(reference)


@pytest.fixture(scope="session")
def flags(pytestconfig):
    """The host tier holds four of the six documents, so slots are reused all the time."""
    engine = ["--engine", pytestconfig.getoption("engine"), "--dtype", "float32"]
    return [*engine, "--host-cache", "8MiB"]


@pytest.fixture
def wait_sharing(traffic):
    """Waits until something new computed on one replica is a hit on another."""

    def wait(fleet, owner="a", reader="b", seconds=30, **options):
        def shares():
            salted = {"number": 0, "cache_salt": uuid.uuid4().hex, **options}
            traffic.ask(fleet, owner, **salted)
            return traffic.ask(fleet, reader, **salted).record["peer_tokens"] == 512

        try:
            wait_until(shares, seconds)
        except TimeoutError as error:
            error.add_note(pprint.pformat(fleet.replicas().get(reader)))
            raise

    return wait
