import itertools

import pytest

from testbed.models import random_prompt

_seeds = itertools.count()


@pytest.fixture
def new_prompt():
    """Makes prompts that no other test has sent."""
    return lambda length=514: random_prompt(length, next(_seeds))
