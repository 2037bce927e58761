"""Stories about several zones, on virtual time."""

import asyncio
import contextlib
from dataclasses import replace
from itertools import count

import pytest

from controller.estimator.rounds import Policy
from fogorch.client import DeniedError, InputError, NotFoundError, UnreachableError
from fogorch.codec import wire
from fogorch.records.members import ControllerRecord
from fogorch.records.topology import STALE_S, Link, Pulse, Topology, Vertex
from fogorch.records.users import Account
from fogorch.records.zones import DirectorySync, zone_key
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.spec.stack import Constraint, Dependency, Near, Restart
from node_agent.scheduler.cross_zone import CrossZoneScheduler
from node_agent.transport.interface import Peer
from node_agent.zones.homes import HomeLocator
from sim.safety import Safety
from sim.stacks import compose_of, group_of_one
from sim.world import SimConnection
from tests.support.stories import StoryZone
from tests.support.zones import Zones

SPINE = {("a", "f"): 2, ("b", "f"): 30, ("f", "c"): 20}


@pytest.fixture
def make():
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(contextlib.closing(Zones(*args, **options)))


@pytest.fixture
def fleet(make):
    return make("a1 a2 a3 b1 b2 f1 f2 c1")


def group(name="app", *, where=(), shape=None, **more):
    constraints = tuple(Constraint(*text.replace("!", "=").split("=="), "!" in text) for text in where)
    return replace(group_of_one(name, **shape or {}), constraints=constraints, **more)


def test_a_node_of_another_zone_that_joins_right_after_the_first_node_starts_finds_the_fleet():
    with contextlib.closing(StoryZone(seed=0, encoded=True)) as fleet:
        fleet.add("a1", zone="a")
        Safety(fleet)
        fleet.start()
        fleet.join("b1", fleet.client().token(zone="b"), join_endpoint="a1")
        fleet.run_for(15)
        for via in ("a1", "b1"):
            assert sorted(node.name for node in fleet.client(via).nodes()) == ["a1", "b1"]


def agent_of(fleet, node):
    return fleet.machines[node].agent


def test_a_node_knows_only_its_own_zone_and_still_answers_for_the_fleet(fleet):
    fleet.run("shop", via="b1", replicas=2)
    assert sorted(agent_of(fleet, "a2").membership.members) == ["a1", "a2", "a3"]
    assert "shop" not in agent_of(fleet, "a2").records.instances
    for via in fleet.machines:
        client = fleet.client(via, forgetful=True)
        assert sorted(node.name for node in client.nodes()) == sorted(fleet.machines)
        assert [(task.zone, task.state) for task in client.tasks()] == [("b", "running")] * 2
        assert client.tasks("shop") == client.tasks()
        assert [len(placement.bids) for placement in client.why("shop")] == [2, 2]
        assert "started" in {event.kind for event in client.events("shop").events}
        assert len(client.estimator().learners) == 8
    fleet.run_for(6)
    client = fleet.client("c1", forgetful=True)
    assert sorted(row.node for row in client.usage("shop").rows) == ["b1", "b2"]
    assert [advice.service for advice in client.advise("shop").services] == ["app"]
    client.wait(client.scale("shop", {"app": 3}))
    assert fleet.zones_of("shop") == "bbb"
    client.wait(client.remove("shop"))
    assert fleet.running("shop") == []
    with pytest.raises(NotFoundError, match="no stack 'nothing'"):
        client.tasks("nothing")


@pytest.mark.parametrize(
    ("where", "zones"),
    [("node.zone==b", "bb"), ("node.tier==cloud", "cc"), ("node.tier!=edge", "ff"), ("node.name==b2", "bb")],
)
def test_constraints_reach_into_other_zones(fleet, where, zones):
    fleet.run("shop", group(where=[where], replicas=2), group("local"), via="a1")
    assert sorted(fleet.zones_of("shop")) == sorted("a" + zones)


