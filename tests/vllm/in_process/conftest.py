import contextlib
import os

import pytest

# The official build looks for a GPU unless told otherwise.
os.environ["VLLM_TARGET_DEVICE"] = "cpu"


@pytest.fixture
def start(tiny_model, redis):
    """Starts engines on one Redis, and waits until those that are alike have met."""
    from testbed.fleets import wait_until
    from testbed.vllm_engines import Engine

    with contextlib.ExitStack() as stack:
        engines = []

        def start(model=tiny_model, **settings):
            engines.append(new := stack.enter_context(Engine(model, redis.url, **settings)))
            alike = [
                e for e in engines if e.store.tiers.all and e.store.identity == new.store.identity
            ]
            wait_until(lambda: all(len(e.store.peers) == len(alike) - 1 for e in alike))
            return new

        yield start
