"""Real agents on loopback, with the process runtime, driven through the `fogorch` command."""

import pytest

from fogorch.cli.demo.cluster import LocalCluster
from tests.support.fleet import eventually
from tests.support.users import User


def start_cluster(folder, *names):
    (folder / "nodes").mkdir()
    cluster = LocalCluster(folder / "nodes")
    user = User(folder, cluster.folder / names[0] / "admin.toml")
    try:
        share = ("--cpus", "2", "--memory", "1G")
        cluster.start(names[0], "--init", *share)
        token = eventually(lambda: user.run("token", status=None).stdout.strip(), "the first agent")
        for name in names[1:]:
            cluster.start(name, "--join", token, "--label", f"site={name}", *share)
        everyone = dict.fromkeys(names, "alive")
        eventually(lambda: cluster.check() or user.states() == everyone, "the others to join")
        yield cluster, user
        for log in cluster.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        cluster.remove()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """For tests that leave every node as they found it."""
    yield from start_cluster(tmp_path_factory.mktemp("cluster"), "a", "b", "c")


@pytest.fixture
def own_cluster(tmp_path):
    yield from start_cluster(tmp_path, "a", "b", "c")


@pytest.fixture
def user(shared_cluster):
    return shared_cluster[1]


@pytest.fixture
def stranger(tmp_path):
    """A user with no cluster."""
    return User(tmp_path)
