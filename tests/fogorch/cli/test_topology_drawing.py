from itertools import combinations
from xml.etree import ElementTree

import networkx
import pytest

from fogorch.cli.topology.drawing import drawing
from fogorch.cli.topology.layout import layout
from fogorch.cli.topology.views import chart_of
from fogorch.records.topology import GraphInfo, Link, Position, Topology, TopologyReport, Vertex


def chart(graph, hosts=0, position=lambda switch: None, is_stale=False):
    """Every host runs a node, and so does one machine that the graph lacks."""
    vertices = [Vertex(f"s{switch}", position=position(switch)) for switch in graph]
    vertices += [Vertex(f"h{number}", True, (f"10.0.0.{number}",)) for number in range(hosts)]
    links = [Link(f"s{one}", f"s{other}", 1.5) for one, other in graph.edges()]
    links += [Link(f"s{number % len(graph)}", f"h{number}") for number in range(hosts)]
    nodes = {f"pi-{number}": f"10.0.0.{number}:7400" for number in range(hosts + 1)}
    return chart_of(GraphInfo(Topology("sdn", 1, tuple(vertices), tuple(links)), 600, is_stale), nodes)


def texts_of(shown):
    picture = ElementTree.fromstring(drawing([shown], TopologyReport((), "a", {})))
    return [text.text for text in picture.iterfind(".//{*}text")]


CHARTS = {
    "empty": chart(networkx.empty_graph(0)),
    "one switch": chart(networkx.empty_graph(1), 30),
    "side by side": chart(networkx.MultiGraph([(0, 1), (0, 1), (1, 1)]), 2),
    "ring": chart(networkx.cycle_graph(3), 5),
    "line": chart(networkx.path_graph(9)),
    "apart": chart(networkx.empty_graph(7), 3),
    "tree": chart(networkx.balanced_tree(3, 3), 20),
    "mesh": chart(networkx.connected_watts_strogatz_graph(45, 4, 0.1, seed=1), 20),
    "crowded map": chart(
        networkx.path_graph(12), 4, lambda s: Position(max(s, 3) ** 3, 0) if s < 11 else None
    ),
}


@pytest.mark.parametrize("name", CHARTS)
def test_no_switch_or_host_hides_another_and_each_has_its_name(name):
    shown = CHARTS[name]
    points = layout(shown)
    assert len(points) == len(shown.switches) + len(shown.hosts)
    assert all(abs(one - other) > 40 for one, other in combinations(points.values(), 2))
    names = {switch.name for switch in shown.switches} | {host.nodes[0] for host in shown.hosts}
    assert names <= set(texts_of(shown))


def test_a_map_has_north_at_the_top():
    points = layout(chart(networkx.path_graph(3), position=lambda s: Position(s, s * s)))
    assert points["s0"].real < points["s1"].real < points["s2"].real
    assert points["s0"].imag > points["s1"].imag > points["s2"].imag


def test_it_says_that_a_graph_is_stale_and_which_nodes_it_lacks():
    texts = texts_of(chart(networkx.path_graph(2), 1, is_stale=True))
    assert texts[1:3] == [
        "2 switches, 1 host, 2 links; heard 10 min ago, stale",
        "Nodes that this graph lacks: pi-1",
    ]
