"""An update waits for its window and for holds. The simulator's calendar starts at 08:00 UTC."""

from contextlib import closing
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from fogorch.client import ComposeError, NotRunningError
from fogorch.spec.windows import Window
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import WAN
from node_agent.tasks import holds
from tests.support.updates import fail_on, images, serve, web
from tests.support.zones import Zones

TILL = ContainerKey("shop", "till", 0)
SOON = '{update_window: "08:10-08:20"}'


def shop(image="till:1", extension="{}", more=""):
    return f"""
    x-fogorch: {extension}
    services:
      till:
        image: {image}
        healthcheck: {{test: [CMD, "true"]}}
        deploy: {{mode: global}}
      {more}
    """


@pytest.fixture
def zone(make_zone):
    return make_zone("ab")


@pytest.fixture
def deploy(zone, written):
    def deploy(*parts, **options):
        receipt = zone.client().deploy(written(shop(*parts)), **options)
        zone.run_for(30)
        return receipt

    return deploy


def restart_agents(zone):
    for name, machine in zone.machines.items():
        machine.kill_agent()
        zone.start(name)
    zone.run_for(30)


def detail(zone):
    return zone.client().status("shop").zones[0].detail


def test_an_update_is_fetched_at_once_and_waits_for_its_window_across_a_restart(zone, deploy):
    deploy("till:1", SOON)
    receipt = deploy("till:2", SOON)
    assert receipt.warnings == (
        "what runs changes only in the update window 08:10-08:20; --now overrides that",
    )
    assert all("till:2" in str(machine.engine.images) for machine in zone.machines.values())
    restart_agents(zone)
    assert detail(zone) == "till/0 on a: version 2 waits for the update window 08:10-08:20"
    zone.run_for(598 - zone.now)
    assert images(zone, "till") == ["till:1"] * 2
    zone.run_for(30)
    assert (images(zone, "till"), detail(zone)) == (["till:2"] * 2, "")


@pytest.mark.parametrize(
    ("extension", "updated"), [(SOON, ["till:2", "till:1"]), (SOON[:-1] + ", timezone: utc}", ["till:2"] * 2)]
)
def test_each_node_goes_by_its_own_time_zone_unless_the_file_names_one(zone, deploy, extension, updated):
    zone.machines["b"].clock.timezone = ZoneInfo("Asia/Tokyo")
    deploy("till:1", extension)
    deploy("till:2", extension)
    zone.run_for(700)
    assert images(zone, "till") == updated


@pytest.mark.parametrize("mode", ["replicated", "global"])
def test_services_come_and_go_only_in_the_window(zone, deploy, mode):
    deploy(
        "till:1",
        SOON,
        f"old: {{image: old, deploy: {{mode: {mode}, replicas: 1}}}}".replace(
            "global, replicas: 1", "global"
        ),
    )
    deploy(
        "till:1",
        SOON,
        f"new: {{image: new, deploy: {{mode: {mode}, replicas: 1}}}}".replace(
            "global, replicas: 1", "global"
        ),
    )
    assert (bool(images(zone, "old")), bool(images(zone, "new"))) == (True, False)
    assert all(
        "waits for the update window" in t.detail for t in zone.client().tasks() if t.service != "till"
    )
    zone.run_for(1300)
    assert (bool(images(zone, "old")), bool(images(zone, "new"))) == (False, True)
    zone.machines[zone.nodes_of("new")[0]].power_off()
    zone.run_for(30)
    assert images(zone, "new") == ["new"]


def test_scaling_and_removal_wait_for_nothing(zone, deploy):
    deploy("till:1", SOON, "web: {image: web, deploy: {replicas: 1}}")
    zone.machines["a"].engine.hold(TILL)
    for replicas in (3, 2):
        zone.client().wait(zone.client().scale("shop", {"web": replicas}), timeout_s=10)
    zone.client().wait(zone.client().remove("shop"), timeout_s=10)
    assert zone.running("shop") == []


def test_a_failed_copy_goes_back_at_once_whatever_the_window_and_its_hold(zone, deploy):
    deploy("till:1", SOON)
    fail_on(zone, "ab", "till:2")
    for machine in zone.machines.values():
        machine.engine.on_change.append(lambda e=machine.engine: "till:2" in str(e.launches) and e.hold(TILL))
    with pytest.raises(NotRunningError, match="rolled back"):
        zone.client().wait(deploy("till:2", SOON, now=True))
    assert images(zone, "till") == ["till:1"] * 2


