"""Stories about updates, restarts, dependencies and moves."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from fogorch.client import FogorchError, NotRunningError
from fogorch.spec.stack import Dependency, Group, Restart, Service
from node_agent.runtime.interface import ContainerKey
from sim.stacks import compose_of, group_of_one

APP = ContainerKey("web", "app", 0)


def together(*services):
    return Group("default", services)


def engine_of(zone, stack):
    return zone.machines[zone.client().tasks(stack)[0].node].engine


def test_deploying_again_replaces_only_what_changed(zone):
    api, cache = Service("api", "api:1"), Service("cache", "cache:1")
    zone.deploy("web", together(api, cache))
    zone.settle()
    assert not zone.deploy("web", together(api, cache)).changed
    zone.deploy("web", together(replace(api, image="api:2"), replace(cache, radar={"cpu": 2})))
    zone.settle()
    assert {key.service: count for key, count in engine_of(zone, "web").starts.items()} == {
        "api": 2,
        "cache": 1,
    }


def test_the_old_version_serves_through_a_slow_pull(zone):
    zone.deploy("web")
    zone.settle()
    engine = engine_of(zone, "web")
    engine.pull_delay_s = (1000, 1000)
    zone.deploy("web", image="app:2")
    zone.run_for(990)
    assert (engine.containers[APP].running, engine.launches[APP].service.image) == (True, "app:1")
    assert zone.client().tasks("web")[0].detail == "version 2: pulling app:2"
    zone.run_for(20)
    assert (engine.containers[APP].running, engine.launches[APP].service.image) == (True, "app:2")


def test_an_update_that_does_not_fit_in_place_moves_without_a_gap(make_zone):
    zone = make_zone("ab", memory_mib=1000)
    zone.deploy("web", memory_mib=400)
    zone.settle()
    first = zone.host_of("web")
    zone.machines[zone.other_than(first)[0]].power_off()
    zone.deploy("filler", memory_mib=500)
    zone.settle()
    zone.deploy("web", memory_mib=800)
    zone.run_for(30)
    assert zone.host_of("web") == first

    zone.machines[first].engine.on_change.append(lambda: counts.append(len(zone.running("web"))))
    counts = []
    zone.start()
    zone.settle()
    assert zone.host_of("web") != first
    assert min(counts) == 1


def test_a_service_can_change_groups(zone):
    api, cache = Service("api", "api:1"), Service("cache", "cache:1")
    zone.deploy("web", together(api, cache))
    zone.settle()
    zone.deploy("web", Group("api", (api,), replicas=5), together(cache))
    zone.settle()
    assert zone.running_slots("web") == [0, 0, 1, 2, 3, 4]
    zone.deploy("web", together(api, cache))
    zone.settle()
    assert zone.running_slots("web") == [0, 0]


def test_scaling_one_service_scales_its_group(zone):
    zone.deploy("web", together(Service("api", "api:1"), Service("cache", "cache:1")))
    client = zone.client()
    client.wait(client.scale("web", {"cache": 3}))
    assert zone.running_slots("web") == [0, 0, 1, 1, 2, 2]
    assert len(set(zone.running("web"))) == 3
    client.wait(client.scale("web", {"api": 1}))
    assert zone.running_slots("web") == [0, 0]


def test_a_crashing_container_is_restarted_ever_more_slowly(zone):
    receipt = zone.deploy("web")
    zone.settle()
    engine, started_at = engine_of(zone, "web"), []

    def crash():
        if engine.containers[APP].running:
            started_at.append(zone.now)
            zone.loop.call_soon(engine.exit, APP, 3)

    engine.on_change.append(crash)
    engine.exit(APP, 3)
    with pytest.raises(NotRunningError, match=r"web/app/0 keeps failing on .: exited with 3"):
        zone.client().wait(receipt)
    zone.run_for(300)
    pauses = [later - earlier for earlier, later in pairwise(started_at)]
    assert pauses[0] < 1 < pauses[2] < pauses[4] < pauses[6]
    assert 60 <= max(pauses) < 61


@pytest.mark.parametrize(
    ("restart", "code", "state"),
    [
        (Restart.ALWAYS, 0, "running"),
        (Restart.ON_FAILURE, 1, "running"),
        (Restart.ON_FAILURE, 0, "done"),
        (Restart.NO, 0, "done"),
        (Restart.NO, 1, "failed"),
    ],
)
def test_the_restart_policy_holds_through_a_reboot(zone, restart, code, state):
    zone.deploy("web", together(Service("app", "app:1", restart=restart)))
    zone.settle()
    host = zone.host_of("web")
    zone.machines[host].engine.exit(APP, code)
    zone.run_for(2)
    assert zone.client().tasks("web")[0].state == state
    zone.machines[host].power_off()
    zone.run_for(30)
    zone.start(host)
    zone.run_for(10)
    assert [task.state for task in zone.client().tasks("web")] == [state]
    assert (zone.starts() == 1) == (state != "running")


@pytest.mark.parametrize("apart", [False, True])
def test_a_service_starts_only_after_the_job_that_it_awaits(zone, apart):
    job = Service("job", "job:1", restart=Restart.NO)
    app = Service("app", "app:1", depends_on=(Dependency("job", completed=True),))
    zone.deploy("web", *([Group("app", (app,)), Group("job", (job,))] if apart else [together(app, job)]))
    zone.run_for(30)
    waiting, running = zone.client().tasks("web")
    assert (waiting.state, waiting.detail, running.state) == ("starting", "waits for job", "running")
    zone.machines[running.node].engine.exit(ContainerKey("web", "job", 0), 0)
    zone.run_for(2)
    assert [task.state for task in zone.client().tasks("web")] == ["running", "done"]


def test_work_goes_to_the_one_node_that_can_pull_its_image(zone):
    for name in zone.other_than("d"):
        zone.machines[name].engine.unpullable.add("app:1")
    zone.deploy("web")
    zone.run_for(30)
    assert zone.host_of("web") == "d"


def test_an_image_that_nobody_can_pull_is_reported(zone):
    for machine in zone.machines.values():
        machine.engine.unpullable.add("app:1")
    with pytest.raises(NotRunningError, match="cannot pull app:1: manifest unknown"):
        zone.client().wait(zone.deploy("web"), timeout_s=120)
    assert zone.now < 60


def test_a_move_starts_the_new_copy_first_and_survives_a_new_deploy(zone):
    zone.deploy("web")
    zone.settle()
    old, client, counts = zone.host_of("web"), zone.client(), []
    target = zone.other_than(old)[-1]
    zone.machines[old].engine.on_change.append(lambda: counts.append(len(zone.running("web"))))
    client.wait(client.move("web", "app", to=target))
    assert (zone.host_of("web"), min(counts)) == (target, 1)
    assert not zone.deploy("web").changed
    assert not client.move("web", "app", to=target).changed


def test_a_move_to_a_node_that_cannot_take_it_is_refused_at_once(zone):
    zone.deploy("web", group_of_one("app", replicas=5, port=80))
    zone.settle()
    with pytest.raises(FogorchError, match="it cannot move: 4 nodes with port 80/tcp in use"):
        zone.client().move("web", "app", replica=2)


def test_an_update_that_no_node_can_pull_leaves_the_old_container_running(zone):
    zone.deploy("web")
    zone.settle()
    before, starts = zone.running("web"), zone.starts()
    for machine in zone.machines.values():
        machine.engine.unpullable.add("app:2")
    zone.deploy("web", image="app:2")
    zone.run_for(700)
    assert (zone.running("web"), zone.starts()) == (before, starts)
    assert any("cannot pull app:2" in task.detail for task in zone.client().tasks("web"))


def test_a_dry_run_says_when_an_update_does_not_fit_where_it_is(zone):
    zone.deploy("web", group_of_one("app"), group_of_one("db", has_data=True))
    zone.settle()
    huge = group_of_one("app", memory_mib=9000), group_of_one("db", has_data=True, memory_mib=9000)
    app, db = (placement.summary for placement in zone.client().preview(compose_of("web", *huge)).placements)
    assert re.match("would need another node: . is a node short of memory", app)
    assert re.match("would wait: its data is on ., a node short of memory", db)