def test_work_spills_over_to_the_nearest_zone_with_room_and_waits_with_every_zones_reason(make):
    fleet = make("a1 a2 b1 f1 c1", delays_ms=SPINE)
    for replicas, zones in enumerate(["a", "aa", "aaf", "aafc", "aafcb"], 1):
        preview = fleet.client("a1").preview(
            compose_of("big", group_of_one("app", replicas=replicas, memory_mib=700))
        )
        fleet.run("big", via="a1", replicas=replicas, memory_mib=700)
        assert fleet.zones_of("big") == zones
        assert preview.placements[-1].node[0] == zones[-1]
    fleet.deploy("big", via="c1", replicas=6, memory_mib=700)
    fleet.run_for(20)
    (reason,) = fleet.waiting("big")
    assert reason.startswith("2 nodes short of memory; ")
    assert "zone" in reason
    fleet.enrol("d1")
    fleet.start("d1")
    fleet.run_for(60)
    assert fleet.zones_of("big") == "aafcbd"


def test_at_equal_distance_the_edge_fills_before_the_fog_and_that_before_the_cloud(make):
    fleet = make("a1 c1 f1 b1")
    fleet.run("big", via="a1", replicas=4, memory_mib=700)
    assert fleet.zones_of("big") == "abfc"


def test_tiers_fill_in_order_within_a_zone_too(make):
    fleet = make("a1 a2 a3", labels={"a1": {"tier": "cloud"}, "a2": {"tier": "fog"}})
    fleet.run("big", replicas=3, memory_mib=700)
    assert [node for _, node in fleet.running("big")] == ["a3", "a2", "a1"]


def test_spread_work_goes_to_the_zone_with_the_fewest_copies(fleet):
    fleet.run("wide", group(replicas=5, spreads=True, where=["node.tier!=cloud"]), via="a1")
    assert sorted(map(fleet.zones_of("wide").count, "abf")) == [1, 2, 2]
    fleet.client().wait(fleet.client().scale("wide", {"app": 6}))
    assert sorted(fleet.zones_of("wide")) == [*"aabbff"]


def test_a_global_service_runs_in_every_zone_that_suits_it_and_in_those_that_join(fleet):
    fleet.run("probe", group(everywhere=True, where=["node.tier==edge"]), via="f1")
    assert fleet.zones_of("probe") == "aaabb"
    fleet.enrol("d1")
    fleet.start("d1")
    fleet.run_for(40)
    assert fleet.zones_of("probe") == "aaabbd"
    fleet.client("c1").wait(fleet.client("c1").remove("probe"))
    assert fleet.running("probe") == []


def test_a_zone_that_is_cut_off_heals_its_slots_alone_and_later_pulls_what_it_missed(fleet):
    far = group(where=["node.zone==b"])
    fleet.run("shop", far, group("local"), via="a1")
    fleet.isolate("b")
    (host,) = {node for _, node in fleet.running("shop") if node[0] == "b"}
    fleet.machines[host].power_off()
    fleet.deploy("shop", group(where=["node.zone==b"], shape={"image": "app:2"}), group("local"), via="a1")
    fleet.run_for(100)
    (heir,) = {"b1", "b2"} - {host}
    assert [launch.service.image for launch in fleet.machines[heir].engine.launches.values()] == ["app:1"]
    assert next((t.state, t.detail) for t in fleet.client("a2").tasks("shop")) == (
        "unknown",
        "zone b does not answer",
    )
    assert [task.state for task in fleet.client(heir).tasks("shop")] == ["running", "unknown"]
    silent = []
    assert len(fleet.client("a2").nodes(on_silence=silent.extend)) == 6
    assert silent == ["zone b"]
    with pytest.raises(UnreachableError, match="zone a does not answer, and it is the home of shop"):
        fleet.client(heir).remove("shop")
    fleet.heal()
    fleet.run_for(30)
    assert [launch.service.image for launch in fleet.machines[heir].engine.launches.values()] == ["app:2"]


def test_no_fenced_stack_is_stored_without_voters_because_its_home_was_silent_for_a_moment(
    fleet, monkeypatch
):
    def call(connection, call, argument, usual=SimConnection.call):
        if call is calls.RELAY and calls.LIST_NODES.name.encode() in argument.payload:
            fleet.isolate("b")
        try:
            return usual(connection, call, argument)
        finally:
            fleet.heal()

    monkeypatch.setattr(SimConnection, "call", call)
    with pytest.raises(UnreachableError, match="zone b does not answer, so no voters can be chosen"):
        fleet.client("a1").deploy(compose_of("till", group_of_one("app", is_fenced=True)), zone="b")