def test_a_hold_keeps_only_its_own_node_waiting_across_a_restart(zone, deploy):
    deploy()
    zone.machines["a"].engine.hold(TILL)
    deploy("till:2")
    restart_agents(zone)
    assert images(zone, "till") == ["till:1", "till:2"]
    assert detail(zone) == "till/0 on a: version 2 waits for the hold of till"
    zone.machines["a"].engine.hold(TILL, is_held=False)
    zone.run_for(5)
    assert images(zone, "till") == ["till:2"] * 2


def test_a_hold_also_keeps_what_the_container_may_need(zone, deploy):
    deploy("till:1", "{}", "db: {image: 'db:1', deploy: {mode: global}}")
    zone.machines["a"].engine.hold(TILL)
    deploy("till:1", "{}", "db: {image: 'db:2', deploy: {mode: global}}")
    assert images(zone, "db") == ["db:1", "db:2"]


def test_a_hold_counts_that_begins_while_the_update_waits_for_a_dependency(zone, written):
    text = """
    services:
      db: {image: "db:1", healthcheck: {test: [CMD, "true"]}}
      till: {image: "till:1", depends_on: {db: {condition: service_healthy}}}
    """
    zone.client().wait(zone.client().deploy(written(text)))
    engine = zone.machines[zone.nodes_of("till")[0]].engine
    engine.healthy_after_s = 20
    zone.client().deploy(written(text.replace(":1", ":2")))
    zone.run_for(10)
    engine.hold(TILL)
    zone.run_for(60)
    assert (images(zone, "db"), images(zone, "till")) == (["db:2"], ["till:1"])
    engine.hold(TILL, is_held=False)
    zone.run_for(5)
    assert images(zone, "till") == ["till:2"]


