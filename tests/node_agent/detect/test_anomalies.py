"""Stories about containers that misbehave. A row is a second here, and a detector learns from 60."""

import asyncio
import json
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest

from fogorch.spec.resources import Resources
from fogorch.spec.usage import METRICS, Handler, Reaction
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.handlers.webhooks import MAX_UNDER_WAY, Webhooks
from node_agent.worker import WorkerError
from sim.stacks import MIB, group_of_one
from tests.support.anomalies import FAST, HOOK, Services, anomalies, detectors, learn, restarts, service


@pytest.fixture
def learnt(make_zone):
    return partial(learn, make_zone)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("memory", lambda s: 3 * MIB * s),
        ("cpu", lambda _: 0.9),
        ("net_out", lambda _: 5e6),
        ("disk_write", lambda _: 3e7),
    ],
)
def test_the_right_metric_is_on_top_its_handler_fires_once_and_the_neighbour_is_left_alone(
    learnt, kind, extra
):
    zone, services = learnt(service("app", HOOK, any="webhook"))
    services.upset("app", **{kind: extra})
    zone.run_for(25)
    assert anomalies(zone) == [("app", kind)]
    assert restarts(zone) == {"app": 0, "quiet": 0}
    ((url, body),) = zone.machines["a"].posts
    anomaly = json.loads(body)["anomaly"]
    assert (url, anomaly["node"], anomaly["address"], anomaly["container"]) == (
        HOOK,
        "a",
        "a:7400",
        "shop.app.0.a",
    )
    assert anomaly["deviations"].keys() == set(METRICS)
    assert max(anomaly["deviations"], key=anomaly["deviations"].get) == kind


def test_a_detector_says_that_it_is_learning_until_it_has_enough_history(make_zone):
    zone = make_zone("a", monitoring=FAST)
    services = Services(zone)
    zone.deploy("shop", service("app"))
    zone.run_for(32)
    services.upset("app", cpu=lambda seconds: 2 * (seconds < 5))
    assert detectors(zone)["app"] in (f"still learning ({percent}%)" for percent in range(45, 56))
    zone.run_for(40)
    assert (detectors(zone)["app"], anomalies(zone)) == ("normal", [])

    zone.deploy(
        "shop", replace(service("app"), services=(replace(service("app").services[0], image="app:2"),))
    )
    zone.run_for(5)
    assert detectors(zone)["app"].startswith("still learning")


def test_models_outlive_the_agent_and_are_refitted_each_day(learnt):
    zone, services = learnt(service("app"))
    machine = zone.machines["a"]
    zone.run_for(2000)
    jobs = machine.worker.jobs
    zone.run_for(1440)
    assert machine.worker.jobs - jobs == 3

    machine.kill_agent()
    zone.start("a")
    zone.run_for(4)
    services.upset("app", cpu=lambda _: 1)
    zone.run_for(3)
    assert (anomalies(zone), machine.worker.jobs - jobs) == ([("app", "cpu")], 3)


def test_a_worker_that_dies_is_reported_and_tried_again(make_zone, monkeypatch):
    async def die(*_):
        raise WorkerError("the worker process died")

    zone = make_zone("a", monitoring=FAST)
    with monkeypatch.context() as patch:
        patch.setattr(zone.machines["a"].worker, "compute", die)
        zone.run_for(70)
    assert [event.message for event in zone.events("fit-failed")] == ["the host: the worker process died"]
    zone.run_for(60)
    assert detectors(zone) == {"": "normal"}


def test_restart_cures_a_leak_and_then_cools_down_even_through_a_restart_of_the_agent(learnt):
    zone, services = learnt(service("app", memory="restart"), cool_down_s=200)
    for expected in (1, 1):
        services.upset("app", memory=lambda seconds: 20 * MIB * seconds)
        zone.run_for(10)
        assert restarts(zone) == {"app": expected, "quiet": 0}
        zone.stop_agent("a")
        zone.start("a")
        zone.run_for(5)
    assert "no restart for shop/app/0: it is cooling down" in [e.message for e in zone.events("held-back")]


def test_a_handler_acts_again_after_its_cool_down(learnt):
    zone, services = learnt(service("app", cpu="restart"), cool_down_s=20)
    for _ in range(2):
        services.upset("app", cpu=lambda _: 3)
        zone.run_for(25)
    assert restarts(zone)["app"] == 2


def test_a_services_choice_beats_its_nodes_and_a_kind_beats_any(learnt):
    groups = service("own", cpu="record", any="restart"), service("silent", memory="restart")
    zone, services = learnt(*groups, on_anomaly=(Reaction("cpu", (Handler.WEBHOOK,)),), webhook=HOOK)
    services.upset("own", cpu=lambda _: 0.5)
    services.upset("silent", cpu=lambda _: 0.5)
    zone.run_for(5)
    told = {json.loads(body)["anomaly"]["service"] for _, body in zone.machines["a"].posts}
    assert (told, sum(restarts(zone).values())) == ({"silent", ""}, 0)


