"""Real agents on loopback, with the process runtime, driven through the `fogorch` command."""

import pytest

from tests.support.cluster import local_cluster
from tests.support.users import User


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """For tests that leave every node as they found it."""
    with local_cluster(tmp_path_factory.mktemp("cluster"), "a", "b", "c") as started:
        yield started


@pytest.fixture
def own_cluster(tmp_path):
    with local_cluster(tmp_path, "a", "b", "c") as started:
        yield started


@pytest.fixture
def user(shared_cluster):
    return shared_cluster[1]


@pytest.fixture
def stranger(tmp_path):
    """A user with no cluster."""
    return User(tmp_path)
