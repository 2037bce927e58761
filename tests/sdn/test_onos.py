"""Against a mock on loopback, whose replies have the shapes of ONOS's REST schemas and codecs."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fogorch.records.topology import Link, Position, Vertex
from sdn.onos import POLL_S, Onos

ONE, TWO, GONE = (f"of:{number:016x}" for number in (1, 2, 3))
CAMERA = "46:E4:3C:A4:17:C8/None"
GIGABIT = 125_000_000


def device(key, available=True, **notes):
    facts = {
        "type": "SWITCH",
        "role": "MASTER",
        "mfr": "Nicira, Inc.",
        "hw": "Open vSwitch",
        "chassisId": "1",
    }
    return {"id": key, "available": available, **facts, "annotations": {"protocol": "OF_13", **notes}}


def port(key, number, mbit):
    return {"element": key, "port": number, "isEnabled": True, "type": "copper", "portSpeed": mbit}


def link(one, one_port, other, other_port, state="ACTIVE", **more):
    ends = {"src": {"port": one_port, "device": one}, "dst": {"port": other_port, "device": other}}
    return {**ends, "type": "DIRECT", "state": state, **more}


def host(key, address, at, **more):
    facts = {"mac": key.partition("/")[0], "vlan": "None", "configured": False, "ipAddresses": [address]}
    return {"id": key, **facts, "locations": [{"elementId": at, "port": "1"}], **more}


def statistics(sent, named="device"):
    counts = {"packetsReceived": 9, "packetsSent": 9, "bytesReceived": 9162, "bytesSent": sent}
    return {"statistics": [{named: ONE, "ports": [{"port": 2, **counts, "durationSec": 90}]}]}


def replies():
    return {
        "devices": {
            "devices": [
                device(TWO),
                device(ONE, name="hall", longitude="2.35", latitude="48.85"),
                device(GONE, available=False),
            ]
        },
        "devices/ports": {
            "ports": [port(ONE, "local", 0), port(ONE, "[eth2](2)", 1000), port(TWO, "1", 100)]
        },
        "links": {
            "links": [
                link(ONE, "[eth2](2)", TWO, "3"),
                link(TWO, "3", ONE, "[eth2](2)", annotations={"latency": "2500000"}),
                link(ONE, "4", TWO, "4", state="INACTIVE"),
                link(TWO, "5", GONE, "2"),
            ]
        },
        "hosts": {
            "hosts": [
                host(CAMERA, "10.0.0.7", TWO),
                host("46:E4:3C:A4:17:C9/None", "10.0.0.8", GONE),
                host("46:E4:3C:A4:17:CA/None", "10.0.0.9", ONE, suspended=True),
            ]
        },
        "statistics/ports": statistics(0),
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.replies.get(self.path.removeprefix("/onos/v1/"))
        is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"reader:secret").decode()
        self.send_response(401 if not is_known else 404 if reply is None else 200)
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.url = replies(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("suffix", ["", "/", "/onos", "/onos/v1/"])
def test_the_graph_has_what_is_up_and_each_cable_once(mock, suffix):
    graph = Onos(mock.url + suffix, "reader", "secret").look((), 0)
    hall = Vertex("hall", position=Position(2.35, 48.85))
    assert graph.vertices == (hall, Vertex(TWO), Vertex(CAMERA, True, ("10.0.0.7",)))
    assert graph.links == (Link("hall", TWO, 2.5, 0, GIGABIT), Link(TWO, CAMERA, 0, 0, GIGABIT // 10))


@pytest.mark.parametrize("named", ["device", "deviceId"])
def test_load_comes_from_the_counters_of_two_polls(mock, named):
    onos = Onos(mock.url, "reader", "secret")
    onos.look((), 0)
    mock.replies["statistics/ports"] = statistics(int(GIGABIT * POLL_S / 4), named)
    assert [onos.look((), now).links[0].load for now in (1, POLL_S)] == [0, 0.25]


@pytest.mark.parametrize(
    ("resource", "reply", "cause"),
    [
        ("links", None, "links answers with status 404"),
        ("hosts", b"<html>", "does not answer as ONOS does"),
        ("devices", {"devices": [{"id": ONE}]}, "'available'"),
        ("links", {"links": [link(ONE, "2", TWO, "3", annotations={"latency": "-5"})]}, "a delay from 0"),
    ],
)
def test_a_bad_reply_is_logged_once_and_the_source_recovers(mock, caplog, resource, reply, cause):
    onos = Onos(mock.url, "reader", "secret")
    mock.replies[resource] = reply
    assert [onos.look((), now) for now in (0, POLL_S)] == [None, None]
    (message,) = caplog.messages
    assert cause in message
    mock.replies = replies()
    assert len(onos.look((), 2 * POLL_S).links) == 2


def test_a_wrong_password_and_a_stopped_server_are_named(mock, caplog):
    onos = Onos(mock.url, "reader", "wrong")
    assert onos.look((), 0) is None
    mock.shutdown()
    mock.server_close()
    assert onos.look((), POLL_S) is None
    assert "refuses the credentials" in caplog.messages[0]
    assert "cannot reach ONOS" in caplog.messages[1]
