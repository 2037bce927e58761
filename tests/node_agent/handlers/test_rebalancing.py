"""Work drifts back to where it is clearly better off, and otherwise stays where it is."""

import contextlib
import math
from dataclasses import replace

import pytest

from fogorch.client import DeniedError, InputError, NotFoundError, RebalanceError
from fogorch.records.tasks import Destination, MoveReason
from fogorch.rpc import calls
from fogorch.rpc.messages import MoveOrder, Query
from fogorch.spec.ranking import rank
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Mount, MountKind, Near, OnLoss
from node_agent.settings import LAN, WAN, Learning, Monitoring, Responses
from sim.stacks import MIB, compose_of, group_of_one
from tests.support.zones import Zones

MINUTE, HOUR, DAY = 60, 3600, 86400
SLOW = replace(WAN, probe_interval_s=60, sync_interval_s=120, suspicion_s=60, zone_grace_s=120, settle_s=5)
"""Few messages, so that hours pass quickly."""
QUIET = Monitoring(sample_s=60, step_s=600, detector="off")
NO_ROUNDS = Learning(round_every_s=30 * DAY)
RING = {("a", "x"): 1, ("x", "b"): 4, ("a", "c"): 25, ("c", "b"): 25, ("c", "x"): 60}
CAMERA = Near("camera:80", max_latency_ms=20)


@pytest.fixture
def make():
    def make(names, **options):
        fleet = Zones(names, **{"timing": SLOW, "monitoring": QUIET, "learning": NO_ROUNDS} | options)
        fleet.site_graph.site_of |= {"camera": "x"} if "delays_ms" in options else {}
        fleet.run_for(5 * MINUTE)
        return cleanup.enter_context(contextlib.closing(fleet))

    with contextlib.ExitStack() as cleanup:
        yield make


def app(name="app", *, replicas=1, memory_mib=0, **more):
    return replace(group_of_one(name, replicas=replicas, memory_mib=memory_mib), **more)


def watch(fleet, stack="shop"):
    """The fewest containers that run from now on is the least of what it returns."""
    counts = [len(fleet.running(stack))]
    for machine in fleet.machines.values():
        machine.engine.on_change.append(lambda: counts.append(len(fleet.running(stack))))
    return counts


def spilled(make, names="a1 f1", replicas=1, **options):
    """`shop` is in the fog, since `filler` had the room at home. That has just been removed."""
    fleet = make(names, **options)
    fleet.run("filler", via="a1", memory_mib=950, replicas=len(fleet.members("a")))
    fleet.run("shop", via="a1", replicas=replicas, memory_mib=100)
    fleet.run_for(5 * MINUTE)
    fleet.client().wait(fleet.client().remove("filler"))
    assert fleet.zones_of("shop") == "f" * replicas
    return fleet


def fled(make, **options):
    """`shop` has left zone b, which has just come back."""
    fleet = make("a1 b1 f1", **options)
    away = app(outlives_zone=True, constraints=(Constraint("node.zone", "a", negated=True),))
    fleet.run("shop", away, app("local"), via="a1")
    fleet.machines["b1"].power_off()
    fleet.run_for(15 * MINUTE)
    fleet.machines["b1"].engine.containers.clear()
    fleet.machines["b1"].engine.unpullable.add("app:1")
    fleet.machines["b1"].engine.images.clear()
    fleet.start("b1")
    fleet.run_for(2 * MINUTE)
    fleet.machines["b1"].engine.unpullable.clear()
    assert fleet.nodes_of("app") == ["f1"]
    return fleet


def test_work_that_fled_a_failed_zone_is_back_within_an_hour_and_never_stops(make):
    fleet = fled(make)
    counts = watch(fleet)
    fleet.run_for(10 * MINUTE)
    assert fleet.nodes_of("app") == ["f1"]
    fleet.run_for(45 * MINUTE)
    assert (fleet.nodes_of("app"), min(counts)) == (["b1"], 2)
    assert [e.message for e in fleet.events("rebalancing")] == [
        "shop/app/0 is offered to zone b: it belongs in zone b"
    ]