def test_a_removal_reaches_a_zone_that_was_away_and_then_the_zones_fall_silent(fleet):
    fleet.run("shop", group(where=["node.zone==b"]), group("local"), via="a1")
    fleet.isolate("b")
    fleet.client("a1").remove("shop")
    fleet.run_for(300)
    assert fleet.zones_of("shop") == "b"
    fleet.heal()
    fleet.run_for(120)
    assert fleet.running("shop") == []
    fleet.network.calls.clear()
    fleet.run_for(120)
    assert fleet.network.calls["Deliver"] == 0


@pytest.mark.parametrize("lost", ["a", "b"], ids=["the home", "a follower"])
@pytest.mark.parametrize("opts_in", [True, False])
def test_a_lost_zones_work_is_replaced_only_if_it_asks_and_the_older_copy_stays(fleet, lost, opts_in):
    fleet.run(
        "shop", group(replicas=2, spreads=True, outlives_zone=opts_in, where=["node.tier==edge"]), via="a1"
    )
    before = fleet.running("shop")
    fleet.isolate(lost)
    fleet.run_for(20)
    assert fleet.running("shop") == before
    fleet.run_for(60)
    assert [replica for replica, node in fleet.running("shop") if node[0] != lost] == (
        [0, 1] if opts_in else [replica for replica, node in before if node[0] != lost]
    )
    fleet.heal()
    fleet.run_for(60)
    assert fleet.running("shop") == before


def test_a_zone_stands_by_for_a_stack_that_fits_at_home(fleet):
    fleet.run("shop", group(outlives_zone=True), via="a1")
    fleet.run_for(5)
    for node in fleet.members("a"):
        fleet.machines[node].power_off()
    fleet.run_for(60)
    assert fleet.zones_of("shop") == "b"
    assert [task.state for task in fleet.client("b1").tasks("shop")] == ["running"]
    fleet.start()
    fleet.run_for(60)
    assert fleet.zones_of("shop") == "a"


def test_data_is_bound_in_another_zone_stays_there_and_moves_only_by_hand(fleet):
    fleet.run("shop", group("db", shape={"has_data": True}, where=["node.tier!=edge"]), group(), via="a1")
    (host,) = {node for _, node in fleet.running("shop") if node[0] == "f"}
    for node in fleet.members("f"):
        fleet.machines[node].power_off()
    fleet.run_for(200)
    assert fleet.zones_of("shop") == "a"
    fleet.start()
    fleet.run_for(30)
    assert host in dict.fromkeys(node for _, node in fleet.running("shop"))
    client = fleet.client("b1")
    client.wait(client.move("shop", "db", to="c1", allow_empty=True))
    assert fleet.zones_of("shop") == "ac"


@pytest.mark.parametrize("leaves_by", ["rm", "move"])
def test_rm_with_volumes_reaches_a_zone_that_the_stack_has_left(fleet, leaves_by):
    client = fleet.client("a1")
    fleet.run("shop", group("db", shape={"has_data": True}), via="a1")
    client.wait(client.move("shop", "db", to="c1", allow_empty=True))
    client.wait(
        client.remove("shop") if leaves_by == "rm" else client.move("shop", "db", to="a2", allow_empty=True)
    )
    fleet.run_for(120)
    assert fleet.machines["c1"].engine.volumes
    client.remove("shop", volumes=True)
    fleet.run_for(120)
    assert not any(machine.engine.volumes for machine in fleet.machines.values())
    fleet.network.calls.clear()
    fleet.run_for(120)
    assert fleet.network.calls["Deliver"] == 0


def test_a_zone_that_was_let_go_and_is_away_holds_nothing_up_and_deletes_when_it_returns(fleet):
    client = fleet.client("a1")
    fleet.run("shop", group("db", shape={"has_data": True}, where=["node.tier==cloud"]), via="a1")
    client.wait(client.remove("shop"))
    fleet.run_for(120)
    fleet.machines["c1"].power_off()
    client.remove("shop", volumes=True)
    fleet.run_for(120)
    fleet.run("shop", group(where=["node.zone!=c"]))
    client.wait(client.restart("shop"), timeout_s=15)
    fleet.start("c1")
    fleet.run_for(120)
    assert not fleet.machines["c1"].engine.volumes


def test_data_spreads_over_zones(fleet):
    fleet.run("shop", group("db", shape={"has_data": True, "replicas": 4}, spreads=True), via="a1")
    assert sorted(fleet.zones_of("shop")) == [*"abcf"]


