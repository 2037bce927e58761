from contextlib import ExitStack, closing

import pytest

from tests.support.troupe import Troupe


@pytest.fixture
def make_troupe():
    with ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(closing(Troupe(*args, **options)))


@pytest.fixture
def troupe(make_troupe):
    return make_troupe()
