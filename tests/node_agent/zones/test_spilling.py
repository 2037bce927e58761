"""Work that its host offers, and that no node of its zone takes, goes to another zone."""

import contextlib
from dataclasses import replace

import pytest

from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint
from node_agent.settings import LAN, WAN
from sim.stacks import MIB, group_of_one
from tests.support.zones import Zones


@pytest.fixture
def make():
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(contextlib.closing(Zones(*args, **options)))


def busy(fleet, *nodes, cores=4):
    for node in nodes:
        fleet.machines[node].meter.load = Resources(cpu_millis=int(1000 * cores))


def watch(fleet):
    seen = [fleet.zones_of("shop")]
    for machine in fleet.machines.values():
        machine.engine.on_change.append(lambda: seen.append(fleet.zones_of("shop")))
    return seen


@pytest.mark.parametrize("nodes", ["a1 f1 c1", "a1 a2 f1 c1"])
def test_an_overloaded_edge_sheds_to_the_fog_and_the_work_never_stops(make, nodes):
    fleet = make(nodes)
    fleet.run("shop", via="a1")
    seen = watch(fleet)
    busy(fleet, *fleet.members("a"))
    fleet.run_for(420)
    assert list(dict.fromkeys(seen)) == ["a", "af", "f"]


@pytest.mark.parametrize("timing", [LAN, WAN], ids=["lan", "wan"])
@pytest.mark.parametrize("zone", ["a", "b"], ids=["at home", "away"])
def test_a_loop_of_kills_in_a_zone_of_one_node_ends_within_two_minutes(make, timing, zone):
    fleet, kills = make("a1 b1 f1", timing=timing), []
    fleet.run_for(300)
    where = (Constraint("node.zone", "a", negated=True),) if zone == "b" else ()
    fleet.run("shop", replace(group_of_one("app"), constraints=where), via="a1")
    fleet.run_for(600)
    host = fleet.machines[f"{zone}1"]
    host.oom_killer.on_kill.append(lambda *_: kills.append(fleet.now))
    host.meter.load = Resources(memory_bytes=700 * MIB)
    for machine in fleet.machines.values():
        machine.meter.behaviour = lambda _: {"memory": 400 * MIB}
    fleet.run_for(600)
    assert fleet.zones_of("shop") == ("b" if zone == "a" else "f")
    assert kills[-1] - kills[0] < 120


def test_a_node_of_the_same_zone_comes_first(make):
    fleet = make("a1 a2 b1")
    fleet.run("shop", via="a1")
    busy(fleet, fleet.host_of("shop"))
    fleet.run_for(420)
    assert (fleet.zones_of("shop"), fleet.starts()) == ("a", 2)


def test_a_zone_that_the_work_would_fill_is_passed_over(make):
    fleet = make("a1 f1 c1")
    fleet.run("shop", via="a1")
    for machine in fleet.machines.values():
        machine.meter.behaviour = lambda _: {"cpu": 2, "memory": MIB}
    busy(fleet, "a1", "f1", cores=2)
    fleet.run_for(420)
    assert (fleet.zones_of("shop"), fleet.starts()) == ("c", 2)


def test_work_with_data_and_fenced_or_constrained_work_go_only_where_they_may(make):
    fleet = make("a1 f1 c1")
    held = replace(group_of_one("held"), constraints=(Constraint("node.zone", "a"),))
    picky = replace(group_of_one("picky"), constraints=(Constraint("node.tier", "fog", negated=True),))
    db, till = group_of_one("db", has_data=True), group_of_one("till", is_fenced=True)
    fleet.run("shop", db, till, held, picky, via="a1")
    fleet.machines["a1"].meter.behaviour = lambda subject: {"cpu": 0.5 * (subject.service == "picky")}
    busy(fleet, "a1")
    fleet.run_for(2400)
    places = {task.service: task.zone for task in fleet.client().tasks("shop")}
    assert (places, fleet.starts()) == ({"db": "a", "till": "a", "held": "a", "picky": "c"}, 5)


@pytest.mark.parametrize("others", ["", " c1"])
@pytest.mark.parametrize("fault", ["it cannot pull", "it is lost"])
def test_the_old_copy_runs_on_if_the_zone_that_took_it_fails(make, fault, others):
    fleet = make(f"a1 f1{others}")
    fleet.run("shop", via="a1")
    seen = watch(fleet)
    fleet.machines["f1"].engine.unpullable.add("app:1")
    busy(fleet, "a1")
    while not fleet.events("delegated"):
        fleet.run_for(2)
    if fault == "it is lost":
        fleet.machines["f1"].power_off()
    fleet.run_for(240)
    assert "" not in seen
    assert [(t.zone, t.state, t.current) for t in fleet.client().tasks("shop")] == [
        ("c" if others else "a", "running", True)
    ]


def test_the_count_of_moves_in_a_row_goes_along_to_other_zones(make):
    fleet = make("a1 b1")
    fleet.run("shop", via="a1")
    for _ in range(50):
        for node in fleet.machines:
            busy(fleet, node, cores=4 * (node[0] in fleet.zones_of("shop")))
        fleet.run_for(150)
    assert fleet.starts() == 4