def test_a_hold_ends_after_its_time_however_often_the_agent_restarts(make_zone, written, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_HOLD_S", 3600)
    zone = make_zone("a", timing=WAN)
    zone.client().wait(zone.client().deploy(written(shop())))
    zone.machines["a"].engine.hold(TILL)
    zone.client().deploy(written(shop("till:2")))
    for _ in range(3):
        zone.run_for(1100)
        restart_agents(zone)
    assert images(zone, "till") == ["till:1"]
    zone.run_for(600)
    assert (images(zone, "till"), len(zone.events("hold-expired"))) == (["till:2"], 1)


def test_a_hold_under_an_update_that_was_rolled_back_does_not_use_up_the_next(zone, deploy, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_HOLD_S", 600)
    engine = zone.machines["a"].engine
    deploy()
    fail_on(zone, "ab", "till:2")
    engine.hold(TILL)
    deploy("till:2")
    engine.hold(TILL, is_held=False)
    zone.run_for(700)
    engine.hold(TILL)
    deploy("till:3")
    assert (images(zone, "till"), zone.events("hold-expired")) == (["till:1", "till:3"], [])


def test_holds_are_not_used_up_while_the_image_is_on_its_way(zone, deploy, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_HOLD_S", 600)
    engine = zone.machines["a"].engine
    deploy()
    engine.pull_delay_s = (700, 700)
    engine.hold(TILL)
    deploy("till:2")
    zone.run_for(700)
    assert images(zone, "till") == ["till:1", "till:2"]


def test_a_held_replica_is_not_moved_away_for_want_of_the_image(make_zone):
    zone = make_zone("abc")
    serve(zone, web(replicas=2))
    engine, key = zone.machines[dict(zone.running("shop"))[0]].engine, ContainerKey("shop", "web", 0)
    engine.hold(key)
    engine.unpullable.add("app:2")
    zone.deploy("shop", web("app:2", replicas=2))
    zone.run_for(60)
    assert engine.containers[key].running


def test_a_hold_that_begins_after_the_turn_keeps_only_its_own_node_waiting(make_zone, written):
    text = """
    services:
      db: {image: "db:1", healthcheck: {test: [CMD, "true"]}, deploy: {mode: global}}
      till: {image: "till:1", depends_on: {db: {condition: service_healthy}}, deploy: {mode: global}}
    """
    zone = make_zone("abc")
    zone.client().wait(zone.client().deploy(written(text)))
    for machine in zone.machines.values():
        machine.engine.healthy_after_s = 20
    zone.client().deploy(written(text.replace(":1", ":2")))
    zone.run_for(10)
    node = next(task.node for task in zone.client().tasks("shop") if task.service == "till" and task.current)
    zone.machines[node].engine.hold(TILL)
    zone.run_for(300)
    assert (images(zone, "till").count("till:2"), "waits for the hold of till" in detail(zone)) == (2, True)
    zone.machines[node].engine.hold(TILL, is_held=False)
    zone.run_for(30)
    assert images(zone, "till") == ["till:2"] * 3


def test_a_lost_replica_is_replaced_though_its_service_was_added_today(zone, deploy):
    window, new = '{update_window: "02:00-05:00"}', "new: {image: 'new:%d', deploy: {replicas: 1}}"
    deploy("till:1", window)
    deploy("till:1", window, new % 1, now=True)
    deploy("till:1", window, new % 2)
    zone.machines[zone.nodes_of("new")[0]].power_off()
    zone.run_for(120)
    assert len(images(zone, "new")) == 1


def test_a_zone_that_has_missed_the_window_starts_an_added_service_in_the_next(written):
    with closing(Zones("a1 b1")) as fleet:
        fleet.client().wait(fleet.client().deploy(written(shop("till:1", SOON))))
        fleet.isolate("b")
        fleet.client().deploy(written(shop("till:2", SOON, "new: {image: new, deploy: {mode: global}}")))
        fleet.run_for(1300)
        fleet.heal()
        fleet.run_for(60)
        assert (images(fleet, "till"), fleet.nodes_of("new")) == (["till:2", "till:1"], ["a1"])


def test_a_restart_with_now_hurries_only_what_it_restarts(zone, deploy):
    other = "other: {image: other, deploy: {replicas: 1}}"
    deploy("till:1", SOON, other)
    deploy("till:2", SOON, other)
    starts = zone.starts()
    zone.client().restart("shop", ["other"], now=True)
    zone.run_for(30)
    assert (images(zone, "till"), zone.starts() - starts) == (["till:1"] * 2, 1)


def test_now_overrides_both_for_that_change_alone(zone, deploy):
    deploy("till:1", SOON)
    zone.machines["a"].engine.hold(TILL)
    deploy("till:2", SOON)
    assert deploy("till:2", SOON, now=True).warnings == ()
    assert images(zone, "till") == ["till:2"] * 2
    assert not deploy("till:2", SOON).changed
    deploy("till:3", SOON)
    assert images(zone, "till") == ["till:2"] * 2


@pytest.mark.parametrize(
    ("hours", "at", "opens"),
    [
        ("02:00-05:00", "2027-01-15 01:59", "2027-01-15 02:00"),
        (" 2.00 \N{EN DASH} 5.00", "2027-01-15 04:59", "2027-01-15 04:59"),
        ("02:00-05:00", "2027-01-15 05:00", "2027-01-16 02:00"),
        ("22:00-02:00", "2027-01-15 01:00", "2027-01-15 01:00"),
        ("22:00-24:00", "2027-01-15 00:00", "2027-01-15 22:00"),
        ("00:00-24:00", "2027-01-15 12:00", "2027-01-15 12:00"),
        ("04:00-05:00", "2027-03-27 12:00", "2027-03-28 04:00"),  # The clocks go forward in that night,
        ("02:00-03:00", "2027-03-27 12:00", "2027-03-29 02:00"),  # so this hour does not exist.
    ],
)
def test_a_window_follows_the_clock_on_the_wall(hours, at, opens):
    at, opens = (datetime.fromisoformat(t).replace(tzinfo=ZoneInfo("Europe/Berlin")) for t in (at, opens))
    assert Window.parse(hours, "Europe/Berlin").next_open(at.timestamp(), UTC) == opens.timestamp()


@pytest.mark.parametrize(
    ("extension", "cause"),
    [
        ("{update_window: at night}", 'write it like "02:00-05:00"'),
        ("{update_window: 02:00-25:00}", "not two times of day"),
        ("{update_window: 02:00-02:00}", "closes as soon as it opens"),
        ("{update_window: [02:00-05:00]}", "must be"),
        ("{update_window: 02:00-05:00, timezone: Europe/Berln}", "did you mean 'Europe/Berlin'"),
        ("{update_window: 02:00-05:00, timezone: ../../etc/passwd}", "no time zone"),
        ("{update-window: 02:00-05:00}", "did you mean 'update_window'"),
    ],
)
def test_a_window_that_cannot_be_read_is_refused_with_the_cause(written, extension, cause):
    with pytest.raises(ComposeError, match=cause):
        written(shop(extension=extension))


def test_a_window_under_a_service_is_refused_with_where_it_belongs(written):
    with pytest.raises(ComposeError, match="at the top level"):
        written(shop(more=f"web: {{image: web, x-fogorch: {SOON}}}"))
