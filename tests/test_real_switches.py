"""`fogorch sdn` on Open vSwitch, with real agents."""

import signal

import pytest

from tests.support import switches
from tests.support.fleet import eventually
from tests.support.ring import DELAYS_MS, SWITCHES, Ring, reaches


@pytest.fixture(scope="module")
def site():
    if reason := switches.missing():
        pytest.skip(reason)
    with switches.rack() as rack:
        yield Ring(rack)
        for log in (*rack.home.glob("**/agent.log"), rack.home / "sdn.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def running(site):
    """The application forwards, and both nodes are in."""
    if not site.sdn:
        site.start_sdn()
    if "near" not in site.agents:
        token = site.run("token").stdout.strip()
        eventually(lambda: reaches(site.near, site.rack), "the switches to forward")
        site.start_agent(site.near, "--join", token)
        site.await_everyone()
    site.await_graph(DELAYS_MS)
    return site


def test_watching_finds_the_network_and_forwards_nothing(site):
    site.start_sdn("--watch")
    graph = site.await_graph(DELAYS_MS)
    assert [switch["name"] for switch in graph["switches"]] == list(SWITCHES)
    for (flow,) in site.flows().values():
        assert "dl_dst=06:66:6f:67:00:00/ff:ff:ff:ff:ff:fe actions=CONTROLLER" in flow
    assert not reaches(site.printer, site.rack)
    assert site.stop_sdn(signal.SIGTERM) == 0


def test_a_ring_floods_each_frame_once_and_forwards_by_the_shortest_path(running):
    def exit_at_s2():
        flows = [flow for flow in running.rack.flows("s2") if f"dl_dst={running.printer._mac}" in flow]
        return flows and flows[0].rpartition(":")[2].strip('"')

    eventually(lambda: exit_at_s2() == "s2-s3", "the direct way")
    assert eventually(lambda: reaches(running.near, running.printer), "an answer")
    ask_all = ["busybox", "arping", "-b", "-c", "2", "-I", "eth0", running.printer.ip]
    assert running.near.run(ask_all, capture_output=True, text=True).stdout.count("Unicast reply") in (1, 2)


def test_machines_outside_the_cluster_are_shown(running):
    lines = running.run("topology").stdout.splitlines()
    hosts = {words[1]: (words[2], words[-1]) for words in map(str.split, lines) if "10.77.0." in str(words)}
    assert hosts == {
        running.camera.ip: ("s1", "cluster"),
        running.near.ip: ("s2", "near"),
        running.printer.ip: ("s3", "cluster"),
        running.rack.ip: ("s3", "far"),
    }
    assert sum(line.endswith("not in the cluster") for line in lines) == 2


def test_work_lands_nearest_its_endpoint_and_a_cut_changes_where_that_is(running):
    assert not reaches(running.near, running.camera)
    assert running.place("before", running.camera) == "near"

    running.rack.set_port("s1-s2", "down")
    try:
        running.await_graph(DELAYS_MS.keys() - {("s1", "s2")})
        assert running.place("after", running.camera) == "far"
    finally:
        running.rack.set_port("s1-s2", "up")


def test_a_cable_that_loses_everything_is_avoided_and_then_comes_back(running):
    cable = running.rack.cables["s2", "s3"]
    cable.send_signal(signal.SIGSTOP)
    try:
        without = running.await_graph(DELAYS_MS.keys() - {("s2", "s3")})
        assert eventually(lambda: reaches(running.near, running.printer), "the way round")
    finally:
        cable.send_signal(signal.SIGCONT)
    assert running.await_graph(DELAYS_MS)["number"] > without["number"]


def test_with_the_application_killed_switches_forward_and_deploying_works(running):
    running.stop_sdn(signal.SIGKILL)
    running.near.run(["ip", "neighbour", "flush", "all"], check=True)
    assert eventually(lambda: reaches(running.near, running.printer), "an answer")
    assert running.place("alone", running.camera) == "near"