@pytest.mark.parametrize("how", ["move", "constraint"])
def test_work_changes_zone_without_a_moment_in_which_it_does_not_run(fleet, how):
    fleet.run("shop", via="a1")
    seen = set()
    for machine in fleet.machines.values():
        machine.engine.on_change.append(lambda: seen.add(fleet.zones_of("shop")))
    client = fleet.client("c1")
    if how == "move":
        client.wait(client.move("shop", "app", to="b2"))
    else:
        fleet.run("shop", group(where=["node.name==b2"]), via="c1")
    assert (fleet.host_of("shop"), seen) == ("b2", {"a", "ab", "b"})


def test_a_service_waits_for_one_in_another_zone(fleet):
    setup, app = group("setup", where=["node.zone==c"]), group()
    setup = replace(setup, services=(replace(setup.services[0], restart=Restart.NO),))
    app = replace(
        app, services=(replace(app.services[0], depends_on=(Dependency("setup", completed=True),)),)
    )
    fleet.deploy("shop", setup, app, via="a1")
    fleet.run_for(30)
    assert fleet.zones_of("shop") == "c"
    fleet.machines["c1"].engine.exit(next(iter(fleet.machines["c1"].engine.containers)), 0)
    fleet.run_for(15)
    assert fleet.zones_of("shop") == "a"


def test_a_stack_has_one_home_for_life(fleet):
    client = fleet.client("a1")
    client.deploy(compose_of("asked", group()), zone="f")
    client.deploy(compose_of("pinned", group(where=["node.zone==b"])))
    assert (
        "asked" in agent_of(fleet, "f1").records.instances,
        "pinned" in agent_of(fleet, "b1").records.instances,
    ) == (True, True)
    client.remove("asked")
    with pytest.raises(InputError, match="the home of asked is zone f for life"):
        client.deploy(compose_of("asked", group()), zone="a")
    with pytest.raises(NotFoundError, match="no zone 'nowhere'"):
        client.deploy(compose_of("other", group()), zone="nowhere")


def test_a_user_finds_the_home_through_a_zone_that_has_not_heard_of_the_stack(make, monkeypatch):
    fleet = make("a1 b1")
    fleet.run("shop", via="a1")
    monkeypatch.setattr(HomeLocator, "home_of", lambda *_: asyncio.sleep(0, ("", ())))
    fleet.client("b1").remove("shop")
    fleet.run_for(30)
    assert (fleet.running("shop"), fleet.events("name-clash")) == ([], [])


def test_zones_that_found_one_name_apart_are_warned_and_keep_both(make):
    fleet = make("a1 b1")
    fleet.isolate("a")
    receipts = [fleet.client(via, forgetful=True).deploy(compose_of("shop", group())) for via in ("a1", "b1")]
    assert all("may know a stack named shop" in receipt.warnings[0] for receipt in receipts)
    fleet.heal()
    fleet.run_for(90)
    assert fleet.zones_of("shop") == "ab"
    assert "each have a stack shop" in fleet.events("name-clash")[0].message


def test_taints_and_tokens_reach_their_zones(fleet):
    client = fleet.client("c1")
    client.taint("b2", "busy")
    fleet.run_for(1)
    assert fleet.taints("b2") == ["busy:refuse"]
    client.untaint("b2", "busy")
    client.token()
    assert any(key.startswith("invitation/") for key in agent_of(fleet, "a1").records.entries)
    fleet.run_for(1)
    assert fleet.taints("b2") == []


def test_only_gateways_need_a_way_out_and_the_next_takes_over(make):
    join_endpoints = ["a2", "a3", "b2"]
    fleet = make("a2 a1 a3 a4 b2 b1 b3", labels={name: {"gateway": "true"} for name in join_endpoints})
    for inner in fleet.other_than(*join_endpoints):
        fleet.partition([inner], [name for name in fleet.machines if name[0] != inner[0]])
    fleet.run("one", group(where=["node.zone==b"]), group("local"), via="a1")
    fleet.machines[agent_of(fleet, "a1").membership.gateways[0]].power_off()
    fleet.run_for(10)
    fleet.run("two", group(where=["node.zone==a"]), group("local"), via="b1")
    assert (sorted(fleet.zones_of("two")), len(fleet.client("a4").tasks("two"))) == ([*"ab"], 2)


