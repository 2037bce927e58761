"""Stories about nodes of 4 GiB that run out of memory."""

import contextlib
from dataclasses import replace

import pytest

from fogorch.spec.resources import Resources
from node_agent.runtime.interface import ContainerKey, OomCause
from node_agent.settings import LAN, WAN, Monitoring, Responses
from sim.stacks import MIB, group_of_one
from tests.support.zones import Zones

both_presets = pytest.mark.parametrize("timing", [LAN, WAN], ids=["lan", "wan"])


@pytest.fixture
def crowded(make_zone):
    """Everything runs on a. Services use the MiB in `sizes`, and `kills` has (time, node, service)."""

    def crowded(*groups, nodes="abc", timing=LAN, **responses):
        rules = {"responses": Responses(**responses), "monitoring": Monitoring(detector="off")}
        zone = make_zone(nodes, timing=timing, **rules)
        zone.sizes, zone.kills = {}, []
        for name, machine in zone.machines.items():
            machine.meter.behaviour = lambda subject: {"memory": zone.sizes.get(subject.service, 10) * MIB}
            machine.oom_killer.on_kill.append(
                lambda key, _, name=name: zone.kills.append((zone.now, name, key.service))
            )
            if name != "a":
                zone.client().taint(name, "later")
        zone.client().wait(zone.deploy("shop", *groups))
        for name in zone.other_than("a"):
            zone.client().untaint(name, "later")
        zone.run_for(10)
        return zone

    return crowded


def occupy(zone, **mib):
    for node, amount in mib.items():
        zone.machines[node].meter.load = Resources(memory_bytes=amount * MIB)


def db(memory_mib=0):
    return group_of_one("db", has_data=True, memory_mib=memory_mib)


def loop_s(zone):
    return zone.kills[-1][0] - zone.kills[0][0]


def victims(zone):
    return {service for _, _, service in zone.kills}


def moves(zone):
    return sum("takes over" in event.message for event in zone.events("stopping"))


@both_presets
def test_a_reservation_holds_and_the_neighbour_that_was_killed_moves(crowded, timing):
    zone = crowded(group_of_one("db", memory_mib=3000), group_of_one("hog"), timing=timing)
    zone.sizes = {"db": 2900, "hog": 1500}
    zone.run_for(900)
    assert victims(zone) == {"hog"}
    assert loop_s(zone) < 120
    assert (zone.nodes_of("db"), moves(zone)) == (["a"], 1)
    assert zone.taints("a") == ["memory:avoid"]


@pytest.mark.parametrize(("size", "stalls_from"), [(1950, 1), (1800, 0.8)], ids=["nearly out", "stalled"])
def test_work_moves_before_the_kernel_kills(crowded, size, stalls_from):
    zone = crowded(db(), group_of_one("app"))
    zone.machines["a"].oom_killer.stalls_from = stalls_from
    zone.sizes = {"db": 2000, "app": size}
    zone.run_for(15)
    zone.sizes["app"] = 2500
    zone.run_for(600)
    assert (zone.kills, moves(zone)) == ([], 1)


def test_a_brief_peak_moves_nothing_and_nor_does_the_taint_that_lingers_after_it(crowded):
    zone = crowded(db(), group_of_one("app"))
    zone.sizes = {"db": 2000, "app": 2050}
    zone.run_for(5)
    zone.sizes["app"] = 1500
    zone.run_for(900)
    assert (zone.taints("a"), zone.events("shedding")) == (["memory:full"], [])


def test_a_load_that_only_touches_the_threshold_moves_nothing(crowded):
    zone = crowded(db(), group_of_one("app"))
    for step in range(120):
        zone.sizes = {"db": 2000, "app": 1550 if step % 4 else 1750}
        zone.run_for(10)
    assert zone.events("shedding") == []


def test_a_kill_by_a_containers_own_limit_moves_nothing(crowded):
    app = group_of_one("app")
    limited = replace(app.services[0], limits=Resources(memory_bytes=500 * MIB))
    zone = crowded(replace(app, services=(limited,)))
    causes = set()
    zone.machines["a"].oom_killer.on_kill.append(lambda _, cause: causes.add(cause))
    zone.sizes = {"app": 800}
    zone.run_for(600)
    assert causes == {OomCause.LIMIT}
    assert (zone.taints("a"), zone.events("shedding")) == ([], [])


def test_a_task_that_dies_before_any_sample_is_offered_with_the_room_that_it_had(crowded):
    zone = crowded(db(1000), group_of_one("app"), nodes="ab")
    zone.sizes = {"db": 1000}
    occupy(zone, b=1500)
    zone.run_for(10)
    zone.machines["a"].engine.exit(ContainerKey("shop", "app", 0), 137, oom_killed=True)
    zone.run_for(20)
    assert (zone.nodes_of("app"), zone.taints("a")) == (["a"], ["memory:full"])
    occupy(zone, b=300)
    zone.run_for(100)
    assert (zone.nodes_of("app"), zone.taints("a")) == (["b"], [])


