"""The application's rules, on make-believe switches that obey its flows and lose frames."""

from ipaddress import IPv4Address
from random import Random

import networkx
import pytest

from sdn.openflow import flows, frames
from sdn.openflow.flows import CONTROLLER, RETURN, End
from sdn.openflow.network import AWAY_ROUNDS, Network

HOST_PORT = 99
CONTROL_S = 0.004
RING = {(1, 2): 2, (2, 3): 3, (1, 3): 20}


def mac(switch):
    return f"02:00:00:00:00:{switch:02x}"


def arp_from(switch):
    header = (
        bytes(6) + bytes.fromhex(mac(switch).replace(":", "")) + bytes.fromhex("0806 0001 0800 0604 0002")
    )
    return header + bytes(6) + IPv4Address(f"10.0.0.{switch}").packed + bytes(10)


class Plant:
    """Port N of a switch leads to switch N. Each switch has one host, which speaks only when asked."""

    def __init__(self, delays_ms, *, loss=0.0, seed=0):
        self.delays_ms = delays_ms | {(b, a): ms for (a, b), ms in delays_ms.items()}
        self.loss, self.cut, self.now, self._rng = loss, set(), 0.0, Random(seed)
        self.tables = {switch: {RETURN} for switch, _ in self.delays_ms}
        self.start()

    def start(self, absent=()):
        self.network, self.dialled = Network(), []
        for switch in sorted(self.tables.keys() - absent):
            self.dial(switch)

    def dial(self, switch):
        ports = [HOST_PORT, *(b for a, b in self.delays_ms if a == switch)]
        self.network.connect(
            switch, f"s{switch}", dict.fromkeys(ports, 1000), flows.roles_in(self.tables[switch])
        )
        self.dialled.append(switch)

    def run(self, rounds):
        network = self.network
        for _ in range(rounds):
            self.now += 1
            network.next_round()
            for switch in self.dialled:
                network.note_echo(switch, 2 * CONTROL_S)
                for _, (port,), frame in network.probes(switch, self.now):
                    if port in self.dialled and {switch, port} != self.cut and self._survives():
                        flight_s = 2 * CONTROL_S + self.delays_ms[switch, port] / 1000
                        network.note_frame(End(port, switch), frame, self.now + flight_s)
            for switch, ports, frame in network.arp_requests(f"10.0.0.{switch}" for switch in self.tables):
                if HOST_PORT in ports and frame[41] == switch and self._survives():
                    network.note_frame(End(switch, HOST_PORT), arp_from(switch), self.now)
            if fabric := network.survey():
                self.tables |= flows.plan(fabric)

    def send(self, switch, target, port=HOST_PORT, path=()):
        """The path of each copy that reaches a host."""
        assert len(path) <= len(self.tables), f"a loop: {path}"
        facts, path, outputs = {("in_port", port), ("eth_dst", target)}, (*path, switch), []
        for table in (0, 1):
            matches = [f for f in self.tables[switch] if f.table == table and facts.issuperset(f.match)]
            flow = max(matches, key=lambda flow: flow.priority, default=flows.Flow(table, 0))
            outputs += [out for out in flow.outputs if out not in (port, CONTROLLER)]
            if not flow.goes_on:
                break
        onward = [out for out in outputs if out != HOST_PORT and {switch, out} != self.cut]
        copies = [copy for out in onward for copy in self.send(out, target, switch, path)]
        return [path] * outputs.count(HOST_PORT) + copies

    def flooded_from(self, switch):
        return sorted(path[-1] for path in self.send(switch, frames.BROADCAST))

    def links(self):
        return {(link.one, link.other): link.delay_ms for link in self.network.graph().links}

    def hosts(self):
        return [address for vertex in self.network.graph().vertices for address in vertex.addresses]

    def _survives(self):
        return self._rng.random() >= self.loss


@pytest.fixture
def ring():
    plant = Plant(RING)
    plant.run(10)
    return plant