def test_work_that_spilled_over_comes_home_within_the_budget_and_rebalance_brings_the_rest(make):
    fleet = spilled(make, replicas=3, responses=Responses(moves_per_day=2))
    counts = watch(fleet)
    fleet.run_for(HOUR)
    assert sorted(fleet.zones_of("shop")) == [*"aaf"]
    assert "budget of 2 moves" in fleet.events("held-back")[0].message
    assert [move.state for move in fleet.client().rebalance().moves] == ["done"]
    assert (fleet.zones_of("shop"), min(counts)) == ("aaa", 3)


def test_replicas_that_doubled_up_while_a_node_was_down_spread_out_again(make):
    fleet = make("a1 a2 a3")
    fleet.run("shop", replicas=6)
    fleet.cut_off("a2")
    fleet.machines["a2"].engine.halt()
    fleet.run_for(20 * MINUTE)
    fleet.heal()
    fleet.run_for(5 * MINUTE)
    fleet.machines["a2"].engine.resume()
    fleet.run_for(MINUTE)
    assert fleet.nodes_of("app") == ["a1"] * 3 + ["a3"] * 3
    counts = watch(fleet)
    fleet.run_for(HOUR)
    assert (fleet.nodes_of("app"), min(counts)) == (["a1", "a1", "a2", "a2", "a3", "a3"], 6)


def test_work_that_was_placed_while_a_zone_was_away_spreads_to_it_with_the_fewest_moves(make):
    fleet = make("a1 b1 d1")
    fleet.machines["d1"].power_off()
    fleet.deploy("shop", app(replicas=4, spreads=True), via="a1")
    fleet.run_for(10 * MINUTE)
    fleet.start("d1")
    fleet.run_for(5 * MINUTE)
    (move,) = fleet.client().rebalance(dry_run=True).moves
    assert (move.to_zone, move.why) == ("d", "zone d has fewer replicas")
    fleet.run_for(55 * MINUTE)
    assert (sorted(map(fleet.zones_of("shop").count, "abd")), fleet.starts()) == ([1, 1, 2], 5)


def test_work_returns_to_a_lower_tier_of_its_own_zone(make):
    fleet = make("a1 a2", labels={"a2": {"tier": "cloud"}})
    fleet.run("shop")
    fleet.client().drain("a1", timeout_s=60)
    fleet.run_for(HOUR)
    assert fleet.host_of("shop") == "a2"
    fleet.client().uncordon("a1")
    fleet.run_for(HOUR)
    assert fleet.host_of("shop") == "a1"


@pytest.mark.parametrize(
    ("flapping", "how"),
    [("the home", "without power"), ("a follower", "without power"), ("a follower", "cut off")],
)
def test_a_zone_that_flaps_does_not_pull_work_back_and_forth(make, flapping, how):
    fleet = make("a1 b1 f1")
    away = () if flapping == "the home" else (Constraint("node.zone", "a", negated=True),)
    fleet.run("shop", app(outlives_zone=True, constraints=away), via="a1")
    fleet.run_for(5 * MINUTE)
    first, refuges = fleet.host_of("shop"), fleet.other_than(fleet.host_of("shop"))
    for _ in range(6):
        fleet.isolate(first[0]) if how == "cut off" else fleet.machines[first].power_off()
        fleet.run_for(10 * MINUTE)
        fleet.heal()
        fleet.start()
        fleet.run_for(50 * MINUTE)
    assert fleet.host_of("shop") != first
    assert sum(fleet.machines[node].engine.starts.total() for node in refuges) == 2
    fleet.run_for(DAY + HOUR)
    assert fleet.host_of("shop") == first