@both_presets
def test_a_node_above_the_first_threshold_takes_what_it_has_room_for(crowded, timing):
    zone = crowded(db(3500), group_of_one("app"), nodes="ab", timing=timing)
    occupy(zone, b=2600)
    zone.sizes = {"db": 3400, "app": 900}
    zone.run_for(600)
    assert (zone.nodes_of("app"), zone.taints("b")) == (["b"], ["memory:avoid"])
    assert loop_s(zone) < 120


@both_presets
def test_as_many_neighbours_leave_as_a_task_with_data_needs_whatever_the_budget(crowded, timing):
    zone = crowded(db(), group_of_one("app", replicas=12), timing=timing, moves_per_day=2)
    zone.sizes = {"app": 200}
    zone.run_for(10)
    zone.sizes["db"] = 3400
    zone.run_for(900)
    assert loop_s(zone) < 120
    assert len(zone.running("shop")) == 13


def test_a_reserved_neighbour_stays_while_the_others_leaving_is_enough(crowded):
    zone = crowded(db(), group_of_one("cache", memory_mib=1000), group_of_one("app", replicas=4))
    for node in "bc":
        zone.machines[node].engine.pull_delay_s = (40, 40)
    zone.sizes = {"cache": 900, "app": 300}
    zone.run_for(10)
    zone.sizes["db"] = 2100
    zone.run_for(600)
    assert len(zone.kills) > 1
    assert loop_s(zone) < 120
    assert zone.nodes_of("cache") == ["a"]


def test_a_node_with_a_full_cpu_still_takes_a_task_that_is_being_killed(crowded):
    zone = crowded(db(2000), group_of_one("app"), nodes="ab")
    zone.machines["b"].meter.load = Resources(cpu_millis=4000)
    zone.run_for(60)
    zone.sizes = {"db": 2000, "app": 2500}
    zone.run_for(120)
    assert zone.nodes_of("app") == ["b"]
    assert "cpu:full" in zone.taints("b")


@both_presets
def test_a_loop_ends_in_another_zone_and_no_more_work_leaves_than_must(timing):
    with contextlib.closing(Zones("a1 f1", memory_mib=4096, timing=timing)) as fleet:
        fleet.run("shop", db(2000), group_of_one("app"), group_of_one("small"), via="a1")
        sizes, kills = {"db": 2000, "app": 2500, "small": 100}, []
        for machine in fleet.machines.values():
            machine.meter.behaviour = lambda subject: {"memory": sizes[subject.service] * MIB}
            machine.oom_killer.on_kill.append(lambda *_: kills.append(fleet.now))
        fleet.run_for(900)
        assert kills[-1] - kills[0] < 120
        assert [fleet.nodes_of(name) for name in sizes] == [["a1"], ["f1"], ["a1"]]


def test_the_node_sheds_no_more_than_it_must(crowded):
    zone = crowded(db(), group_of_one("app", replicas=12))
    zone.sizes = {"db": 1600, "app": 200}
    zone.run_for(900)
    assert (zone.kills, moves(zone)) == ([], 2)


@both_presets
def test_the_one_task_that_can_go_is_found_among_many_that_cannot(crowded, timing):
    pinned = replace(group_of_one("pinned", replicas=12), beside=("db",))
    zone = crowded(db(), pinned, group_of_one("free"), timing=timing)
    zone.sizes = {"pinned": 200, "free": 190}
    zone.run_for(10)
    zone.sizes["db"] = 1600
    zone.run_for(900)
    assert loop_s(zone) < 120
    assert moves(zone) == 1


@both_presets
@pytest.mark.parametrize("after_s", [200, 630, 1060])
def test_a_loop_ends_once_a_node_gets_room(crowded, timing, after_s):
    zone = crowded(db(2000), group_of_one("app"), nodes="ab", timing=timing)
    occupy(zone, b=3000)
    zone.sizes = {"db": 2000, "app": 2500}
    zone.run_for(after_s)
    assert len(zone.events("shedding")) == 1
    occupy(zone, b=0)
    freed_at = zone.now
    zone.run_for(400)
    assert freed_at - 120 < zone.kills[-1][0] < freed_at + 120


def test_a_task_that_has_just_moved_three_times_still_leaves_a_loop(crowded):
    zone = crowded(group_of_one("app"), nodes="abcde", moves_per_day=1)
    zone.sizes = {"app": 2000}
    for _ in range(6):
        zone.run_for(60)
        occupy(zone, **{node: 3000 * (node == zone.host_of("shop")) for node in zone.machines})
    zone.run_for(300)
    assert (len(zone.kills), moves(zone)) == (6, 6)


