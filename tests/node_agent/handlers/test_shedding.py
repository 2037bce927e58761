"""Stories about nodes that stay overloaded."""

from dataclasses import replace

import pytest

from fogorch.spec.resources import Resources
from node_agent.settings import Monitoring, Responses
from sim.stacks import group_of_one


@pytest.fixture
def crowded(make_zone):
    """Everything runs on a, which was alone when it was deployed. Services use the cores in `cores`."""

    def crowded(*groups, nodes="abc", **responses):
        rules = Responses(**{"shed_after_s": 60, "cool_down_s": 60} | responses)
        zone = make_zone(nodes, responses=rules, monitoring=Monitoring(detector="off"))
        zone.cores = {}
        for name, machine in zone.machines.items():
            machine.meter.behaviour = lambda subject: {"cpu": zone.cores.get(subject.service, 0), "memory": 1}
            if name != "a":
                zone.client().taint(name, "later")
        zone.client().wait(zone.deploy("shop", *groups))
        for name in zone.other_than("a"):
            zone.client().untaint(name, "later")
        return zone

    return crowded


def places(zone):
    return {task.service: task.node for task in zone.client().tasks("shop")}


def busy(zone, node, cores):
    zone.machines[node].meter.load = Resources(cpu_millis=int(1000 * cores))


def test_the_heaviest_movable_task_leaves_after_a_while_and_only_as_much_as_it_takes(crowded):
    zone = crowded(group_of_one("db", has_data=True), group_of_one("heavy"), group_of_one("light"))
    busy(zone, "b", 2.6)
    zone.cores = {"db": 2, "heavy": 1.5, "light": 0.4}
    zone.run_for(80)
    assert set(places(zone).values()) == {"a"}
    zone.run_for(600)
    assert places(zone) == {"db": "a", "heavy": "c", "light": "a"}
    assert len(zone.events("shedding")) == 1


def test_work_that_no_node_has_room_for_keeps_running_and_the_next_heaviest_goes(crowded):
    zone = crowded(group_of_one("heavy"), group_of_one("light"), nodes="ab")
    busy(zone, "b", 2)
    zone.cores = {"heavy": 3, "light": 0.9}
    zone.run_for(110)
    assert [t.detail for t in zone.client().tasks("shop") if t.service == "heavy"] == [
        "offered to other nodes"
    ]
    zone.run_for(300)
    assert (places(zone), zone.starts()) == ({"heavy": "a", "light": "b"}, 3)
    assert len(zone.events("staying")) == 1


def test_the_old_copy_stays_if_the_new_one_cannot_start(crowded):
    zone = crowded(group_of_one("app"), nodes="ab")
    zone.machines["b"].engine.unpullable.add("app:1")
    busy(zone, "a", 4)
    zone.run_for(600)
    assert (zone.running("shop"), zone.starts()) == ([(0, "a")], 1)
    assert zone.events("start-failed")


def test_work_that_tolerates_the_load_is_not_shed(crowded):
    zone = crowded(replace(group_of_one("app"), tolerates=("cpu",)))
    busy(zone, "a", 4)
    zone.run_for(300)
    assert zone.events("shedding") == []


def test_a_node_stops_at_its_budget_even_if_its_agent_restarts(crowded):
    zone = crowded(group_of_one("app", replicas=6), nodes="ab", moves_per_day=2)
    busy(zone, "a", 4)
    for _ in range(3):
        zone.run_for(300)
        zone.stop_agent("a")
        zone.start("a")
    assert [node for _, node in zone.running("shop")].count("b") == 2


def test_a_task_that_overloads_every_node_stops_being_moved(crowded):
    zone = crowded(group_of_one("app"), nodes="abc", moves_per_day=1000)
    for _ in range(60):
        for node in zone.machines:
            busy(zone, node, 4 * (node in {host for _, host in zone.running("shop")}))
        zone.run_for(20)
    assert (zone.starts(), len(zone.running("shop"))) == (4, 1)