def test_a_home_that_is_cut_off_again_and_again_keeps_its_own_copy_running(make):
    fleet = make("a1 b1")
    fleet.run("shop", app(outlives_zone=True), via="a1")
    for _ in range(4):
        fleet.run_for(30 * MINUTE)
        assert fleet.host_of("shop") == "a1"
        fleet.isolate("a")
        fleet.run_for(15 * MINUTE)
        fleet.heal()
    assert fleet.machines["a1"].engine.starts.total() == 1


def test_a_node_that_flaps_gets_its_replica_back_only_once(make):
    fleet = make("a1 a2")
    fleet.run("shop", replicas=2)
    for _ in range(5):
        fleet.client().drain("a2", timeout_s=60)
        fleet.client().uncordon("a2")
        fleet.run_for(HOUR)
    assert len(fleet.events("rebalancing")) == 1


@pytest.mark.parametrize("is_fenced", [False, True])
def test_work_moves_when_a_cut_link_breaks_its_bound_and_back_when_that_is_mended(make, is_fenced):
    fleet = make("a1 a2 a3 b1 c1", delays_ms=RING, timing=WAN)
    if is_fenced:  # It stays in its zone, so that has a node on the other side.
        fleet.site_graph.site_of["a3"] = "b"
    fleet.run("shop", app(near=CAMERA, on_loss=OnLoss.FENCE if is_fenced else OnLoss.REPLACE), via="a1")
    first, counts = fleet.host_of("shop"), watch(fleet)
    fleet.site_graph.set_link("a", "x", is_up=False)
    fleet.run_for(20 * MINUTE)
    assert fleet.host_of("shop") == ("a3" if is_fenced else "b1")
    assert ({*counts}, fleet.client().tasks("shop")[0].detail) == ({0, 1} if is_fenced else {1, 2}, "")
    fleet.site_graph.set_link("a", "x", is_up=True)
    fleet.run_for(HOUR)
    assert fleet.host_of("shop")[0] == first[0]
    assert fleet.starts() == (2 if is_fenced else 3)


@pytest.mark.parametrize("has_data", [False, True])
def test_ps_and_why_say_that_a_bound_is_broken_while_the_work_cannot_move(make, has_data):
    fleet = make("a1 b1 c1", delays_ms=RING, timing=WAN)
    fleet.run("shop", replace(group_of_one("app", has_data=has_data), near=CAMERA), via="a1")
    if not has_data:
        fleet.client().cordon("b1")
    fleet.site_graph.set_link("a", "x", is_up=False)
    fleet.run_for(30 * MINUTE)
    broken, (task,) = (
        "it is 109 ms from camera, which breaks its bound of 20 ms",
        fleet.client().tasks("shop"),
    )
    assert (task.node, task.state, task.is_too_far, task.detail) == ("a1", "running", True, broken)
    assert broken in fleet.client().why("shop")[0].summary
    (move,) = fleet.client().rebalance("shop").moves
    assert (move.state, move.why) == ("staying", broken)
    assert ("it has data" if has_data else "zone b: 1 node closed to new work") in move.detail
    fleet.site_graph.set_link("a", "x", is_up=True)
    fleet.run_for(10 * MINUTE)
    assert (fleet.client().tasks("shop")[0].detail, fleet.starts()) == ("", 1)


def test_a_short_break_of_the_bound_moves_nothing(make):
    fleet = make("a1 b1 c1", delays_ms=RING, timing=WAN)
    fleet.run("shop", app(near=CAMERA), via="a1")
    for _ in range(4):
        fleet.site_graph.set_link("a", "x", is_up=False)
        fleet.run_for(4 * MINUTE)
        fleet.site_graph.set_link("a", "x", is_up=True)
        fleet.run_for(13 * MINUTE)
    assert fleet.starts() == 1


