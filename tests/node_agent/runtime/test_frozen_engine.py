"""An engine that hangs loses its work as one that is down does. One that is only slow keeps it."""

import pytest

from node_agent.settings import LAN
from sim.stacks import group_of_one


def serving(zone, stack, but):
    return [replica for replica, node in zone.running(stack) if node != but]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_frozen_engine_wins_no_work_and_gives_up_its_own_after_the_grace(zone, is_busy):
    zone.deploy("web", replicas=5)
    zone.settle()
    zone.machines["c"].engine.freeze()
    if is_busy:
        zone.deploy("early", everywhere=True)
    zone.run_for(5)
    zone.deploy("more", replicas=10)
    zone.run_for(3)
    assert serving(zone, "more", but="c") == list(range(10))

    zone.run_for(LAN.engine_grace_s - 9)
    assert len(serving(zone, "web", but="c")) == 4
    zone.run_for(4)
    assert serving(zone, "web", but="c") == list(range(5))

    zone.machines["c"].engine.resume()
    zone.settle()
    assert [event.node for kind in ("engine-lost", "engine-back") for event in zone.events(kind)] == [
        "c",
        "c",
    ]
    zone.client().wait(zone.deploy("last", replicas=5))
    assert "c" in [node for _, node in zone.running("last")]


def test_an_agent_that_starts_beside_a_frozen_engine_joins_its_zone(zone):
    zone.deploy("web", replicas=5)
    zone.settle()
    zone.stop_agent("c")
    zone.machines["c"].engine.freeze()
    zone.start("c")
    zone.run_for(5)
    assert serving(zone, "web", but="c") == list(range(5))
    zone.machines["c"].engine.resume()
    zone.settle()


def test_an_engine_that_hangs_for_less_than_the_grace_keeps_its_work_and_its_update(zone):
    zone.deploy("web", replicas=5)
    zone.settle()
    before, engine = zone.running("web"), zone.machines["c"].engine
    zone.deploy("web", group_of_one("app", image="app:2", replicas=5))
    for _ in range(10):
        engine.freeze()
        zone.run_for(LAN.engine_grace_s - 1)
        engine.resume()
        zone.run_for(1)
    zone.settle()
    assert (zone.running("web"), zone.starts(), zone.events("engine-lost")) == (before, 10, [])


def test_slow_pulls_starts_and_stops_are_not_taken_for_a_frozen_engine(zone):
    engine = zone.machines["c"].engine
    engine.pull_delay_s = engine.start_delay_s = engine.stop_delay_s = (100, 100)
    zone.deploy("web", replicas=5)
    zone.settle()
    assert (zone.nodes_of("app"), zone.starts()) == (list("abcde"), 5)
    zone.client().remove("web")
    zone.settle()
    assert zone.events("engine-lost") == []
