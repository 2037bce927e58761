"""Load that lasts, and faults that return. A row is a second, so 360 s stand for six hours."""

from itertools import pairwise

import pytest

from fogorch.spec.resources import Resources
from fogorch.spec.usage import Handler, Reaction
from sim.stacks import MIB
from tests.support.anomalies import anomalies, detectors, learn, restarts, service

COOL_DOWN_S = 15


@pytest.fixture
def learnt(make_zone):
    def learnt(nodes="a", **on_anomaly):
        app = service("app", **on_anomaly)
        return learn(make_zone, app, nodes=nodes, for_s=500, cool_down_s=COOL_DOWN_S)

    return learnt


def new_levels(zone):
    return [event.message for event in zone.events("new-level")]


def since_its_start(zone, function):
    """Makes `function` of the seconds for which the container has been running under the load."""
    began = {}

    def extra(seconds):
        starts = sum(zone.machines["a"].engine.starts.values())
        return function(seconds - began.setdefault(starts, seconds))

    return extra


def test_a_rise_in_load_costs_one_restart_and_is_then_learnt_as_normal(learnt):
    zone, services = learnt(any="restart")
    services.burden("app", cpu=lambda _: 0.9, net_in=lambda _: 2e5, memory=lambda _: 30 * MIB)
    zone.run_for(360)
    assert (restarts(zone)["app"], detectors(zone)["app"]) == (1, "normal")
    (message,) = new_levels(zone)
    assert message.startswith("shop/app/0: cpu is still ")
    assert message.endswith("after the restart, so the detector learns that as normal; no restart for 30 s")

    services.upset("app", cpu=lambda _: 6)
    zone.run_for(5)
    assert restarts(zone)["app"] == 2


def test_the_new_level_is_still_normal_to_the_next_agent(learnt):
    zone, services = learnt(any="restart")
    services.burden("app", cpu=lambda _: 0.9)
    zone.run_for(100)
    before = anomalies(zone)
    zone.stop_agent("a")
    zone.start("a")
    zone.run_for(100)
    assert (restarts(zone)["app"], anomalies(zone)) == (1, before)


@pytest.mark.parametrize(
    ("load", "most"),
    [
        (lambda zone: {"cpu": lambda s: s / 100}, 3),
        (lambda zone: {"memory": lambda s: MIB * s}, 5),
        (lambda zone: {"cpu": lambda s: 0.9 * (s % 20 < 5)}, 5),
        (lambda zone: {"memory": lambda s: 200 * MIB * (s % 20 < 5)}, 5),
        (lambda zone: {"cpu": since_its_start(zone, lambda s: 0.9 * (s > 4))}, 2),
        (lambda zone: {"memory": since_its_start(zone, lambda s: 10 * MIB * min(s, 25))}, 3),
    ],
    ids=[
        "rising cpu",
        "rising memory",
        "bursts of cpu",
        "bursts of memory",
        "clients return",
        "a cache refills",
    ],
)
def test_no_kind_of_load_keeps_a_service_restarting(learnt, load, most):
    zone, services = learnt(any="restart")
    services.burden("app", **load(zone))
    zone.run_for(360)
    assert 1 <= restarts(zone)["app"] <= most


def test_a_leak_is_never_taken_for_a_new_level_nor_left_for_more_than_four_cool_downs(learnt):
    zone, services = learnt(memory="restart")
    services.burden("app", memory=since_its_start(zone, lambda seconds: 2 * MIB * seconds))
    zone.run_for(700)
    times = [event.time for event in zone.events("restarting")]
    waits = [later - earlier for earlier, later in pairwise(times)]
    assert (new_levels(zone), len(waits) > 10) == ([], True)
    assert max(waits) < 4 * COOL_DOWN_S + 3


def test_backing_off_from_load_does_not_keep_a_leak_from_being_handled(learnt):
    zone, services = learnt(any="restart")
    services.burden("app", cpu=lambda _: 0.9)
    zone.run_for(COOL_DOWN_S + 5)
    assert len(new_levels(zone)) == 1
    services.upset("app", memory=lambda seconds: 50 * MIB * seconds)
    zone.run_for(10)
    assert restarts(zone)["app"] == 2


def test_a_node_is_tainted_once_for_a_rise_in_load(learnt):
    zone, services = learnt(any="taint")
    services.burden("app", cpu=lambda _: 0.9)
    tainted_s = 0
    for _ in range(100):
        zone.run_for(1)
        tainted_s += zone.taints("a") == ["anomaly:avoid"]
    assert tainted_s == pytest.approx(COOL_DOWN_S, abs=2)
    assert ["after the taint" in message for message in new_levels(zone)] == [True]


def test_work_that_no_node_takes_is_offered_once(learnt):
    zone, services = learnt(any="move")
    services.burden("app", cpu=lambda _: 0.9)
    zone.run_for(360)
    assert len(zone.events("shedding")) == 1
    assert ["after the move" in message for message in new_levels(zone)] == [True]


def test_load_that_follows_its_service_does_not_move_it_to_and_fro(learnt):
    zone, services = learnt("ab", any="move")
    services.upset("app", cpu=lambda _: 0.9)
    zone.run_for(130)  # Now both nodes know its usual level.
    services.burden("app", cpu=lambda _: 0.9)
    zone.run_for(360)
    assert len(zone.events("shedding")) == 2


def test_a_busier_host_does_not_give_away_one_task_after_another(make_zone):
    groups = [service(f"app{number}") for number in range(6)]
    on_anomaly = (Reaction("net_in", (Handler.MOVE,)),)
    zone, _ = learn(make_zone, *groups, nodes="ab", for_s=130, cool_down_s=COOL_DOWN_S, on_anomaly=on_anomaly)
    zone.machines["a"].meter.load = Resources(net_in_bytes_per_s=10**7)
    zone.run_for(100)
    assert len(zone.events("shedding")) == 1
    assert [message.split(" is ")[0] for message in new_levels(zone)] == ["the host: net_in"]