def test_rebalance_lists_each_move_and_then_makes_it_at_once(make):
    fleet = spilled(make, "a1 a2 f1", replicas=2)
    client, counts = fleet.client("f1"), watch(fleet)
    planned = client.rebalance(dry_run=True).moves
    assert {(m.state, m.node, m.to_zone, m.reason) for m in planned} == {("planned", "f1", "a", "return")}
    assert (sorted(move.to_node for move in planned), fleet.zones_of("shop")) == (["a1", "a2"], "ff")
    began_at, made = fleet.now, client.rebalance("shop").moves
    assert [(move.replica, move.to_node) for move in made if move.state == "done"] == fleet.running("shop")
    assert (fleet.zones_of("shop"), min(counts)) == ("aa", 2)
    assert fleet.now - began_at < 2 * MINUTE
    assert client.rebalance().moves == ()
    with pytest.raises(NotFoundError):
        client.rebalance("nothing")


def test_rebalance_names_a_zone_that_does_not_answer(make):
    fleet = fled(make, timing=LAN)
    fleet.machines["b1"].power_off()
    for stack in ("shop", None):
        with pytest.raises(RebalanceError, match="zone b does not answer") as caught:
            fleet.client("a1").rebalance(stack)
        assert [(m.state, m.detail) for m in caught.value.report.moves] == [("staying", "zone b: no answer")]


def test_rebalance_fails_if_the_new_copy_cannot_start_and_the_old_one_runs_on(make):
    fleet = spilled(make)
    fleet.machines["a1"].engine.images.clear()
    fleet.machines["a1"].engine.unpullable.add("app:1")
    counts = watch(fleet)
    with pytest.raises(RebalanceError, match=r"1 move could not be made .*could not start it"):
        fleet.client().rebalance(timeout_s=900)
    assert (fleet.zones_of("shop"), min(counts)) == ("f", 1)


def test_a_provider_rebalances_only_their_own_stacks_and_a_viewer_only_looks(make):
    fleet = make("a1 a2")
    acme, viewer = (fleet.client(user=fleet.add_user(*who)) for who in [["acme"], ["eve", "viewer"]])
    fleet.client().cordon("a2")
    acme.wait(acme.deploy(compose_of("acme-shop", app(replicas=2))))
    fleet.run("shop", replicas=2)
    fleet.client().uncordon("a2")
    fleet.run_for(10)
    assert [move.stack for move in viewer.rebalance(dry_run=True).moves] == ["acme-shop", "shop"]
    for denied in (
        viewer.rebalance,
        lambda: acme.rebalance("shop"),
        lambda: acme.rebalance("shop", dry_run=True),
    ):
        with pytest.raises(DeniedError):
            denied()
    for user, stack in [(viewer, "shop"), (acme, "shop"), (acme, "")]:
        with pytest.raises((DeniedError, InputError)):
            user._connection.call(calls.REBALANCE, Query(stack))
    assert [(move.stack, move.state) for move in acme.rebalance().moves] == [("acme-shop", "done")]
    assert fleet.running("shop") == [(0, "a1"), (1, "a1")]


def test_data_jobs_fenced_work_and_what_a_user_has_moved_all_stay(make):
    fleet = make("a1 a2 f1")
    db, job = group_of_one("db", replicas=2, has_data=True), app("job", replicas=2)
    cache = replace(group_of_one("cache", replicas=2, has_data=True), on_loss=OnLoss.REPLACE)
    job = replace(job, services=(replace(job.services[0], is_job=True),))
    fleet.client().cordon("a2")
    fleet.deploy("shop", db, cache, job, app("till", replicas=2, on_loss=OnLoss.FENCE), app(), via="a1")
    fleet.run_for(MINUTE)
    fleet.client().move("shop", "app", to="f1")
    fleet.client().uncordon("a2")
    fleet.run_for(2 * HOUR)
    assert (fleet.client().rebalance().moves, fleet.starts()) == ((), 10)


