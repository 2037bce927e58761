import networkx
import pytest

from fogorch.errors import InputError
from fogorch.records.paths import Paths
from fogorch.records.topology import Link, Position, Vertex
from sdn.graphml import MAX_FILE_BYTES, read_graphml

ZOO = """<?xml version="1.0" encoding="utf-8"?><graphml xmlns="http://graphml.graphdrawing.org/xmlns">
  <key attr.name="key" attr.type="int" for="edge" id="d5" />
  <key attr.name="LinkSpeedRaw" attr.type="double" for="edge" id="d4" />
  <key attr.name="label" attr.type="string" for="node" id="d3" />
  <key attr.name="Longitude" attr.type="double" for="node" id="d2" />
  <key attr.name="Latitude" attr.type="double" for="node" id="d1" />
  <graph edgedefault="undirected">
    <node id="0"><data key="d1">51.5</data><data key="d2">-0.13</data><data key="d3">London</data></node>
    <node id="1"><data key="d1">48.85</data><data key="d2">2.35</data><data key="d3">Paris</data></node>
    <node id="2"><data key="d3">None</data></node>
    <node id="3"><data key="d3">None</data></node>
    <edge source="0" target="1"><data key="d4">10000000000.0</data><data key="d5">0</data></edge>
    <edge source="0" target="1"><data key="d5">0</data></edge>
    <edge source="1" target="2" />
  </graph>
</graphml>
"""

YED = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns" xmlns:y="http://www.yworks.com/xml/graphml">
  <key for="node" id="d6" yfiles.type="nodegraphics"/>
  <key attr.name="Addresses" attr.type="string" for="node" id="d4"><default xml:space="preserve"/></key>
  <key attr.name="Delay (ms)" attr.type="double" for="edge" id="d7"><default>3.0</default></key>
  <graph edgedefault="directed" id="G">
    <node id="n0"><data key="d4"><![CDATA[10.1.0.0/16, Cam.local]]></data><data key="d6"><y:ShapeNode>
      <y:Geometry x="10.0" y="20.0"/><y:NodeLabel>Hall
A</y:NodeLabel><y:Shape type="ellipse"/></y:ShapeNode></data></node>
    <node id="n1" yfiles.foldertype="folder"><graph edgedefault="directed" id="n1:">
    <node id="n1::n0"><data key="d6"><y:ShapeNode><y:NodeLabel>Yard</y:NodeLabel></y:ShapeNode></data></node>
    </graph></node>
    <edge id="e0" source="n0" target="n1::n0"/>
  </graph>
</graphml>
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "net.graphml"
        path.write_text(content) if isinstance(content, str) else networkx.write_graphml(content, path)
        return read_graphml(path)

    return read


def test_a_topology_zoo_file_gets_delays_from_its_map(read):
    graph, warnings = read(ZOO)
    assert [vertex.name for vertex in graph.vertices] == ["London", "Paris", "2", "3"]
    assert graph.vertices[0].position == Position(-0.13, 51.5)
    assert [link.delay_ms for link in graph.links] == pytest.approx([344 / 200, 344 / 200, 1], abs=0.01)
    assert [link.bytes_per_s for link in graph.links] == [1_250_000_000, 0, 0]
    assert "1 of 3 links" in warnings[0]
    assert "2 parts" in warnings[1]


def test_a_yed_file_with_a_closed_group_and_defaults_is_read(read):
    graph, warnings = read(YED)
    hall = Vertex("Hall A", False, ("10.1.0.0/16", "cam.local"), Position(10, -20))
    assert (graph.vertices, graph.links) == ((hall, Vertex("Yard")), (Link("Hall A", "Yard", 3),))
    assert warnings == []


@pytest.mark.parametrize(
    ("data", "delay_ms"),
    [
        ({"delay_ms": 4}, 4),
        ({"delay_ms": 0}, 0),
        ({"Latency": "2.5ms"}, 2.5),
        ({"rtt_ms": 8.0}, 4),
        ({"dist": 1000.0}, 5),
        ({"length_km": 1000, "delay": 7}, 7),
        ({"delay_ms": float("nan"), "km": 400}, 2),
        ({"weight": 9}, 1),
    ],
)
def test_each_way_to_state_a_delay_is_read(read, data, delay_ms):
    assert read(networkx.Graph([("a", "b", data)]))[0].links[0].delay_ms == delay_ms


def test_positions_in_a_drawing_are_not_taken_for_geography(read):
    drawing = networkx.Graph([("a", "b")])
    drawing.add_nodes_from([("a", {"X": 0.0, "Y": 0.0}), ("b", {"X": 50.0, "Y": 50.0})])
    graph, _ = read(drawing)
    assert (graph.vertices[1].position, graph.links[0].delay_ms) == (Position(50, 50), 1)


def test_opposite_edges_are_one_link(read):
    edges = [("a", "b", {"delay": 2}), ("b", "a", {"delay": 4}), ("b", "c"), ("c", "b", {"delay": 5})]
    graph, warnings = read(networkx.DiGraph([*edges, ("c", "c")]))
    assert (graph.links, warnings) == ((Link("a", "b", 3), Link("b", "c", 5)), [])


def test_addresses_and_hosts_reach_the_paths(read):
    network = networkx.Graph([("a", "b"), ("b", "c")])
    network.add_nodes_from([("a", {"addresses": "10.1.0.0/16 fd00::1"}), ("c", {"addresses": "pi"})])
    assert Paths(read(network)[0]).round_trip_ms("10.1.2.3", "pi") == 4
    network.add_node("b", host=True)
    assert Paths(read(network)[0]).round_trip_ms("10.1.2.3", "pi") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: not valid XML"),
        ("<html/>", "no GraphML <graph>"),
        ("<graphml><graph/></graphml>", "no nodes"),
        (ZOO.replace("Paris", "AT&T"), "line 9: not valid XML"),
        (ZOO.replace("48.85", "48,85"), "line 9: latitude must be a number such as 2.5, not '48,85'"),
        (ZOO.replace("48.85", "148.85"), "line 9: latitude must be from -90 to 90"),
        (ZOO.replace('target="2"', 'target="9"'), "line 14: an edge ends at '9'"),
        (ZOO.replace('id="3"', 'id="2"'), "line 11: each node needs an id of its own"),
        (ZOO.replace('key="d4"', 'key="d9"'), "line 12: .* no key d9"),
        (ZOO.replace("utf-8", "klingon"), "unknown encoding"),
        (YED.replace("10.1.0.0/16", "10.1.0.300"), "line 6: '10.1.0.300' is not an IP address"),
        (YED.replace("3.0", "-3"), "line 12: delayms must be from 0"),
        (YED.replace('"preserve"/>', '"preserve">cam.local</default>'), "cam.local is at both"),
        ('<!DOCTYPE g [\n<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><graphml>&b;</graphml>', "line 2: XML entit"),
        pytest.param("<graphml><graph>" + "<node/>" * 5001, "5,000 vertices", id="many"),
        pytest.param(" " * (MAX_FILE_BYTES + 1), "larger than 32 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=f"net.graphml: .*{message}"):
        read(content)