def test_a_fall_is_recorded_and_restarts_nothing(learnt):
    zone, services = learnt(service("app", any="restart"))
    services.upset("app", memory=lambda _: -39 * MIB)
    zone.run_for(10)
    assert (anomalies(zone), restarts(zone)["app"]) == ([("app", "memory")], 0)


def test_taint_keeps_new_work_away_for_a_cool_down(learnt):
    zone, services = learnt(service("app", any="taint"), nodes="ab", cool_down_s=30)
    home = next(task.node for task in zone.client().tasks("shop") if task.service == "app")
    services.upset("app", net_in=lambda _: 1e6)
    zone.run_for(5)
    zone.deploy("web", replicas=3)
    zone.run_for(2)
    assert zone.taints(home) == ["anomaly:avoid"]
    assert {node for _, node in zone.running("web")} == set(zone.other_than(home))
    zone.run_for(30)
    assert zone.taints(home) == []


def test_move_starts_the_new_copy_first_and_never_takes_work_from_its_data(learnt):
    zone, services = learnt(service("app", any="move"), service("db", has_data=True, any="move"), nodes="ab")
    before = {task.service: task.node for task in zone.client().tasks("shop")}
    copies = []
    for machine in zone.machines.values():
        machine.engine.on_change.append(lambda: copies.append(len(zone.running("shop"))))
    services.upset("app", cpu=lambda _: 0.5)
    services.upset("db", cpu=lambda _: 0.5)
    zone.run_for(10)
    after = {task.service: task.node for task in zone.client().tasks("shop")}
    assert after == before | {"app": zone.other_than(before["app"])[0]}
    assert (min(copies), max(copies)) == (3, 4)
    assert [e.message for e in zone.events("held-back")] == ["no move for shop/db/0: it is tied to this node"]


def test_the_host_has_a_detector_too_which_excuses_what_a_deploy_does(learnt):
    zone, _ = learnt()
    zone.deploy("more", replicas=20)
    zone.run_for(25)
    assert zone.events("anomaly") == []
    zone.machines["a"].meter.load = Resources(net_in_bytes_per_s=10**8)
    zone.run_for(3)
    ((anomaly),) = (event.anomaly for event in zone.events("anomaly"))
    assert (anomaly.container, anomaly.kind) == ("", "net_in")


def test_gaps_restarts_and_clock_jumps_raise_no_alarm(learnt):
    zone, services = learnt(service("app"))
    machine = zone.machines["a"]
    for disturb in (
        lambda: services.upset("app", disk=None, disk_read=None),
        lambda: setattr(machine.clock, "calendar_offset_s", 0),
        lambda: machine.engine.exit(("shop", "app", 0), 1),
        lambda: setattr(machine.clock, "calendar_offset_s", 4e9),
        machine.power_off,
        lambda: zone.start("a"),
    ):
        disturb()
        zone.run_for(40)
    assert (zone.events("anomaly"), set(detectors(zone).values())) == ([], {"normal"})


def test_memory_that_cannot_be_read_is_reported_once_and_shown_as_unknown(learnt):
    zone, services = learnt(service("app"))
    services.upset("app", memory=None)
    zone.run_for(30)
    (row,) = (row for row in zone.client().usage("shop").rows if row.service == "app")
    assert ("memory" in row.used, len(zone.events("unmeasured")), anomalies(zone)) == (False, 1, [])


def test_the_papers_detector_waits_for_1000_rows_and_sees_five_metrics(learnt):
    zone, services = learnt(service("app"), monitoring=replace(FAST, detector="paper"))
    assert detectors(zone)["app"].startswith("still learning (")
    zone.run_for(990)
    services.upset("app", cpu=lambda _: 1, memory=lambda _: 10 * MIB)
    zone.run_for(3)
    latest = [e.anomaly for e in zone.events("anomaly") if e.anomaly.service == "app"][-1]
    assert (latest.kind, len(latest.deviations)) == ("cpu", 5)


def test_top_gives_use_beside_the_reservation_now_and_over_time(learnt):
    zone, services = learnt(
        replace(group_of_one("app", memory_mib=100)), monitoring=replace(FAST, detector="off")
    )
    services.upset("app", cpu=lambda seconds: 2 * (seconds < 10))
    zone.run_for(2000)
    now, lately, ever = (zone.client().usage("shop", over_s=over_s).rows[0] for over_s in (0, 600, 1e6))
    assert (now.used["memory"], now.reserved.memory_bytes) == (pytest.approx(40 * MIB, rel=0.1), 100 * MIB)
    assert (lately.peak["cpu"], ever.peak["cpu"]) == pytest.approx((0.1, 2.1), abs=0.02)

    row = zone.client().usage("shop", over_s=2050, node=now.node, points=10).rows[0]
    assert [round(point.peak["cpu"]) for point in row.series] == [2] + [0] * 9
    assert row.series[-1].time - row.series[0].time == pytest.approx(9 * 205)
    assert ever.used["cpu"] == pytest.approx(0.11, abs=0.002)


