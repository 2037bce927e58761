from contextlib import ExitStack, closing

import pytest

from tests.support.federations import FederationWorld


@pytest.fixture
def make_world():
    with ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(closing(FederationWorld(*args, **options)))


@pytest.fixture
def world(make_world):
    return make_world()
