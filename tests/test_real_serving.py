"""`fogorch serve` and `fogorch twin` as real processes, with a real registry."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from fogorch.cli.demo.cluster import free_port
from fogorch.client import Client
from tests.support import hosts
from tests.support.cluster import add_user, local_cluster, start_controller
from tests.support.fleet import eventually, fleet
from tests.support.serving import MOSQUITTO, Endpoint, in_process, png, scaler, tensors, under_load
from tests.support.users import User

EXAMPLE = Path(__file__).parents[1] / "examples/crossing"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("serving"), "a") as (cluster, admin):
        start_controller(cluster, admin, "cloud")
        with Client.connect(admin.env["FOGORCH_CONFIG"]) as client:
            yield cluster, admin, client.registry


def push(admin, registry, name, data):
    (admin.home / "pushed").write_bytes(data)
    registry.push(name, admin.home / "pushed")


def scaled(server, name="m"):
    answer = server.call(f"/v2/models/{name}/infer", tensors(1, 1))
    return answer["model_version"], answer["outputs"][0]["data"][0]


def await_trouble(server, text):
    eventually(lambda: text in server.await_ready()["trouble"], text)


def test_replicas_share_one_file_and_follow_promotions_with_no_failed_request(place):
    cluster, admin, registry = place
    push(admin, registry, "m", scaler(2))
    registry.share("m", readers="box")
    box, serve = add_user(admin, "box"), ("serve", "m", "--store", "store")
    with in_process(box, *serve) as one, in_process(box, *serve) as two:
        assert one.await_ready()["version"] == two.await_ready()["version"] == "1"
        with under_load(lambda: scaled(one)) as answers:
            for bad, why in (
                (b"text", "cannot load"),
                (scaler(width=3), "must be"),
                (scaler(np.nan), "finite"),
            ):
                push(admin, registry, "m", bad)
                await_trouble(one, why)
            push(admin, registry, "m", scaler(3))
            eventually(lambda: answers[-1] == scaled(two) == ("5", 3), "the new version")
        assert set(answers) == {("1", 2), ("5", 3)}
        eventually(lambda: len(list(admin.home.glob("store/*.model"))) == 1, "the old file to go")
        registry.promote("m:1")
        eventually(lambda: scaled(one) == scaled(two) == ("1", 2), "the way back")
    registry.promote("m:3")
    cluster.kill("cloud")
    with in_process(box, *serve) as alone:
        try:
            assert alone.await_ready()["version"] == "1"
            await_trouble(alone, "no controller")
        finally:
            cluster.start_controller("cloud")
        healthy = {"ready": True, "version": "3", "trouble": ""}
        eventually(lambda: alone.await_ready() == healthy, "a version with other inputs, after a new start")


def test_weights_fill_a_graph_that_the_papers_configuration_names_and_its_route_changes(place):
    _, admin, registry = place
    for name, factor in (("first", 5), ("second", 7)):
        registry.push(name, {"factor": np.array(factor, np.float32)})
    (admin.home / "graph.onnx").write_bytes(scaler())
    user = User(admin.home, admin.env["FOGORCH_CONFIG"])
    user.env |= {"MY_APP_CONFIG": '{"ai_model": {"model_name": "first"}}', "FOGORCH_TOKEN": "key"}
    with in_process(user, "serve", "graph.onnx", "--name", "m", "--store", "weights") as server:
        assert (server.await_ready()["version"], scaled(server)) == ("1", ("1", 5))
        assert "no model 'third'" in server.call("/set_ai_model", status=404, token="key", model_name="third")
        server.call("/set_ai_model", token="key", model_name="second")
        assert scaled(server) == ("second:1", 7)


def test_mistakes_in_the_command_are_named(tmp_path):
    user = User(tmp_path)
    assert "cannot load it" in user.error(
        "serve", user.write("m.onnx", "x"), "--listen", f"127.0.0.1:{free_port()}", status=2
    )
    assert "--broker" in user.error("twin", status=2)


@pytest.mark.engines
@pytest.mark.skipif(bool(hosts.missing()), reason=hosts.missing() or "")
@pytest.mark.skipif(not MOSQUITTO, reason="its broker is this machine's (Debian: mosquitto)")
def test_the_example_runs_on_real_agents_and_takes_a_federations_results_under_load():
    def train(rounds):
        cluster.run("federation", "update", "light", "--rounds", str(rounds))
        cluster.run("federation", "start", "light")
        cluster.run("federation", "join", "light", "--run", f"{EXAMPLE}/app/light.py:Site")
        return str(cluster.ask("models", "show", "light")["current"])

    def endpoint(service, port):
        node = next(task["node"] for task in tasks if task["service"] == service)
        return Endpoint(f"{next(host.ip for host in cluster.hosts if host.name == node)}:{port}")

    def result(name):
        return (twin.get(f"/providers/inference/services/crossing/resources/{name}") or {}).get("value")

    with fleet(2, "--taint-at", "100") as cluster, ExitStack() as cleanup:
        home = cluster.site.home
        cluster.start_controller()
        cluster.run("user", "add", "viewer", "--role", "viewer", "--out", home / "viewer.toml")
        cluster.run("federation", "create", "light")
        cluster.run("models", "share", "light", "--read", "viewer")
        first = train(1)
        bare = {"image": hosts.IMAGE, "volumes": hosts.borrowed_python()}
        bare["environment"] = {
            "PATH": f"{Path(sys.executable).parent}:{Path(MOSQUITTO).parent}:/bin",
            "PYTHONPATH": str(EXAMPLE.parents[1]),
        }
        services = dict.fromkeys(("camera", "edge", "cloud", "broker", "twin"), bare)
        (home / "bare.yaml").write_text(json.dumps({"services": services}))
        cluster.env["VIEWER_KEY"] = (home / "viewer.toml").read_text()
        cluster.run("deploy", EXAMPLE / "compose.yaml", home / "bare.yaml", "--wait")
        tasks = cluster.ask("ps")
        cleanup.enter_context(cluster.site.entered())
        edge, twin = endpoint("edge", 8000), endpoint("twin", 8100)
        for colour in ("red", "green"):
            eventually(lambda c=colour: result("label") == c, f"{colour} in the twin")
        assert (result("version"), twin.call("/providers")["fleet"]) == (first, ["h1", "h2"])
        eventually(lambda: result("cache") == "hit", "a hit")
        with under_load(lambda: edge.call("/predict", png("red"))["version"]) as versions:
            last = train(3)
            eventually(lambda: versions[-1] == result("version") == last, "the newest result")
        assert versions[0] == first != last
