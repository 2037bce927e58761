"""A zone that is only slow must not make more work for itself."""

import pytest

from fogorch.core import calls
from node_agent.cluster.membership import MAX_LAG
from node_agent.settings import LAN
from sim.hardware import SimClock
from sim.loop import VirtualLoop
from sim.network import Weather

NAMES = [f"n{number}" for number in range(10)]


def slow_down(zone):
    """Step by step, until a round trip takes up to six seconds."""
    for most_s in (0.1, 0.2, 0.5, 1, 2, 3):
        zone.network.weather = Weather((most_s / 2, most_s))
        zone.run_for(6)


@pytest.mark.parametrize("seed", range(3))
def test_a_zone_that_grows_slow_loses_no_node_and_starts_nothing_twice(make_zone, seed):
    zone = make_zone(NAMES, seed=seed)
    zone.client().wait(zone.deploy("old", replicas=20, memory_mib=16))
    slow_down(zone)
    zone.deploy("new", replicas=20, memory_mib=16)
    zone.run_for(120)
    assert not zone.events("node-lost")
    assert (zone.running_slots("new"), zone.starts()) == (list(range(20)), 40)


def test_a_slow_zone_still_finds_a_dead_node_and_is_quick_again_afterwards(make_zone):
    zone = make_zone(NAMES)
    zone.client().wait(zone.deploy("web", replicas=20, memory_mib=16))
    slow_down(zone)
    zone.machines["n1"].power_off()
    zone.run_for(90)
    assert zone.running_slots("web") == list(range(20))

    zone.network.weather = Weather()
    zone.run_for((MAX_LAG + 1) * LAN.probe_interval_s + 4)
    zone.machines["n2"].power_off()
    zone.run_for(7)
    assert zone.running_slots("web") == list(range(20))


def test_a_winner_that_is_late_to_take_its_award_is_waited_for(zone):
    """Nothing has warned of it: probes are answered at once."""
    for name in "ab":
        router = zone.machines[name].agent.knowledge.router

        async def late(call, caller, argument, dispatch=router.dispatch):
            await zone.loop.sleep(4 if call is calls.ADMIT else 0)
            return await dispatch(call, caller, argument)

        router.dispatch = late
    zone.deploy("web", replicas=10)
    zone.run_for(30)
    assert (zone.running_slots("web"), len(zone.events("admitted"))) == (list(range(10)), 10)


@pytest.mark.parametrize(("late_s", "rest_s"), [(0, 0.1), (0.04, 0.14), (0.25, 1.95), (60, 64.1)])
def test_a_starved_process_rests_longer_between_batches_but_not_for_good(late_s, rest_s):
    loop, delays = VirtualLoop(), [late_s]

    class Starved(SimClock):
        def sleep(self, duration_s):
            return super().sleep(duration_s + (delays.pop() if delays else 0))

    loop.run(Starved(loop).rest(0.1))
    assert loop.now == pytest.approx(rest_s)
    loop.shut_down()
