import time
from dataclasses import replace

import pytest

from fogorch.errors import UnreachableError
from fogorch.records.topology import PULSE_S, Link, PublishReply, Pulse, Topology, Vertex
from fogorch.security.identity import Authority, Identity, Role, new_key
from fogorch.security.signing import Trust
from sdn.changes import MEASURES_EVERY_S, ChangeFilter
from sdn.folder import DataFolder, Notes
from sdn.publisher import Publisher

NODES = ("10.0.0.1:7400", "10.0.0.2:7400")
GRAPH = Topology("", 0, (Vertex("a"), Vertex("b")), (Link("a", "b", 10, 0.1),))
APART = replace(GRAPH, links=())


def measuring(delay_ms, load):
    return replace(GRAPH, links=(Link("a", "b", delay_ms, load),))


class Cluster:
    """Nodes that note what they are sent, and pass nothing on."""

    def __init__(self, folder):
        self.folder, self.now, self.down = folder, 0.0, set()
        self.held = {node: [] for node in NODES}
        self.restart_source()

    def restart_source(self):
        self.publisher = Publisher(self.folder, ChangeFilter(is_measured=True), self._answer)

    def show(self, graph, seconds):
        for _ in range(4 * seconds):
            self.now += 0.25
            self.publisher.step(graph, self.now)

    def graphs(self, node=NODES[0]):
        return [record.links for record in self.held[node] if isinstance(record, Topology)]

    def _answer(self, credentials, node, news):
        if node in self.down:
            raise UnreachableError(f"nothing listens at {node}")
        kinds, trust = {"Topology": Topology, "Pulse": Pulse}, Trust(credentials.authority)
        self.held[node] += [trust.verify(kinds[signed.kind], signed).record for signed in news.records]
        return PublishReply(
            max((record.number for record in self.held[node]), default=0), NODES, ("10.0.0.7",)
        )


@pytest.fixture
def cluster(tmp_path):
    folder = DataFolder(tmp_path)
    credentials = Authority.create(new_key()).issue(Identity(Role.SDN, "sdn"), new_key(), time.time())
    folder._write(credentials, (), Notes(NODES[:1]))
    cluster = Cluster(folder)
    cluster.show(GRAPH, 2)
    return cluster


def test_noise_is_not_sent_and_a_steady_graph_gets_a_pulse_a_minute(cluster):
    cluster.show(measuring(12, 0.2), 3 * PULSE_S + 10)
    assert [type(record) for record in cluster.held[NODES[0]]] == [Topology, Pulse, Pulse, Pulse]
    assert cluster.publisher.wanted == ("10.0.0.7",)


@pytest.mark.parametrize("graph", [APART, measuring(13, 0.1), measuring(10, 0.3)])
def test_a_material_change_is_sent_within_a_second(cluster, graph):
    cluster.show(graph, 1)
    assert cluster.graphs() == [GRAPH.links, graph.links]


def test_swinging_load_and_a_flapping_link_are_sent_sparingly(cluster):
    for _ in range(60):
        cluster.show(measuring(10, 0.9), 1)
        cluster.show(GRAPH, 1)
    assert len(cluster.graphs()) == 1 + 120 / MEASURES_EVERY_S
    for _ in range(30):
        cluster.show(APART, 1)
        cluster.show(GRAPH, 1)
    assert len(cluster.graphs()) < 5 + 20
    cluster.show(APART, 11)
    assert cluster.graphs()[-1] == ()


def test_a_source_that_cannot_see_the_network_lets_its_graph_go_stale(cluster):
    cluster.show(None, 10 * PULSE_S)
    assert len(cluster.held[NODES[0]]) == 1
    cluster.show(GRAPH, 6)
    assert cluster.held[NODES[0]][-1] == Pulse("sdn", 2)


def test_a_change_waits_out_the_loss_of_every_node(cluster):
    cluster.down = set(NODES)
    cluster.show(APART, 100)
    cluster.down = {NODES[0]}
    cluster.show(APART, 3)
    assert cluster.graphs(NODES[1]) == [()]


def test_a_node_that_has_lost_the_graph_gets_it_again(cluster):
    cluster.held[NODES[0]].clear()
    cluster.show(GRAPH, 20)
    assert cluster.graphs() == [GRAPH.links]


def test_after_a_restart_numbers_rise_even_through_a_node_that_has_heard_none(cluster):
    cluster.restart_source()
    cluster.down = {NODES[0]}
    cluster.show(APART, 2)
    (old,), (new,) = cluster.held.values()
    assert new.number > old.number


def test_the_log_counts_one_link_in_the_singular(cluster, caplog):
    with caplog.at_level("INFO"):
        cluster.show(APART, 2)
        cluster.show(GRAPH, 2)
    assert [line.partition(": ")[2] for line in caplog.messages[-2:]] == [
        "2 vertices, 0 links",
        "2 vertices, 1 link",
    ]
