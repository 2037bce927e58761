"""Stories about nodes that die, go silent, stall, move and come back."""

from dataclasses import replace

import pytest

from fogorch.client import DeniedError, Liveness
from fogorch.errors import StoreError
from fogorch.rpc import calls
from node_agent.settings import LAN, WAN
from node_agent.task_table.table import LOCAL_TASKS
from sim.hardware import SimClock
from sim.machine import Machine
from sim.network import NetworkConditions


def states_seen_by(zone, node):
    return {info.name: info.state for info in zone.client(node).nodes()}


@pytest.mark.parametrize("victim", "abcde")
@pytest.mark.parametrize("fault", ["cut off", "power off"])
def test_any_nodes_work_runs_elsewhere_within_seconds(zone, victim, fault):
    zone.deploy("web", replicas=10)
    zone.settle()
    zone.cut_off(victim) if fault == "cut off" else zone.machines[victim].power_off()
    zone.run_for(4.5)
    assert [replica for replica, node in zone.running("web") if node != victim] == list(range(10))
    assert zone.deploy("more").copies == 3

    zone.heal()
    zone.start(victim)
    zone.settle()
    assert zone.running_slots("web") == list(range(10))


def test_healed_partition_leaves_the_copies_that_ran_longest(zone):
    zone.deploy("web", replicas=5)
    zone.settle()
    before = zone.running("web")
    zone.partition("ab", "cde")
    zone.run_for(60)
    assert len(zone.running("web")) == 10
    zone.heal()
    zone.settle()
    assert zone.running("web") == before


def test_a_node_that_is_cut_off_does_not_grab_the_zones_work(zone):
    zone.deploy("web", replicas=50)
    zone.settle()
    zone.cut_off("a")
    zone.run_for(35)
    assert 10 < sum(node == "a" for _, node in zone.running("web")) <= 14


def test_a_broken_link_between_two_nodes_moves_nothing(zone):
    zone.deploy("web", replicas=10)
    zone.settle()
    for one, other in ("ab", "bc", "cd", "de", "ea", "ac"):
        zone.partition(one, other)
        zone.run_for(30)
        zone.heal()
    assert zone.starts() == 10


@pytest.mark.parametrize("seed", range(3))
def test_a_flaky_link_moves_nothing_in_an_hour_with_wan_timing(make_zone, seed):
    zone = make_zone(timing=WAN, seed=seed)
    zone.deploy("web", replicas=10)
    zone.settle()
    zone.network.conditions = NetworkConditions((0.02, 0.3), loss=0.15)
    for _ in range(60):
        zone.cut_off("c")
        zone.run_for(10)
        zone.heal()
        zone.run_for(50)
    assert zone.starts() == 10


@pytest.mark.parametrize("moment", ["awarded", "pulling", "created"])
def test_a_winner_that_dies_early_is_replaced(zone, moment):
    dead = []

    def die_if(machine, is_time):
        if is_time and not dead:
            dead.append(machine.name)
            zone.loop.call_later(0.5 if moment == "pulling" else 0, machine.power_off)

    for m in zone.machines.values():
        m.engine.pull_delay_s = (1, 1)
        if moment == "created":
            m.engine.on_change.append(lambda m=m: die_if(m, m.engine.containers))
        else:
            m.store.on_written.append(lambda _, m=m: die_if(m, m.store.table(LOCAL_TASKS)))
    zone.deploy("web", via=next(iter(zone.machines)))
    zone.run_for(8)
    assert zone.host_of("web") != dead[0]


def test_killing_every_agent_restarts_no_container_and_forgets_nothing(zone):
    zone.deploy("web", replicas=10)
    zone.deploy("db", has_data=True)
    zone.deploy("gone")
    zone.client().remove("gone")
    zone.settle()
    before, starts = zone.client().tasks(), zone.starts()
    for machine in zone.machines.values():
        machine.kill_agent()
    zone.run_for(100)
    for name in zone.machines:
        zone.start(name)
        zone.run_for(3)
    zone.settle()
    assert (zone.client().tasks(), zone.starts()) == (before, starts)


def test_a_clean_stop_moves_nothing_until_its_announced_absence_is_over(zone):
    zone.deploy("web")
    zone.settle()
    host = zone.host_of("web")
    zone.stop_agent(host)
    zone.run_for(LAN.absence_s - 5)
    assert zone.starts() == 1
    assert states_seen_by(zone, zone.other_than(host)[0])[host] is Liveness.AWAY
    zone.run_for(10)
    assert len(zone.running("web")) == 2


def test_a_node_that_reboots_offline_starts_its_own_work(zone):
    zone.deploy("web", replicas=5)
    zone.deploy("db", replicas=5, has_data=True)
    zone.settle()
    zone.cut_off("b")
    zone.machines["b"].power_off()
    zone.machines["b"].engine.unpullable.add("app:1")
    zone.start("b")
    zone.run_for(1)
    assert [node for _, node in zone.running("web") + zone.running("db")].count("b") == 2


def test_a_node_that_boots_in_1970_rejoins_and_revives_nothing(zone):
    zone.deploy("old", replicas=5)
    zone.settle()
    zone.machines["b"].power_off()
    zone.client().remove("old")
    zone.machines["b"].clock.calendar_offset_s = -zone.now
    zone.start("b")
    zone.run_for(5)
    zone.machines["b"].clock.calendar_offset_s = SimClock.calendar_offset_s + 200 * 86400
    zone.deploy("new", replicas=5, via="b")
    zone.settle()
    assert zone.running("old") == []
    assert "b" in {node for _, node in zone.running("new")}


