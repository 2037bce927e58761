import signal
import socket
import subprocess
from xml.etree import ElementTree

import networkx
import pytest

from tests.support.fleet import FOGORCH, eventually

ODD = "<b>&\u202ehall"


def texts_in(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--graphml", "a", "--onos", "b"), "give one of"),
        (("--graphml", "a", "--watch"), "with --openflow only"),
        (("--graphml", "missing.graphml"), "cannot read missing.graphml"),
        (("--onos", "onos:8181"), "is not a URL"),
        (("--onos", "http://me:secret@127.0.0.1"), "give --onos-user"),
        (("--openflow", "6653"), "is not an address"),
        (("--scan", "10.0.0"), "an IPv4 network"),
        (("--scan", "10.0.0.0/8"), "the most is 4,096"),
        (("--join", ""), "belongs to no cluster yet"),
        (("--join", "hello"), "token"),
    ],
)
def test_a_source_names_what_is_wrong_with_its_flags(user, token, flags, cause):
    assert cause in user.error("sdn", "--data-dir", "bad", "--join", token, *flags, status=2)


@pytest.fixture(scope="module")
def token(shared_cluster):
    return shared_cluster[1].run("token", "--sdn").stdout.strip()


def test_a_port_that_is_taken_is_named(user, token):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = user.error("sdn", "--data-dir", "bad", "--join", token, "--openflow", address, status=1)
    assert f"cannot listen for switches on {address}" in error


def test_a_drawing_needs_a_writable_path_that_ends_in_svg(user):
    assert "end the name with .svg" in user.error("topology", "--draw", "net.png", status=2)
    assert "cannot write" in user.error("topology", "--draw", "nowhere/net.svg", status=2)


def test_with_no_graph_it_shows_the_round_trips_that_a_node_measures(user):
    report = user.ask("topology")
    assert (report["graphs"], sorted([report["node"], *report["round_trips_ms"]])) == ([], [*"abc"])
    said = user.run("topology", "--draw", "star.svg").stdout
    assert said.startswith("There is no graph")
    assert said.count(" ms\n") == 2
    assert {*"abc"} <= set(texts_in(user.home / "star.svg"))


def test_a_file_reaches_every_node_and_so_does_each_good_edit(own_cluster):
    cluster, user = own_cluster
    file, log = user.home / "net.graphml", user.home / "sdn.log"
    network = networkx.Graph([(ODD, "box", {"delay_ms": 2}), (ODD, "camera", {"delay_ms": 7})])
    network.add_node("box", host=True, addresses="127.0.0.0/8")
    network.add_node("camera", host=True, addresses="10.1.2.7")
    networkx.write_graphml(network, file)
    flags = ("sdn", "--data-dir", "source", "--graphml", file, "--name", "plan", "--join")
    assert "--sdn" in user.error(*flags, user.run("token").stdout.strip(), status=1)

    def delays_at_c():
        graphs = user.ask("topology", "--via", cluster.addresses["c"])["graphs"]
        return sorted(link["delay_ms"] for graph in graphs for link in graph["links"])

    argv = [*FOGORCH, *flags, user.run("token", "--sdn").stdout.strip()]
    with log.open("wb") as output, subprocess.Popen(argv, cwd=user.home, stderr=output) as source:
        try:
            assert eventually(delays_at_c, "the graph") == [2, 7]
            file.write_text("<graphml>")
            eventually(lambda: "the last good graph stays" in log.read_text(), "a warning")
            network.edges[ODD, "camera"]["delay_ms"] = 7.1
            networkx.write_graphml(network, file)
            eventually(lambda: delays_at_c() == [2, 7.1], "the edit")
        finally:
            source.send_signal(signal.SIGTERM)
    assert source.returncode == 0

    said = user.run("topology", "--draw", "net.svg", "--via", cluster.addresses["c"]).stdout.splitlines()
    assert said[0].startswith("plan: 1 switch, 2 hosts, 2 links")
    assert [" ".join(line.split()) for line in said[-2:]] == [
        "box 127.0.0.0/8 <b>&\\u202ehall 2 ms - - a,b,c",
        "camera 10.1.2.7 <b>&\\u202ehall 7.1 ms - - not in the cluster",
    ]
    assert {"<b>&?hall", "a, b, c", "7.1 ms"} <= set(texts_in(user.home / "net.svg"))
