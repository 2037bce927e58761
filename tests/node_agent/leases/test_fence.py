"""`on_loss: fence`.

The zone's safety checks fail any story in which two copies run, or a token does not rise.
"""

import asyncio

import pytest

from fogorch.client import InputError, NotFoundError
from node_agent.leases.holder import TOKEN_VARIABLE
from sim.hardware import SimClock
from sim.stacks import compose_of, group_of_one

SOLO = compose_of("solo", group_of_one("app", is_fenced=True))


@pytest.fixture
def zone(make_zone):
    zone = make_zone("abc")
    zone.client().wait(zone.client().deploy(SOLO))
    return zone


def token(zone):
    (launch,) = zone.launches("app")
    return int(launch.service.environment[TOKEN_VARIABLE])


@pytest.mark.parametrize("fault", ["cut off", "agent killed", "agent stopped"])
def test_another_node_takes_over_within_a_lease_and_keeps_it(zone, fault):
    old, first = zone.host_of("solo"), token(zone)
    {
        "cut off": zone.cut_off,
        "agent killed": lambda n: zone.machines[n].kill_agent(),
        "agent stopped": zone.stop_agent,
    }[fault](old)
    zone.run_for(6.5)
    assert zone.host_of("solo") == old
    assert "standby" in [task.state for task in zone.client(zone.other_than(old)[0]).tasks("solo")]
    zone.run_for(5.5)
    new = zone.host_of("solo")
    assert (new != old, token(zone) > first) == (True, True)
    zone.heal()
    zone.start()
    zone.settle()
    assert (zone.host_of("solo"), zone.starts()) == (new, 2)


def test_a_fenced_service_survives_a_quick_restart_of_its_agent_and_of_each_voter(zone):
    for name in zone.machines:
        zone.machines[name].kill_agent()
        zone.run_for(1)
        zone.start(name)
        zone.run_for(12)
    assert (len(zone.running("solo")), zone.starts()) == (1, 1)


def test_no_jump_of_a_calendar_ends_a_lease_early(zone):
    host = zone.host_of("solo")
    for name in zone.other_than(host):
        zone.machines[name].clock.calendar_offset_s = -zone.now
    zone.machines[host].clock.calendar_offset_s = SimClock.calendar_offset_s + 200 * 86400
    zone.run_for(30)
    zone.machines[host].kill_agent()
    for name in zone.other_than(host):
        zone.machines[name].clock.calendar_offset_s = SimClock.calendar_offset_s + 200 * 86400
    zone.run_for(6.5)
    assert (zone.host_of("solo"), zone.starts()) == (host, 1)


def test_without_a_majority_a_fenced_service_runs_nowhere_even_after_a_reboot(zone):
    host = zone.host_of("solo")
    for name in zone.machines:
        zone.machines[name].power_off()
    zone.start(host)
    zone.run_for(30)
    assert zone.running("solo") == []
    assert [task.detail for task in zone.client().tasks("solo")] == ["waits for a majority of a, b, c"]
    zone.start(zone.other_than(host)[0])
    zone.run_for(5)
    assert zone.host_of("solo") == host


def test_a_move_hands_the_lease_over_without_waiting_for_it_to_end(zone):
    target, began_at = zone.other_than(zone.host_of("solo"))[0], zone.now
    zone.client().wait(zone.client().move("solo", "app", to=target))
    assert zone.host_of("solo") == target
    assert zone.now - began_at < 4


def test_each_start_has_a_new_token(zone):
    engine, first = zone.machines[zone.host_of("solo")].engine, token(zone)
    engine.exit(next(iter(engine.containers)), 1)
    zone.run_for(2)
    assert token(zone) == first + 1


def test_the_voters_change_only_while_nothing_is_fenced(zone):
    client = zone.client()
    with pytest.raises(InputError, match="cannot change while it is fenced"):
        client.deploy(SOLO, voters=["a"])
    client.wait(client.remove("solo"))
    with pytest.raises(NotFoundError, match="no node 'z'"):
        client.deploy(SOLO, voters=["z"])
    receipt = client.deploy(SOLO, voters=["a"])
    assert receipt.warnings == ("fenced services stop whenever a is away",)
    client.wait(receipt)


def test_a_lease_that_has_ended_is_not_revived_for_a_slow_start(zone):
    old = zone.host_of("solo")
    engine, answers = zone.machines[old].engine, asyncio.Event()
    remove = engine.remove

    async def remove_late(key, **options):
        await answers.wait()
        await remove(key, **options)

    engine.remove = remove_late
    engine.exit(next(iter(engine.containers)), 1)
    zone.run_for(2)
    zone.cut_off(old)
    zone.run_for(15)
    second = token(zone)
    zone.heal()
    zone.machines[zone.host_of("solo")].power_off()
    zone.run_for(15)
    answers.set()
    zone.run_for(15)
    assert token(zone) > second


def test_an_agent_that_is_cut_off_stops_the_container_if_its_watchdog_has_died(make_zone):
    zone = make_zone("abc", checked=False)  # That is late, so the two overlap.
    zone.client().wait(zone.client().deploy(SOLO))
    old = zone.host_of("solo")
    zone.cut_off(old)
    engine = zone.machines[old].engine
    engine._unfence(next(iter(engine.containers)))
    zone.run_for(15)
    assert zone.host_of("solo") != old


def test_a_service_that_is_no_longer_fenced_starts_once(zone):
    zone.client().deploy(compose_of("solo", group_of_one("app")))
    zone.run_for(15)
    assert (len(zone.running("solo")), zone.starts()) == (1, 2)


def test_new_voters_wait_for_the_lease_of_a_holder_that_is_cut_off(make_zone):
    zone = make_zone("abcde", checked=False)  # They count tokens from 1 again.
    zone.client().wait(zone.client().deploy(SOLO, voters=["a", "b", "c"]))
    old = zone.host_of("solo")
    zone.cut_off(old)
    others = zone.other_than(old)
    client = zone.client(others[0])
    client.wait(client.remove("solo"))
    client.wait(client.deploy(SOLO, voters=others[-1:]))
    assert not any(container.running for container in zone.machines[old].engine.containers.values())