def test_work_that_mounts_a_path_moves_only_to_a_node_that_has_it(make):
    fleet = make("a1 a2 a3")
    group = app(replicas=3)
    mounts = (Mount(MountKind.BIND, "/srv/maps", "/maps", read_only=True),)
    fleet.machines["a1"].engine.paths = {"/srv/maps"}
    fleet.run("shop", replace(group, services=(replace(group.services[0], mounts=mounts),)))
    fleet.machines["a3"].engine.paths = {"/srv/maps"}
    assert [move.to_node for move in fleet.client().rebalance().moves] == ["a3"]


def test_work_that_another_must_run_beside_moves_only_where_both_fit(make):
    fleet = make("a1 f1")
    for name in ("one", "two"):
        fleet.run(name, via="a1", memory_mib=500)
    fleet.run("shop", app(memory_mib=300), app("helper", memory_mib=300, beside=("app",)), via="a1")
    fleet.client().wait(fleet.client().remove("one"))
    assert {move.state for move in fleet.client().rebalance().moves} == {"staying"}
    fleet.client().wait(fleet.client().remove("two"))
    fleet.client().rebalance()
    fleet.run_for(2 * MINUTE)
    assert fleet.zones_of("shop") == "aa"


@pytest.mark.parametrize("is_full", [False, True])
def test_a_steady_fleet_makes_no_move_in_a_week(make, is_full):
    """When it is full, its spilled and doubled work would find room at home each night."""
    delays_ms = {("a", "x"): 5, ("f", "x"): 4, ("a", "f"): 3}
    timing = replace(SLOW, probe_interval_s=900, sync_interval_s=1800, retry_s=120)
    fleet = make(
        "a1 a2 f1", delays_ms=delays_ms, timing=timing, monitoring=Monitoring(300, 1800, detector="off")
    )

    def set_time_of_day():
        share = (1 + math.cos(2 * math.pi * (fleet.now - began_at) / DAY)) / 2
        for name, machine in fleet.machines.items():
            others = 780 * is_full * (name[0] == "a")
            machine.meter.load = Resources(int(2200 * share), int(others * share * MIB))
            machine.meter.behaviour = lambda _: {"cpu": 0.1 * share, "memory": (10 + 10 * share) * MIB}

    began_at = fleet.now
    set_time_of_day()
    fleet.run_for(HOUR)
    groups = [app("web", replicas=3), app("wide", replicas=4, spreads=True), app("cam", near=CAMERA)]
    fleet.deploy("shop", *groups, via="a1")
    fleet.deploy("big", via="a1", replicas=2, memory_mib=300)
    fleet.run_for(10 * MINUTE)
    assert (len(fleet.running("shop")), len(fleet.running("big"))) == (8, 2)
    starts = fleet.starts()
    assert ("f" in fleet.zones_of("big")) == is_full
    for _ in range(7 * 24):
        set_time_of_day()
        fleet.run_for(HOUR)
    assert fleet.starts() == starts


def test_work_that_is_in_place_causes_no_bid_requests(make):
    fleet = make("a1 a2 b1", delays_ms=RING)
    far = app("far", constraints=(Constraint("node.zone", "b"),), replicas=2)
    fleet.run(
        "shop", app(replicas=2), far, app("cam", near=CAMERA), app("wide", replicas=2, spreads=True), via="a1"
    )
    fleet.network.calls.clear()
    fleet.run_for(4 * HOUR)
    assert [fleet.network.calls[call.name] for call in (calls.ASK, calls.REQUEST_ZONE_BIDS)] == [0, 0]