def test_nodes_that_join_a_new_zone_at_once_find_each_other(fleet):
    for name in ("d1", "d2", "d3"):
        fleet.enrol(name)
        contacts = [
            signed for signed in fleet.machines["a2"].enrolment.first_contacts if signed.kind == "ZoneCard"
        ]
        fleet.machines[name].enrolment = replace(fleet.machines[name].enrolment, first_contacts=contacts)
    fleet.start()
    fleet.run_for(10)
    assert [sorted(agent_of(fleet, node).membership.present) for node in fleet.members("d")] == [
        ["d1", "d2", "d3"]
    ] * 3


def test_among_many_zones_a_stack_is_found_by_asking_three_even_after_more_have_joined(make):
    fleet = make(" ".join(f"z{number}n1" for number in range(12)))
    for number in range(12):
        fleet.deploy(f"s{number}", via=f"z{number}n1")
    for number in range(12, 30):
        fleet.enrol(f"z{number}n1")
    fleet.start()
    fleet.run_for(60)
    fleet.network.calls.clear()
    assert [fleet.client("z29n1").tasks(f"s{number}")[0].zone for number in range(12)] == [
        f"z{n}n" for n in range(12)
    ]
    assert fleet.network.calls["Deliver"] <= 12 * 4 + len(fleet.machines)  # And a handshake with each zone.
    assert len(agent_of(fleet, "z29n1").records.other_zones) == 8


def test_a_new_partner_does_not_send_a_gateway_the_zone_records_that_it_already_has(make):
    fleet = make(" ".join(f"z{number}n1" for number in range(60)), checked=False)
    fleet.run_for(60)
    gateway, largest = fleet.machines["z0n1"].agent._gateway, {}
    all_zone_records = sum(len(wire.encode(entry.signed)) for entry in gateway.directory.entries.values())
    missed = next(zone for zone in gateway.directory.zone_records if zone not in ("z0n", *gateway._cursors))
    gateway.directory.drop(lambda entry: entry.key == zone_key(missed))
    gateway._cursors.clear()

    def measure(source, call, data):
        largest[call] = max(largest.get(call, 0), len(data))
        return data

    fleet.network.tamper = measure
    fleet.loop.run(gateway.read_partners())
    assert zone_key(missed) in gateway.directory.entries
    assert largest[calls.SYNC_DIRECTORY] < all_zone_records / 20


def test_a_zone_that_was_away_gets_a_record_that_says_the_same_under_a_new_key(make, tmp_path):
    fleet = make("a1 b1 d1 e1", checked=False)
    cloud = fleet.add_controller("cloud", Policy())
    fleet.run_for(40)
    fleet.isolate("e")
    fleet.client("a1").remove_node("cloud")
    fleet.run_for(20)
    cloud.kill()
    fleet.add_controller("cloud", Policy())
    for number in range(10):  # So many that the zone must list what it holds.
        fleet.client("a1").add_user(f"user{number}", "viewer", tmp_path / str(number))
    fleet.heal()
    fleet.run_for(120)
    assert agent_of(fleet, "e1").records.all(ControllerRecord)


@pytest.mark.parametrize("is_news", [False, True])
def test_a_partner_whose_log_never_ends_does_not_keep_a_gateway_from_the_others(make, tmp_path, is_news):
    fleet, numbers = make("a1 b1 e1", checked=False), count(100)
    store = agent_of(fleet, "e1").records
    zone_record = store.entries[zone_key("e")].record

    def answer(question, capacities):
        entry = store.sign(replace(zone_record, number=next(numbers) if is_news else 0))
        return DirectorySync(records={entry.key: entry.signed}, has_more=True)

    fleet.machines["e1"].agent._gateway.directory.answer = answer
    fleet.run_for(15)
    fleet.client("a1").add_user("late", "viewer", tmp_path / "late.toml")
    fleet.run_for(15)
    assert "late" in [entry.record.name for entry in agent_of(fleet, "b1").records.all(Account)]


def test_a_node_cannot_meddle_in_another_zone(fleet):
    thief = fleet.machines["b1"].identity
    with pytest.raises(DeniedError, match="not of the zone a"):
        fleet.loop.run(fleet.network.call(thief, Peer("a1", "a1:7400"), calls.READ_TASKS, Nothing(), 5))