def test_a_follower_gets_each_event_once_through_a_crash_and_a_cut(make_zone):
    zone, troubles = make_zone("ab"), []
    past = len(zone.client().events().events)
    follower = zone.client("a").follow_events(on_trouble=troubles.append)
    seen = list(islice(follower, past))
    for name in ("one", "two"):
        zone.loop.call_soon(zone.machines["b"].agent.events.record, "note", name)
    seen += islice(follower, 2)
    zone.machines["b"].power_off()
    zone.loop.call_later(20, lambda: asyncio.ensure_future(zone.machines["b"].start()))
    zone.loop.call_later(30, lambda: zone.machines["b"].agent.events.record("note", "three"))
    while seen[-1].message != "three":
        seen.append(next(follower))
    assert [event.message for event in seen if event.kind == "note"] == ["one", "two", "three"]
    assert troubles == ["no answer from b"]


def test_a_webhook_that_hangs_holds_up_only_its_own_messages_and_one_that_fails_is_retried(make_zone):
    zone, tries = make_zone("a"), []
    agent = zone.machines["a"].agent

    async def post(url, body):
        tries.append(url)
        await asyncio.sleep(1e6 if "hangs" in url else 0)
        return "it answered 500" * ("fails" in url)

    async def send():
        webhooks, event = Webhooks(agent.routines, agent.events, post), agent.events.record("anomaly", "")
        for host in ["hangs"] * 100 + ["fails", "works"]:
            webhooks.send(f"http://{host}.example/secret", event)

    zone.loop.run(send())
    zone.run_for(60)
    assert [sum(host in url for url in tries) for host in ("hangs", "fails", "works")] == [
        MAX_UNDER_WAY,
        3,
        1,
    ]
    last = zone.events("webhook-failed")[-1].message
    assert (last.startswith("fails.example was not told"), last.endswith("500"), "secret" in last) == (
        True,
        True,
        False,
    )


def test_a_relapse_after_a_restart_is_reported_and_handled_when_the_cool_down_ends(learnt):
    zone, services = learnt(service("app", cpu="restart"), cool_down_s=30)
    for _ in range(2):
        services.upset("app", cpu=lambda _: 0.9)
        zone.run_for(7)
    assert (anomalies(zone), restarts(zone)["app"]) == ([("app", "cpu")] * 2, 1)
    zone.run_for(25)
    assert restarts(zone)["app"] == 2


def test_a_fall_does_not_hide_the_rise_that_follows(learnt):
    zone, services = learnt(service("app", any="restart"))
    services.upset("app", memory=lambda seconds: -35 * MIB if seconds < 3 else 20 * MIB * seconds)
    zone.run_for(10)
    assert restarts(zone)["app"] == 1


@pytest.mark.parametrize(
    ("growth", "found"), [(lambda s: MIB * s, [("app", "memory")]), (lambda s: 3 * MIB * min(s, 25), [])]
)
def test_a_leak_from_the_very_start_is_found_and_a_cache_that_fills_is_not(make_zone, growth, found):
    zone = make_zone("a", monitoring=FAST)
    services = Services(zone)
    zone.deploy("shop", service("app"))
    zone.run_for(3)
    services.upset("app", memory=growth)
    zone.run_for(90)
    assert anomalies(zone) == found


def test_containers_that_come_and_go_only_delay_the_hosts_own_anomaly(learnt):
    zone, _ = learnt(service("app"))
    for replicas in (1, 0, 1, 0):
        zone.deploy("restless", replicas=replicas)
        zone.run_for(3)
        zone.machines["a"].meter.load = Resources(net_in_bytes_per_s=10**8)
        zone.run_for(5)
    assert [(e.anomaly.service, e.anomaly.kind) for e in zone.events("anomaly")] == [("", "net_in")]


def test_a_model_of_the_first_release_is_replaced_at_once_by_one_from_the_stored_history(learnt):
    zone, services = learnt(service("app"), for_s=200)
    machine = zone.machines["a"]
    subjects = list(machine.agent.anomalies.trackers)
    zone.stop_agent("a")
    for subject in subjects:
        tick, model = machine.archive.model(f"{DefaultDetector.model_name} {subject.key}")
        del model["variances"]
        machine.archive.keep_model(f"default {subject.key}", tick, model | {"usual": np.array(0.7)})
        machine.archive._db.execute(
            "DELETE FROM models WHERE name LIKE 'default-%' AND name LIKE ?", [f"% {subject.key}"]
        )
    zone.start("a")
    zone.run_for(4)
    assert set(detectors(zone).values()) == {"normal"}
    assert min(tracker.detector.model["rows"] for tracker in machine.agent.anomalies.trackers.values()) > 190
    services.upset("app", cpu=lambda _: 1)
    zone.run_for(3)
    assert anomalies(zone) == [("app", "cpu")]


def test_a_metric_that_has_settled_at_a_new_level_is_not_blamed_for_another(learnt):
    zone, services = learnt(service("app"), for_s=500)
    services.upset("app", memory=lambda _: 400 * MIB)
    zone.run_for(100)
    services.upset("app", cpu=lambda _: 0.9)
    zone.run_for(3)
    assert anomalies(zone) == [("app", "memory"), ("app", "cpu")]
