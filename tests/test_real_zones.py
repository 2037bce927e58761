"""Three zones of real agent processes on loopback."""

import pytest

from fogorch.cli.demo.cluster import LocalCluster
from tests.support.fleet import eventually
from tests.support.users import User

SHARE = ("--cpus", "1", "--memory", "256M", "--full-at", "100")
NODES = {"a1": ("edge", "edge"), "a2": ("edge", "edge"), "f1": ("fog", "fog"), "c1": ("cloud", "cloud")}
PLUGIN = "def score(site, group):\n    return {'mine': float(site.facts['node.name'] == 'a2')}\n"


def compose(deploy):
    return f"services:\n  app:\n    command: [sleep, '600']\n    deploy: {deploy}\n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = LocalCluster(tmp_path_factory.mktemp("zones"))
    try:
        yield cluster
    finally:
        cluster.remove()


@pytest.fixture(scope="module")
def user(cluster):
    user, way_in = User(cluster.folder, cluster.folder / "a1" / "admin.toml"), ["--init"]
    plugin = str(cluster.folder / user.write("mine.py", PLUGIN))
    for name, (zone, tier) in NODES.items():
        cluster.start(name, *way_in, "--zone", zone, "--label", f"tier={tier}", "--plugin", plugin, *SHARE)
        if name == "a1":
            way_in = ["--join", eventually(lambda: user.run("token", status=None).stdout.strip(), "a token")]

    def sees_all(node):
        return user.run("nodes", "--via", cluster.addresses[node], status=None).stdout.count("alive") == 4

    eventually(lambda: all(map(sees_all, NODES)), "every node to know the fleet")
    return user


def test_work_spills_over_and_any_node_shows_explains_and_removes_it(cluster, user):
    file = user.write("big.yaml", compose("{replicas: 4, resources: {reservations: {memory: 160M}}}"))
    user.run("deploy", file, "--name", "big", "--zone", "edge", "--wait")
    via = ("--via", cluster.addresses["c1"])
    assert sorted((task["zone"], task["node"]) for task in user.ask("ps", *via)) == [
        ("cloud", "c1"),
        ("edge", "a1"),
        ("edge", "a2"),
        ("fog", "f1"),
    ]
    assert "f1" in user.run("why", "big", *via).stdout
    user.run("rm", "big", "--wait", *via)
    assert user.ask("ps", "--via", cluster.addresses["f1"]) == []


def test_rebalance_brings_work_home_once_there_is_room(cluster, user):
    for name, replicas in [("filler", 2), ("late", 1)]:
        big = compose(f"{{replicas: {replicas}, resources: {{reservations: {{memory: 160M}}}}}}")
        user.run("deploy", user.write(f"{name}.yaml", big), "--name", name, "--zone", "edge", "--wait")
    (staying,) = user.ask("rebalance")["moves"]
    assert (staying["state"], staying["detail"]) == ("staying", "zone edge: 2 nodes short of memory")
    user.run("rm", "filler", "--wait")
    (before,) = user.ask("ps", "late")
    assert "it belongs in zone edge" in user.run("rebalance", "--dry-run").stdout
    assert user.ask("ps", "late") == [before]
    (move,) = user.ask("rebalance", "late", "--via", cluster.addresses["c1"])["moves"]
    assert (move["state"], move["node"], move["to_node"]) == ("done", before["node"], "a2")
    assert [(task["node"], task["state"]) for task in user.ask("ps", "late")] == [("a2", "running")]
    user.run("rm", "late", "--wait")


def test_a_real_agent_scores_by_its_plug_in(user):
    user.run(
        "deploy",
        user.write("two.yaml", compose("{replicas: 2}")),
        "--name",
        "two",
        "--zone",
        "edge",
        "--wait",
    )
    assert [task["node"] for task in user.ask("ps", "two")] == ["a2", "a2"]
    assert "mine" in user.run("why", "two").stdout.lower()


def test_spread_work_goes_to_every_zone_and_a_lost_zone_is_named(cluster, user):
    file = user.write("wide.yaml", compose("{replicas: 3, placement: {preferences: [spread: node.zone]}}"))
    user.run("deploy", file, "--name", "wide", "--zone", "edge", "--wait")
    assert sorted(task["zone"] for task in user.ask("ps", "wide")) == ["cloud", "edge", "fog"]
    cluster.kill("c1")
    assert "cloud" in user.run("ps", "--via", cluster.addresses["a2"]).stderr