@pytest.mark.parametrize(
    ("near", "zone"), [(Near("camera:80"), "b"), (Near(node="c1"), "c"), (Near(service="db"), "f")]
)
def test_work_lands_nearest_its_endpoint_by_measured_round_trips(make, near, zone):
    fleet = make("a1 a2 b1 b2 f1 c1", delays_ms=SPINE)
    fleet.site_graph.site_of["camera"] = "b"
    tasks = fleet.run("shop", group(near=near), group("db", where=["node.tier==fog"]), via="a1")
    assert tasks[0].zone == zone
    assert "near" in fleet.client().why("shop", "app")[0].bids[0].scores[0].terms


def test_work_does_not_spill_beyond_its_latency(make):
    fleet = make("a1 b1 f1 c1", delays_ms=SPINE)
    fleet.site_graph.site_of["camera"] = "a"
    near = Near("camera:80", max_latency_ms=10)
    fleet.deploy("shop", group(near=near, shape={"replicas": 3, "memory_mib": 700}), via="c1")
    fleet.run_for(10)
    assert fleet.zones_of("shop") == "af"
    assert fleet.waiting("shop")[0].startswith("1 node over 10 ms from camera; zone")


def test_a_graph_reaches_every_zone_and_gives_way_to_measurements_when_its_source_falls_silent(make):
    fleet = make("a1 b1 f1 c1", delays_ms=SPINE)
    fleet.site_graph.site_of["camera"] = "b"
    vertices = (
        *(Vertex(node, addresses=(node,)) for node in fleet.machines),
        Vertex("camera", True, ("camera",)),
    )
    links = tuple(Link(node, "camera", 1 if node == "c1" else 50) for node in fleet.machines)
    heard = fleet.publish(Topology("sdn", 1, vertices, links), to="a1")
    assert (heard.number, heard.hosts) == (1, ("a1",))

    def next_zone(stack):
        return fleet.run(stack, group(near=Near("camera:80")), via="f1")[0].zone

    fleet.run_for(STALE_S - 30)
    assert next_zone("one") == "c"
    fleet.publish(Pulse("sdn", 2), to="a1")
    fleet.run_for(STALE_S - 30)
    assert next_zone("two") == "c"
    fleet.run_for(60)
    assert next_zone("three") == "b"
    report = fleet.client("f1").topology()
    assert [graph.is_stale for graph in report.graphs] == [True]
    assert report.round_trips_ms == {"a1": 5, "b1": 61, "c1": 41}
    fleet.client("a1").remove_node("sdn")
    fleet.run_for(30)
    assert not fleet.client("f1").topology().graphs


def test_the_zone_that_stands_by_for_near_work_is_one_that_is_near_enough(make):
    fleet = make("a1 b1 d1 e1", delays_ms={("a", "x"): 2, ("x", "d"): 8, ("a", "b"): 9, ("a", "e"): 9})
    fleet.site_graph.site_of["10.0.0.9"] = "x"
    fleet.run("cam", group(near=Near("10.0.0.9:80", max_latency_ms=20), outlives_zone=True), via="a1")
    fleet.run_for(5)
    fleet.machines["a1"].power_off()
    fleet.run_for(50)
    assert fleet.zones_of("cam") == "d"


def test_a_slot_that_finds_room_at_home_while_other_zones_are_asked_stays_there(make):
    fleet = make("a1 b1 c1", delays_ms={("a", "b"): 1, ("a", "c"): 20})
    fleet.run("old", via="a1", memory_mib=800)
    fleet.isolate("b")
    fleet.deploy("new", via="a1", memory_mib=800)
    fleet.client("a1").remove("old")
    fleet.run_for(30)
    assert fleet.zones_of("new") == "a"
    assert fleet.starts() == 2


def test_a_lost_zone_that_comes_back_while_others_are_asked_keeps_its_slot(make, monkeypatch):
    fleet, request_bids = make("a1 a2 b1"), CrossZoneScheduler.request_bids
    one_per_node = {"memory_mib": 600}
    fleet.run("shop", group(replicas=2, shape=one_per_node, spreads=True, outlives_zone=True), via="a1")

    async def heal_meanwhile(cross_zone, question):
        bids = await request_bids(cross_zone, question)
        fleet.heal()
        return bids

    monkeypatch.setattr(CrossZoneScheduler, "request_bids", heal_meanwhile)
    fleet.isolate("b")
    fleet.run_for(60)
    assert not fleet.network.cuts
    assert not [e for e in fleet.client("a1").events("shop").events if "zone a gets" in e.message]