@pytest.mark.parametrize("event", ["a restart", "a deploy", "an update", "work leaves"])
def test_a_lull_brings_spilled_work_home_only_if_other_work_has_left(make, event):
    fleet = make("a1 f1")
    fleet.run("other", group_of_one("db", has_data=True), via="a1")
    fleet.machines["a1"].meter.load = Resources(cpu_millis=4000)
    fleet.run_for(10 * MINUTE)
    fleet.run("shop", via="a1")
    fleet.run_for(2 * HOUR)
    fleet.machines["a1"].meter.load = Resources()
    fleet.run_for(HOUR)
    assert fleet.host_of("shop") == "f1"
    match event:
        case "a restart":
            fleet.stop_agent("f1")
            fleet.start("f1")
        case "a deploy":
            fleet.run("third", via="a1")
        case "an update":
            fleet.run("other", group_of_one("db", has_data=True, memory_mib=10), via="a1")
        case "work leaves":
            fleet.client().remove("other")
    fleet.run_for(HOUR)
    assert fleet.host_of("shop") == ("a1" if event == "work leaves" else "f1")


def test_work_that_fled_is_back_within_an_hour_although_its_steward_restarts(make):
    fleet = fled(make)
    fleet.stop_agent("f1")
    fleet.start("f1")
    fleet.run_for(55 * MINUTE)
    assert fleet.nodes_of("app") == ["b1"]


@pytest.mark.parametrize("other", ["a2", "f1"])
@pytest.mark.parametrize("tie", ["a companion with data", "a path"])
def test_shedding_keeps_to_the_rules_of_rebalancing(make, other, tie):
    fleet, groups = make(f"a1 {other}"), [app()]
    if tie == "a path":
        mounts = (Mount(MountKind.BIND, "/srv/maps", "/maps", read_only=True),)
        groups = [app(services=(replace(app().services[0], mounts=mounts),))]
        fleet.machines["a1"].engine.paths = {"/srv/maps"}
    else:
        groups.append(replace(group_of_one("db", has_data=True), beside=("app",)))
    fleet.client().cordon(other)
    fleet.run("shop", *groups, via="a1")
    fleet.client().uncordon(other)
    fleet.machines["a1"].meter.load = Resources(cpu_millis=4000)
    fleet.run_for(HOUR)
    assert fleet.nodes_of("app") == ["a1"]
    fleet.machines[other].engine.paths = {"/srv/maps"}
    fleet.run_for(HOUR)
    assert fleet.nodes_of("app") == [other if tie == "a path" else "a1"]


def test_rebalance_names_a_silent_zone_that_spread_work_would_use(make):
    fleet = make("a1 d1")
    fleet.machines["d1"].power_off()
    fleet.deploy("shop", app(replicas=4, spreads=True), via="a1")
    fleet.run_for(10 * MINUTE)
    with pytest.raises(RebalanceError, match="zone d does not answer"):
        fleet.client("a1").rebalance("shop")


@pytest.mark.parametrize("via", ["a1", "a2", "a3"])
def test_rebalance_works_through_any_node(make, via):
    fleet = make("a1 a2 a3")
    fleet.client().cordon("a2")
    fleet.run("shop", replicas=3)
    fleet.client().uncordon("a2")
    assert [(move.to_node, move.state) for move in fleet.client(via).rebalance().moves] == [("a2", "done")]


@pytest.mark.parametrize(
    ("by_steward", "on_loss", "zone", "refusal"),
    [
        (False, OnLoss.REPLACE, "a", "is not the steward of shop"),
        (True, OnLoss.FENCE, "a", "it is fenced"),
        (True, OnLoss.FENCE, "b", "it may not leave its zone"),
    ],
)
def test_a_host_takes_only_its_stewards_orders_and_checks_them(make, by_steward, on_loss, zone, refusal):
    fleet = make("a1 a2 a3 b1")
    fleet.run("shop", app(on_loss=on_loss), via="a1")
    host, caller = fleet.host_of("shop"), rank("shop", ["a1", "a2", "a3"])[0 if by_steward else 1]
    to = Destination(
        zone, next(node for node in fleet.other_than(host) if node[0] == zone), MoveReason.LATENCY
    )
    answer = fleet.as_node(caller, host, calls.OFFER, MoveOrder("shop", "app", 0, 1, to, "", is_by_user=True))
    fleet.run_for(10 * MINUTE)
    assert refusal in answer.obstacle
    assert fleet.starts() == 1
