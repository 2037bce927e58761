import pytest

from tests.support.shop import Shop


@pytest.fixture
def box(make_zone, written):
    return Shop(make_zone("a"), written)
