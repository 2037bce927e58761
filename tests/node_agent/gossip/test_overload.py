"""A zone that is only slow must not make more work for itself."""

import pytest

from fogorch.rpc import calls
from node_agent.clock import rest
from node_agent.membership.members import MAX_LAG
from sim.loop import VirtualLoop
from sim.network import NetworkConditions

NAMES = [f"n{number}" for number in range(10)]


def slow_down(zone):
    """Slows the zone step by step, until a round trip takes up to six seconds."""
    for most_s in (0.1, 0.2, 0.5, 1, 2, 3):
        zone.network.conditions = NetworkConditions((most_s / 2, most_s))
        zone.run_for(10)


def delay(zone, node, slow_call, delay_s):
    router = zone.machines[node].agent.router

    async def late(call, caller, argument, dispatch=router.dispatch):
        await zone.loop.sleep(delay_s() if call is slow_call else 0)
        return await dispatch(call, caller, argument)

    router.dispatch = late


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

    zone.network.conditions = NetworkConditions()
    zone.run_for(30)
    zone.machines["n2"].power_off()
    zone.run_for(7)
    assert zone.running_slots("web") == list(range(20))


def test_a_winner_that_is_late_to_take_its_award_is_waited_for(zone):
    """Nothing has warned of it: probes are answered at once."""
    for name in "ab":
        delay(zone, name, calls.ADMIT, lambda: 4)
    zone.deploy("web", replicas=10)
    zone.run_for(30)
    assert (zone.running_slots("web"), len(zone.events("admitted"))) == (list(range(10)), 10)


def test_one_slow_node_does_not_slow_the_judgement_of_others(make_zone):
    zone = make_zone(NAMES)
    delay(zone, "n3", calls.PROBE, lambda: 0.45)
    zone.run_for(30)
    assert {machine.agent.membership.lag for machine in zone.machines.values()} == {0}


def test_a_lagging_host_keeps_its_lease_though_one_voter_is_dead_and_another_misses_a_lease_request(
    make_zone,
):
    zone = make_zone("abc")
    zone.client().wait(zone.deploy("till", is_fenced=True))
    host = zone.host_of("till")
    dead, forgetful = sorted({*"abc"} - {host})
    zone.machines[dead].power_off()
    delays_s = [60]
    delay(zone, forgetful, calls.REQUEST_LEASE, lambda: delays_s.pop() if delays_s else 0)
    for _ in range(60):
        zone.machines[host].agent.membership.note_lag(MAX_LAG)
        zone.run_for(0.5)
    assert (delays_s, zone.starts()) == ([], 1)


@pytest.mark.parametrize(("late_s", "rest_s"), [(0, 0.1), (0.04, 0.14), (0.25, 1.95), (60, 64.1)])
def test_a_starved_process_rests_longer_between_batches_but_not_for_good(late_s, rest_s):
    delays = [late_s]

    class Starved(VirtualLoop):
        def call_later(self, delay, *callback):
            return super().call_later(delay + (delays.pop() if delays else 0), *callback)

    loop = Starved()
    loop.run(rest(0.1))
    assert loop.now == pytest.approx(rest_s)
    loop.shut_down()
