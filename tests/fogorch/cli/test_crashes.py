"""Real agents that are killed, and whose files are damaged while they are down."""

import contextlib
import threading
from itertools import count
from random import Random

import psutil
import pytest

from fogorch.cli.demo.cluster import LocalCluster
from fogorch.client import Client, FogorchError
from fogorch.compose import read_compose
from tests.support import damage
from tests.support.fleet import eventually


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Of one node, a."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "nodes").mkdir()
    cluster = LocalCluster(tmp_path / "nodes")
    try:
        start(cluster, "a", "--init")
        yield cluster
        assert not [log for log in cluster.folder.glob("*.log") if "Traceback" in log.read_text()]
    finally:
        cluster.remove()


def connect(cluster, node):
    return Client.connect(cluster.folder / "a/admin.toml", via=cluster.addresses[node])


def start(cluster, node, *flags):
    def answers():
        cluster.check()
        with contextlib.suppress(FogorchError), connect(cluster, node) as client:
            return client.nodes()

    cluster.start(node, "--cpus", "2", "--memory", "1G", *flags)
    eventually(answers, f"{node} to answer")


def kill_agent(cluster, node):
    agent = cluster._agents.pop(node)
    agent.kill()
    agent.wait()


def stack_of(cluster, name, deploy):
    file = cluster.folder / "compose.yaml"
    file.write_text(f"services: {{web: {{command: sleep 600, deploy: {deploy}}}}}")
    return read_compose(file, name=name)


def sleepers(cluster):
    found = (p for p in psutil.process_iter(["name", "cwd"]) if p.info["name"] == "sleep")
    return {p.pid: p.info["cwd"] for p in found if (p.info["cwd"] or "").startswith(str(cluster.folder))}


def test_every_deploy_that_was_acknowledged_survives_a_kill(cluster):
    """With one node, no peer can make up for a write that was not durable."""
    rng, names, acknowledged = Random(0), (f"s{number}" for number in count()), {}
    for _ in range(4):
        killer, armed_at = (
            threading.Timer(rng.uniform(0, 0.1), kill_agent, [cluster, "a"]),
            len(acknowledged) + 2,
        )
        with contextlib.suppress(FogorchError), connect(cluster, "a") as client:
            for name in names:
                acknowledged[name] = client.deploy(stack_of(cluster, name, "{replicas: 0}")).version
                if len(acknowledged) == armed_at:
                    killer.start()
        killer.join()
        start(cluster, "a")
    with connect(cluster, "a") as client:
        assert {name: client.history(name)[-1].number for name in acknowledged} == acknowledged
    assert "state-damaged" not in (cluster.folder / "a.log").read_text()


def test_an_agent_keeps_its_processes_whatever_has_become_of_its_files(cluster):
    def said(node, kind):
        return (cluster.folder / f"{node}.log").read_text().count(f" {kind}: ")

    def put_back_the_older_copy(path):
        for side in path.parent.glob(f"{path.name}-*"):
            side.unlink()
        path.write_bytes(older)

    with connect(cluster, "a") as client:
        start(cluster, "b", "--join", client.token())
        eventually(lambda: len(client.nodes()) == 2, "b to join")
        older = (cluster.folder / "b/state.sqlite").read_bytes()
        client.wait(client.deploy(stack_of(cluster, "shop", "{mode: global}")))
    before = eventually(lambda: len(found := sleepers(cluster)) == 2 and found, "a process on each node")
    assert said("a", "state-damaged") + said("b", "state-damaged") == 0

    for node, harm in (("b", put_back_the_older_copy), ("a", damage.delete)):
        recoveries = said(node, "recovered")
        kill_agent(cluster, node)
        harm(cluster.folder / node / "state.sqlite")
        (cluster.folder / node / "samples.sqlite").write_bytes(b"noise" * 999)
        start(cluster, node)
        eventually(lambda n=node, r=recoveries: said(n, "recovered") > r, f"{node} to recover")
        with connect(cluster, node) as client:
            eventually(lambda: [task.state for task in client.tasks("shop")] == ["running"] * 2, "the tasks")
            kinds = {event.kind for event in client.events().events if event.node == node}
        assert ({"state-damaged", "samples-damaged", "recovered"} <= kinds, sleepers(cluster)) == (
            True,
            before,
        )

    kill_agent(cluster, "b")
    (cluster.folder / "b/processes/shop.web.0/state").write_bytes(b"\xff noise")
    start(cluster, "b")
    eventually(lambda: sleepers(cluster).keys() - before, "the process to be started anew")
    eventually(lambda: sorted(sleepers(cluster).values()) == sorted(before.values()), "the old one to end")