def test_a_task_that_outgrows_every_node_does_not_tour_the_fleet(crowded):
    others = replace(group_of_one("other", replicas=5), max_per_node=1)
    zone = crowded(db(500), group_of_one("giant"), nodes="abcde")
    zone.client().wait(zone.deploy("others", others))
    zone.sizes = {"db": 500, "other": 300, "giant": 6000}
    zone.run_for(3600)
    assert victims(zone) == {"giant"}
    assert len({node for _, node, _ in zone.kills}) <= 2
    assert moves(zone) <= 2


def test_a_node_does_not_take_more_at_once_than_it_has_room_for(crowded):
    zone = crowded(db(), group_of_one("app", replicas=4), nodes="ab")
    zone.machines["b"].engine.pull_delay_s = (40, 40)
    occupy(zone, b=2400)
    zone.sizes = {"app": 600}
    zone.run_for(10)
    zone.sizes["db"] = 3800
    zone.run_for(600)
    assert zone.nodes_of("app").count("b") == 2
    assert {node for _, node, _ in zone.kills} == {"a"}


def test_with_no_moves_allowed_even_a_loop_stays(crowded):
    zone = crowded(db(2000), group_of_one("app"), moves_per_day=0)
    zone.sizes = {"db": 2000, "app": 2500}
    zone.run_for(300)
    assert len(zone.kills) > 3
    assert zone.events("shedding") == []


def run_out(fleet, size_of):
    """Each task uses `size_of` its subject in MiB from now on. Returns the times of the kills to come."""
    kills = []
    for machine in fleet.machines.values():
        machine.meter.behaviour = lambda subject: {"memory": size_of(subject) * MIB}
        machine.oom_killer.on_kill.append(lambda *_: kills.append(fleet.now))
    return kills


@pytest.mark.parametrize("other", ["a2", "f1"])
def test_a_victim_that_fits_nowhere_does_not_hide_its_small_siblings(other):
    with contextlib.closing(Zones(f"a1 {other}", memory_mib=4096)) as fleet:
        fleet.client().cordon(other)
        fleet.run("shop", group_of_one("app", replicas=3), via="a1")
        fleet.client().uncordon(other)
        occupy(fleet, **{other: 1800})
        fleet.run_for(30)
        kills = run_out(fleet, lambda subject: 700 if subject.replica else 3000)
        fleet.run_for(600)
        assert kills[-1] - kills[0] < 120
        assert fleet.running("shop") == [(0, "a1"), (1, other), (2, other)]


@pytest.mark.parametrize("waited_s", [900, 1100, 10_000])
def test_a_replica_that_has_long_waited_does_not_delay_the_rescue_of_its_sibling(waited_s):
    with contextlib.closing(Zones("a1 f1", memory_mib=4096, timing=WAN)) as fleet:
        fleet.machines["f1"].meter.load = Resources(cpu_millis=4000)
        fleet.run_for(120)
        fleet.deploy("shop", db(2000), replace(group_of_one("app", replicas=2), max_per_node=1), via="a1")
        fleet.run_for(waited_s)
        run_out(fleet, lambda subject: 2000 if subject.service == "db" else 2500)
        fleet.run_for(40)
        assert fleet.nodes_of("app") == ["f1"]


def test_a_replica_starts_as_the_last_copy_only_once_no_other_zone_has_one():
    with contextlib.closing(Zones("a1 f1", memory_mib=4096, timing=WAN)) as fleet:
        fleet.machines["f1"].meter.load = Resources(cpu_millis=4000)
        fleet.run_for(120)
        fleet.run("store", db(2000), via="a1")
        fleet.deploy("shop", replace(group_of_one("app", replicas=2), max_per_node=1), via="a1")
        fleet.run_for(1000)
        kills = run_out(fleet, lambda subject: 2000 if subject.service == "db" else 2500)
        fleet.run_for(900)
        assert kills[-1] - kills[0] < 120
        assert (fleet.nodes_of("app"), fleet.events("last-copy")) == (["f1"], [])
        fleet.machines["f1"].power_off()
        fleet.run_for(900)
        assert [event.node for event in fleet.client("a1").events().events if event.kind == "last-copy"] == [
            "a1"
        ]


@both_presets
def test_a_node_under_pressure_sheds_soon_after_a_neighbour_has_room(crowded, timing):
    zone = crowded(db(), group_of_one("app"), nodes="ab", timing=timing)
    occupy(zone, b=3900)
    zone.sizes = {"db": 2000, "app": 2000}
    zone.run_for(200)
    occupy(zone, b=0)
    zone.run_for(180)
    assert (zone.nodes_of("app"), zone.kills, len(zone.events("shedding"))) == (["b"], [], 1)