def test_delays_leave_out_the_control_channel(ring):
    trunks = {(f"s{a}", f"s{b}"): ms for (a, b), ms in RING.items()}
    assert ring.links() == trunks | {(f"s{switch}", mac(switch)): 0 for switch in (1, 2, 3)}
    assert ring.hosts() == ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


def test_two_quick_cables_beat_one_slow_until_one_falls_silent(ring):
    assert ring.send(1, mac(3)) == [(1, 2, 3)]
    ring.cut = {1, 2}
    ring.run(3)
    assert ("s1", "s2") in ring.links()
    ring.run(2)
    assert ("s1", "s2") not in ring.links()
    assert (ring.send(1, mac(2)), ring.flooded_from(1)) == ([(1, 3, 2)], [2, 3])
    ring.cut = set()
    ring.run(3)
    assert (ring.send(1, mac(2)), ring.flooded_from(1)) == ([(1, 2)], [2, 3])


def test_a_port_that_goes_down_takes_its_link_at_once(ring):
    ring.network.port_down(End(2, 3))
    ring.tables = flows.plan(ring.network.survey())
    assert ring.send(1, mac(3)) == [(1, 3)]


@pytest.mark.parametrize("seed", range(10))
def test_after_heavy_loss_every_host_is_back_on_a_shortest_path(seed):
    rng, graph = Random(seed), networkx.connected_watts_strogatz_graph(9, 4, 0.4, seed=seed)
    plant = Plant({(a + 1, b + 1): rng.randint(1, 30) for a, b in graph.edges}, loss=0.8, seed=seed)
    plant.run(150)
    plant.loss = 0
    plant.run(40)
    truth = networkx.Graph([(*ends, {"weight": ms}) for ends, ms in plant.delays_ms.items()])
    assert len(plant.hosts()) == 9
    for one in truth:
        assert plant.flooded_from(one) == sorted(truth.nodes - {one})
        for other in truth.nodes - {one}:
            (path,) = plant.send(one, mac(other))
            assert networkx.path_weight(truth, path, "weight") == networkx.dijkstra_path_length(
                truth, one, other
            )


def test_a_host_that_was_silent_for_long_is_dropped_and_found_again(ring):
    ring.loss = 1
    ring.run(200)
    assert ring.hosts() == []
    ring.loss = 0
    ring.run(31)
    assert len(ring.hosts()) == 3


def test_a_restart_changes_no_flow_even_if_a_switch_is_late(ring):
    before = dict(ring.tables)
    ring.start(absent={2})
    for number in range(25):
        if number == 8:
            ring.dial(2)
        ring.run(1)
        assert ring.tables == before


def test_a_switch_that_stays_away_is_dropped_in_the_end(ring):
    ring.network.disconnect(2)
    ring.dialled.remove(2)
    ring.run(AWAY_ROUNDS)
    assert ring.send(1, mac(3)) == [(1, 2, 3)]
    ring.run(1)
    assert ring.send(1, mac(3)) == [(1, 3)]
    assert ring.hosts() == ["10.0.0.1", "10.0.0.3"]


@pytest.mark.parametrize(
    "frame", [b"", frames.probe(bytes(16)), arp_from(9)[:30], frames.who_has("10.0.0.9")]
)
def test_other_frames_make_no_link_and_no_host(ring, frame):
    before = ring.network.graph()
    ring.network.note_frame(End(1, HOST_PORT), frame, ring.now)
    ring.run(5)
    assert ring.network.graph() == before


def test_load_is_the_busier_direction_and_survives_a_counter_reset(ring):
    def load_after(*readings):
        for reading in readings:
            ring.network.note_counters(End(1, 2), *reading)
        return ring.network.graph().links[0].load

    assert load_after((0, 5000, 5000), (2, 5200, 5800)) == 0.4
    assert load_after((3, 0, 0)) == 0
    assert load_after((4, 9000, 0)) == 1
