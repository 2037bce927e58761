"""Federations between real processes over real TLS, through the `fogorch` command."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.support import hosts
from tests.support.cluster import add_user, local_cluster, start_controller
from tests.support.fleet import FOGORCH, eventually, fleet
from tests.support.users import User

SITE = """
import os, time
import numpy as np

class Site:
    def weights(self):
        return {"w": np.zeros(400_000, np.float32)}

    def fit(self, weights, round):
        time.sleep(round.settings.get("takes_s", 0))
        return {"w": weights["w"] + 1}, 10, {"node": os.environ.get("FOGORCH_NODE")}

    def evaluate(self, weights, round):
        return 100 - weights["w"][0]
"""
FLOWER_SITE = """
import numpy as np
from flwr.client import NumPyClient
from fogorch.client import FlowerParticipant

class Unchanged(NumPyClient):
    def get_parameters(self, config):
        return [np.full(size, size, np.float32) for size in range(1, 13)]

    def fit(self, parameters, config):
        trained = [array + config["server_round"] for array in parameters]
        return trained, 5, {"sizes": sum(map(len, parameters))}

    def evaluate(self, parameters, config):
        return 1 / float(parameters[0][0]), 5, {"last": len(parameters[-1])}

site = FlowerParticipant(Unchanged())
"""


@contextmanager
def taking_part(users, *words):
    with ExitStack() as cleanup:
        running = []
        for user in users:
            argv = [*FOGORCH, "federation", "join", *words, "--run", f"{user.write('site.py', SITE)}:Site"]
            running.append(cleanup.enter_context(subprocess.Popen(argv, env=user.env, cwd=user.home)))
            cleanup.callback(running[-1].kill)
        yield
        assert [each.wait(60) for each in running] == [0] * len(users)


def pulled(user, reference):
    user.run("models", "pull", reference, "pulled")
    return safetensors.numpy.load_file(user.home / "pulled")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("federations"), "a") as (cluster, admin):
        start_controller(cluster, admin, "cloud")
        yield cluster, admin


def test_a_hierarchy_trains_through_a_killed_controller_and_its_result_is_pulled(place):
    cluster, admin = place
    owner, north, south = (
        add_user(admin, "lab", "provider"),
        add_user(admin, "north"),
        add_user(admin, "south"),
    )
    terms = "--invite north,south --rounds 6 --quorum 2 --shape Hierarchy --set takes_s=0.5"
    owner.run("federation", "create", "air", *terms.split())
    with taking_part([north, south], "air", "--zone", "default"):
        owner.run("federation", "start", "air")
        eventually(lambda: owner.ask("federation", "show", "air")["round"], "a round")
        cluster.kill("cloud")
        cluster.start_controller("cloud")
        eventually(lambda: not owner.run("federation", "list", status=None).returncode, "the controller")
        assert len(owner.run("federation", "watch", "air").stdout.splitlines()) == 6
    assert pulled(north, "air")["w"][-1] == 6
    first = north.ask("federation", "lineage", "air")[0]
    assert [(trace["member"], trace["node"]) for trace in first["traces"]] == [("north", "a")]
    assert "south" not in north.run("federation", "show", "air").stdout
    assert "1 federation, with 2 participants" in north.run("federation", "list").stdout
    assert "may not" in north.error("ps", status=1)

    owner.run("federation", "send", "air", "ask=\x1b[2J", "--to", "north")
    assert north.run("federation", "receive", "air").stdout.startswith("aggregator, in round 7: ask=\\")


def test_files_go_through_the_registry(place):
    _, admin = place
    admin.run("models", "push", "detector", admin.write("one.onnx", "one"), "--tag", "old", "--loss", "1")
    assert admin.ask("models", "push", "detector", admin.write("two.onnx", "two"), "--loss", "2")[
        "is_interim"
    ]
    admin.run("models", "promote", "detector:2")
    for reference, content in (("detector", "two"), ("detector:old", "one")):
        admin.run("models", "pull", reference, "out", "--zone", "default")
        assert (admin.home / "out").read_text() == content
    assert "old" in admin.run("models", "show", "detector").stdout
    admin.run("models", "delete", "detector")
    assert "you have no model 'detector'" in admin.error("models", "pull", "detector", "out", status=1)


def test_a_user_changes_its_key_and_the_old_one_ends(place):
    _, admin = place
    user = add_user(admin, "east", "provider")
    user.run("models", "push", "mine", user.write("file", "x"))
    thief = User(admin.home, admin.home / user.write("stolen.toml", (admin.home / "east.toml").read_text()))
    user.run("user", "rekey")
    assert [model["name"] for model in user.ask("models", "list")] == ["mine"]
    assert "revoked" in thief.error("user", "rekey", status=1)
    thief.env["FOGORCH_CONTROLLER"] = place[0].controllers["cloud"]
    eventually(lambda: "revoked" in thief.run("models", "list", status=None).stderr, "the controller to hear")
    admin.run("user", "revoke", "east")
    assert "revoked" in user.error("nodes", status=1)


def test_an_unchanged_flower_client_takes_part(place):
    if not (command := Path(sys.prefix, "flower/bin/fogorch")).exists():
        pytest.skip("this needs `make flower`")
    _, admin = place
    admin.run("federation", "create", "flower", "--rounds", "2")
    admin.run("federation", "start", "flower")
    argv = [command, "federation", "join", "flower", "--run", f"{admin.write('old.py', FLOWER_SITE)}:site"]
    subprocess.run(
        argv, env=admin.env | {"FLWR_TELEMETRY_ENABLED": "0"}, cwd=admin.home, check=True, timeout=90
    )
    last = admin.ask("federation", "lineage", "flower")[-1]
    assert (last["loss"], last["metrics"], last["traces"][0]["metadata"]) == (
        0.25,
        {"last": 12},
        {"sizes": 78},
    )


def test_first_weights_are_never_unpickled(place):
    _, admin = place
    np.savez(admin.home / "first.npz", w=np.array([{}]))
    assert "pickles are never read" in admin.error(
        "federation", "start", "x", "--from", "first.npz", status=2
    )


def test_on_postgresql_another_controller_takes_the_rounds_over(tmp_path, postgres):
    with local_cluster(tmp_path, "a") as (cluster, admin):
        database = postgres.new_database()
        start_controller(cluster, admin, "one", "--database", database)
        admin.run("federation", "create", "f", "--rounds", "8", "--set", "takes_s=1")
        with taking_part([admin], "f"):
            eventually(lambda: admin.ask("federation", "show", "f")["participants"], "the participant")
            start_controller(cluster, admin, "two", "--database", database)
            admin.run("federation", "start", "f")
            eventually(lambda: admin.ask("federation", "show", "f")["round"], "a round")
            cluster.kill("one")
            assert admin.ask("federation", "show", "f")["round"] < 8
        assert pulled(admin, "f")["w"][0] == 8


def test_the_example_needs_nothing_and_leaves_nothing(tmp_path):
    assert "is in use, and gets" in User(tmp_path).run("federation", "example").stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.engines
@pytest.mark.skipif(bool(hosts.missing()), reason=hosts.missing() or "")
def test_participants_run_as_a_stack_on_the_nodes_with_a_label():
    with fleet(3, "--taint-at", "100") as cluster:
        home = cluster.site.home
        cluster.start_controller()
        for node in ("h2", "h3"):
            cluster.run("node", "label", node, "sensor=pm25")
        cluster.run("user", "add", "boxes", "--role", "participant", "--out", home / "boxes.toml")
        cluster.run("federation", "create", "f", "--rounds", "2", "--quorum", "2")
        (home / "site.py").write_text(SITE)
        volumes = [f"--volume={volume}" for volume in hosts.borrowed_python(home / "site.py")]
        terms = ("--count", "2", "--label", "sensor=pm25", "--train-below", "100", "--python", sys.executable)
        code = ("--image", hosts.IMAGE, "--run", f"{home}/site.py:Site", "--as", home / "boxes.toml")
        cluster.run("federation", "deploy", "f", *code, *terms, *volumes)
        rounds = cluster.run("federation", "start", "f", "--watch", "--json").stdout.splitlines()
        traces = json.loads(rounds[-1])["traces"]
        assert [(t["member"], t["metadata"]["node"]) for t in traces] == [
            ("boxes/h2", "h2"),
            ("boxes/h3", "h3"),
        ]
        eventually(lambda: [task["state"] for task in cluster.ask("ps")] == ["done"] * 2, "the stack to end")