def test_a_node_whose_clock_is_years_ahead_is_cut_off_until_that_is_set(zone):
    zone.deploy("web", replicas=5)
    zone.settle()
    zone.machines["b"].clock.calendar_offset_s = 4e9
    zone.run_for(60)
    assert {node.name: node.state for node in zone.client("a").nodes()}["b"] == "lost"
    zone.machines["b"].clock.calendar_offset_s = SimClock.calendar_offset_s
    zone.settle()
    assert len(zone.running("web")) == 5


def test_a_stale_node_does_not_refill_a_stack_that_was_removed_while_it_was_off(zone):
    zone.deploy("old", replicas=10)
    zone.settle()
    for name in "ab":
        zone.machines[name].power_off()
    zone.run_for(10)
    zone.client().remove("old")
    zone.settle()
    starts = zone.starts()
    zone.start("a", "b")
    zone.settle()
    assert zone.running("old") == []
    assert zone.starts() - starts <= 4  # Their own containers, until they have heard.


def test_a_node_with_a_new_address_keeps_its_identity_and_its_work(zone):
    zone.deploy("db", has_data=True)
    zone.settle()
    host = zone.host_of("db")
    zone.machines[host].kill_agent()
    zone.run_for(30)
    zone.machines[host].settings = replace(zone.machines[host].settings, address="elsewhere:7400")
    zone.start(host)
    zone.settle()
    assert [node.address for node in zone.client().nodes() if node.name == host] == ["elsewhere:7400"]
    assert (zone.host_of("db"), zone.starts()) == (host, 1)


def test_a_cloned_disk_is_reported_and_the_newcomer_gives_up(zone):
    original = zone.machines["b"]
    settings = replace(original.settings, address="clone:7400")
    clone = Machine(settings, original.enrolment, original.meter.capacity, zone.trust, zone.network, zone.rng)
    agent = zone.loop.run(clone.start())
    assert isinstance(zone.loop.run(agent.failure()), DeniedError)
    clone.power_off()
    zone.settle()
    assert [node.address for node in zone.client().nodes() if node.name == "b"] == ["b:7400"]
    assert "identity-clash" in zone.event_kinds()


def test_a_full_disk_keeps_work_running_takes_no_more_and_clears(zone):
    zone.deploy("web", replicas=5)
    zone.settle()
    zone.machines["b"].store.is_full = True
    zone.deploy("more", replicas=8, via="b")
    zone.run_for(5)
    assert (zone.running_slots("web"), zone.running_slots("more")) == (list(range(5)), list(range(8)))
    zone.deploy("later", replicas=8)
    zone.run_for(5)
    assert "b" not in {node for _, node in zone.running("later")}
    assert zone.taints("b") == ["disk:full"]

    zone.machines["b"].store.is_full = False
    zone.run_for(10)
    zone.deploy("last", replicas=8)
    zone.settle()
    assert "b" in {node for _, node in zone.running("last")}
    assert zone.taints("b") == []


def test_a_request_that_no_disk_took_is_not_acknowledged_and_has_no_effect(zone):
    for machine in zone.machines.values():
        machine.store.is_full = True
    with pytest.raises(StoreError, match="the disk is full; it has no effect"):
        zone.deploy("web")

    for machine in zone.machines.values():
        machine.store.is_full = False
    zone.run_for(30)
    assert zone.running("web") == []
    zone.deploy("web")
    zone.settle()
    assert zone.host_of("web")


def test_an_engine_that_restarts_gets_its_containers_started_again(zone):
    zone.deploy("web")
    zone.settle()
    host = zone.host_of("web")
    zone.machines[host].engine.halt()
    zone.run_for(5)
    assert [task.state for task in zone.client().tasks("web")] == ["unknown"]
    zone.machines[host].engine.resume()
    zone.run_for(3)
    assert zone.host_of("web") == host


def test_an_engine_that_stays_away_gives_its_work_to_others(zone):
    zone.deploy("web")
    zone.settle()
    host = zone.host_of("web")
    zone.machines[host].engine.halt()
    zone.run_for(LAN.engine_grace_s + 3)
    assert zone.host_of("web") != host


def test_idle_traffic_per_node_does_not_grow_with_the_zone_and_nothing_is_written(make_zone):
    def idle_minute(size):
        zone = make_zone([f"n{number}" for number in range(size)])
        zone.deploy("web", replicas=size)
        zone.run_for(60)
        zone.network.calls.clear()
        sent, writes = zone.network.sent_bytes.total(), [m.store.writes for m in zone.machines.values()]
        zone.run_for(60)
        assert set(zone.network.calls) == {calls.PROBE.name}
        assert writes == [m.store.writes for m in zone.machines.values()]
        return (zone.network.sent_bytes.total() - sent) / size

    assert idle_minute(40) < 1.2 * idle_minute(5)


def test_a_node_that_once_lagged_takes_over_as_fast_as_ever(make_zone):
    zone = make_zone("ab")
    zone.client().wait(zone.deploy("web", replicas=12, memory_mib=16))
    zone.machines["b"].power_off()
    zone.machines["a"].agent.membership.note_lag(9)
    zone.run_for(15)
    assert zone.running_slots("web") == list(range(12))
