"""Rolling updates, going back, history and jobs, on virtual time."""

import asyncio
from contextlib import closing
from functools import partial

import pytest

from fogorch.client import Change, FogorchError, NotFoundError, NotRunningError
from fogorch.errors import EngineError
from fogorch.spec.ranking import rank
from node_agent.runtime.interface import ContainerKey, Health
from tests.support.updates import images
from tests.support.zones import Zones


def shop(image="app:1", replicas=4, deploy="", more=""):
    return f"""
    services:
      web:
        image: {image}
        healthcheck: {{test: [CMD, "true"]}}
        deploy: {{replicas: {replicas}, {deploy}}}
        {more}
      cache:
        image: cache:1
    """


def misbehave(engine, launch):
    later = asyncio.get_running_loop().call_later
    if launch.service.image == "crashes:1":
        later(0.1, engine.exit, launch.key, 3)
    elif launch.service.image == "sickens:1":
        later(2, engine.set_health, launch.key, Health.UNHEALTHY)


class Watch:
    """Keeps the fewest healthy replicas of `web`, and the images that have run."""

    def __init__(self, zone):
        self.zone, self.fewest, self.starts = zone, 99, []
        for machine in zone.machines.values():
            machine.engine.on_change.append(self.count)
            machine.engine.behaviour = partial(self.note, machine.engine)

    def note(self, engine, launch):
        self.starts.append((self.zone.now, launch.key, launch.service.image))
        misbehave(engine, launch)

    def count(self):
        containers = (pair for m in self.zone.machines.values() for pair in m.engine.containers.items())
        healthy = [
            key for key, c in containers if key.service == "web" and c.running and c.health == "healthy"
        ]
        self.fewest = min(self.fewest, len(healthy))

    def replicas_that_ran(self, image):
        return {key.replica for _, key, each in self.starts if each == image}


@pytest.fixture
def zone(make_zone):
    return make_zone("abc")


@pytest.fixture
def up(zone, written):
    def deploy(text):
        client = zone.client()
        return client.wait(client.deploy(written(text)))

    return deploy


@pytest.mark.parametrize(("parallelism", "fewest"), [(1, 3), (2, 2), (0, 0)])
def test_an_update_takes_no_more_replicas_at_once_than_it_may(zone, up, parallelism, fewest):
    up(shop())
    watch = Watch(zone)
    up(shop("app:2", deploy=f"update_config: {{parallelism: {parallelism}}}"))
    assert images(zone) == ["app:2"] * 4
    assert watch.fewest == fewest
    assert {key.service for _, key, _ in watch.starts} == {"web"}


def test_the_first_replica_is_monitored_and_the_others_keep_the_delay(zone, up):
    up(shop(replicas=3))
    watch = Watch(zone)
    up(shop("app:2", 3, "update_config: {monitor: 12s, delay: 4s}"))
    first, second, third = (at for at, _, _ in watch.starts)
    assert second - first > 12
    assert 4 < third - second < 9


@pytest.mark.parametrize(
    ("image", "why"),
    [
        ("crashes:1", "exited with 3"),
        ("sickens:1", "its health check fails"),
        ("missing:1", "manifest unknown"),
    ],
)
def test_a_bad_version_goes_back_by_itself_after_one_replica(zone, up, image, why):
    up(shop())
    watch = Watch(zone)
    for machine in zone.machines.values():
        machine.engine.unpullable.add("missing:1")
    with pytest.raises(NotRunningError, match=f"version 2 of shop/web rolled back: web/. on .*{why}"):
        up(shop(image))
    zone.settle()
    assert images(zone) == ["app:1"] * 4
    assert watch.fewest >= (4 if image == "missing:1" else 3)
    assert len(watch.replicas_that_ran(image)) <= 1
    assert all("version 2 rolled back" in t.detail for t in zone.client().tasks("shop") if t.service == "web")


def test_what_was_rolled_back_is_the_basis_for_the_next_change(zone, up):
    up(shop(replicas=2))
    Watch(zone)
    with pytest.raises(NotRunningError):
        up(shop("crashes:1", 2))
    zone.client().wait(zone.client().scale("shop", {"web": 3}))
    assert images(zone) == ["app:1"] * 3
    assert [(v.number, v.note, v.outcome.split(":")[0]) for v in zone.client().history("shop")] == [
        (1, "deploy", ""),
        (2, "deploy", "web rolled back"),
        (3, "scale web=3", ""),
    ]


def test_a_paused_update_stays_as_it_is_until_the_user_goes_back(zone, up):
    up(shop(replicas=3))
    watch = Watch(zone)
    with pytest.raises(NotRunningError, match="update paused: web/"):
        up(shop("sickens:1", 3, "update_config: {failure_action: pause}"))
    zone.run_for(20)
    assert sorted(images(zone)) == ["app:1", "app:1", "sickens:1"]
    zone.client().wait(zone.client().roll_back("shop"))
    assert images(zone) == ["app:1"] * 3
    assert watch.replicas_that_ran("app:1") == watch.replicas_that_ran("sickens:1")


def test_continue_takes_a_bad_version_everywhere(zone, up):
    up(shop(replicas=2))
    Watch(zone)
    with pytest.raises(NotRunningError, match="health check fails"):
        up(shop("sickens:1", 2, "update_config: {failure_action: continue}"))
    assert images(zone) == ["sickens:1"] * 2


def test_a_fix_for_a_broken_stack_goes_out_at_once_and_never_back(zone, up, written):
    Watch(zone)
    with pytest.raises(NotRunningError, match="keeps failing"):
        up(shop("crashes:1", 2))
    zone.client().deploy(written(shop("sickens:1", 2)))
    zone.run_for(15)
    assert images(zone) == ["sickens:1"] * 2


def test_a_failed_service_does_not_keep_another_of_its_group_from_going_back(zone, written):
    text = """
    services:
      web: {image: 'app:1'}
      once: {image: 'crashes:1', restart: 'no'}
      never: {image: 'db:1', depends_on: {once: {condition: service_completed_successfully}}}
    """
    Watch(zone)
    zone.client().deploy(written(text))
    zone.run_for(3)
    with pytest.raises(NotRunningError, match="rolled back: web/0"):
        zone.client().wait(zone.client().deploy(written(text.replace("app:1", "crashes:1"))))
    assert images(zone) == ["app:1"]


def test_a_second_bad_version_in_mid_update_goes_back_to_the_last_good_one(zone, up, written):
    up(shop(replicas=2))
    Watch(zone)
    zone.client().deploy(written(shop("sickens:1", 2)))
    zone.run_for(1)
    with pytest.raises(NotRunningError, match="version 3 of shop/web rolled back"):
        up(shop("crashes:1", 2))
    assert images(zone) == ["app:1"] * 2


def test_the_next_steward_carries_an_update_on(zone, up, written):
    up(shop())
    steward, other, _ = rank("shop", zone.machines)
    receipt = zone.client(other).deploy(written(shop("app:2")))
    zone.run_for(2)
    zone.machines[steward].power_off()
    zone.client(other).wait(receipt)
    assert images(zone) == ["app:2"] * 4


@pytest.mark.parametrize(("nodes", "fewest"), [("abc", 1), ("a", 0)])
def test_start_first_keeps_a_lone_replica_up_if_another_node_can_take_it(make_zone, written, nodes, fewest):
    zone = make_zone(nodes)
    client = zone.client()
    client.wait(client.deploy(written(shop(replicas=1))))
    watch = Watch(zone)
    client.wait(client.deploy(written(shop("app:2", 1, "update_config: {order: start-first}"))))
    assert (images(zone), watch.fewest) == (["app:2"], fewest)


def test_a_global_service_is_updated_node_by_node_and_passes_one_that_cannot_pull(zone, up, written):
    up(shop().replace("replicas: 4", "mode: global"))
    watch = Watch(zone)
    zone.machines["b"].engine.unpullable.add("app:2")
    zone.client().deploy(written(shop("app:2").replace("replicas: 4", "mode: global")))
    zone.run_for(35)
    assert (images(zone), watch.fewest) == (["app:2", "app:1", "app:2"], 2)
    zone.machines["b"].engine.unpullable.clear()
    zone.settle()
    assert images(zone) == ["app:2"] * 3


def test_an_update_is_paced_and_rolled_back_across_zones(written):
    spread = "placement: {preferences: [spread: node.zone]}"
    with closing(Zones("a1 a2 b1 g1")) as fleet:
        client = fleet.client()
        client.wait(client.deploy(written(shop(replicas=3, deploy=spread))))
        assert len({node[0] for node in fleet.nodes_of("web")}) == 3
        watch = Watch(fleet)
        client.wait(client.deploy(written(shop("app:2", 3, spread))))
        with pytest.raises(NotRunningError, match="rolled back"):
            client.wait(client.deploy(written(shop("crashes:1", 3, spread))))
        assert (images(fleet), watch.fewest) == (["app:2"] * 3, 2)


def test_a_dry_run_and_the_history_show_what_differs_but_no_variables_value(zone, up, written):
    up(shop(replicas=1, more="environment: {PASSWORD: one}"))
    text = shop("app:2", 2, more="environment: {PASSWORD: two}").replace("cache:\n", "store:\n")
    changes = (
        Change("cache", "", "cache:1", None),
        Change("store", "", None, "cache:1"),
        Change("web", "image", "app:1", "app:2"),
        Change("web", "deploy.replicas", "1", "2"),
        Change("web", "environment.PASSWORD", "(hidden)", "(hidden)"),
    )
    assert zone.client().preview(written(text)).changes == changes
    up(text)
    assert zone.client().history("shop")[-1].changes == changes


def test_any_of_the_last_ten_versions_can_be_had_again(zone, up, written):
    client = zone.client()
    for number in range(1, 14):
        receipt = client.deploy(written(shop(f"app:{number}", 1)))
    client.wait(receipt)
    assert [version.number for version in client.history("shop")] == list(range(3, 14))
    client.wait(client.roll_back("shop", 4))
    assert images(zone) == ["app:4"]
    with pytest.raises(NotFoundError, match="no version 2"):
        client.roll_back("shop", 2)


def test_runs_of_a_job_and_failed_deploys_push_no_spec_out_of_the_history(zone, up):
    up(shop(replicas=1))
    up(shop("app:2", 1))
    Watch(zone)
    for _ in range(11):
        with pytest.raises(NotRunningError):
            up(shop("crashes:1", 1))
        zone.client().restart("shop", ["cache"])
    zone.client().wait(zone.client().roll_back("shop"))
    assert images(zone) == ["app:1"]


def test_the_last_lines_of_a_failed_container_are_kept_and_shown_with_the_failure(zone, up):
    up(shop(replicas=2))
    watch = Watch(zone)

    def complain(engine, launch):
        watch.note(engine, launch)
        engine.say(
            launch.key, b"no table named sales\n" if launch.service.image == "crashes:1" else b"well\n"
        )

    for machine in zone.machines.values():
        machine.engine.behaviour = partial(complain, machine.engine)
    with pytest.raises(NotRunningError, match="rolled back") as failure:
        up(shop("crashes:1", 2))
    assert [note.partition(" | ")[2] for note in failure.value.__notes__] == ["no table named sales"] * 3
    for name, machine in zone.machines.items():
        zone.stop_agent(name)
        zone.start(name)
        assert b"no table" not in b"".join(e.signed.payload for e in machine.agent.records.entries.values())
    zone.run_for(5)
    assert [line.text for line in zone.client().logs("shop", failed=True, tail=1)] == ["no table named sales"]


def test_a_change_of_a_network_alone_is_judged_by_the_containers_that_it_replaces(zone, up):
    text = (
        shop(replicas=1, more="networks: [back]")
        + "networks: {back: {ipam: {config: [subnet: 10.9.0.0/24]}}}"
    )
    up(text)
    up(text.replace("app:1", "app:2"))

    def refuse_the_subnet(create, launch):
        if "10.8." in str(launch.networks):
            raise EngineError("Pool overlaps with other one on this address space")
        create(launch)

    for machine in zone.machines.values():
        machine.engine._create = partial(refuse_the_subnet, machine.engine._create)
    with pytest.raises(NotRunningError, match=r"rolled back: web/0 on .: Pool overlaps"):
        up(text.replace("app:1", "app:2").replace("10.9.", "10.8."))
    zone.run_for(5)
    assert images(zone) == ["app:2"]


def test_a_first_version_has_nothing_to_go_back_to(zone, up):
    up(shop(replicas=1))
    with pytest.raises(FogorchError, match="no earlier version"):
        zone.client().roll_back("shop")


def test_a_restart_is_paced_and_a_later_deploy_does_not_repeat_it(zone, up):
    up(shop(replicas=2))
    watch = Watch(zone)
    zone.client().wait(zone.client().restart("shop", ["web"]))
    up(shop(replicas=2))
    assert (len(watch.starts), watch.fewest) == (2, 1)


JOB = """
services:
  migrate:
    image: migrate:1
    deploy: {mode: replicated-job}
  db:
    image: db:1
    healthcheck: {test: [CMD, "true"]}
  app:
    image: app:1
    depends_on:
      db: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
"""


def test_a_job_is_awaited_runs_once_and_runs_again_only_when_told(zone, up):
    watch = Watch(zone)

    def behave(engine, launch):
        watch.note(engine, launch)
        if launch.key.service == "migrate":
            asyncio.get_running_loop().call_later(3, engine.exit, launch.key, 0)

    for machine in zone.machines.values():
        machine.engine.behaviour, machine.engine.healthy_after_s = partial(behave, machine.engine), 6
    assert {task.service: task.state for task in up(JOB)} == {
        "migrate": "done",
        "db": "running",
        "app": "running",
    }
    started_at = {key.service: at for at, key, _ in watch.starts}
    assert started_at["app"] >= started_at["db"] + 6
    up(JOB)
    assert len(watch.starts) == 3
    tasks = zone.client().wait(zone.client().restart("shop", ["migrate"]))
    assert [key.service for _, key, _ in watch.starts[3:]] == ["migrate"]
    assert {task.state for task in tasks if task.is_job} == {"done"}


def test_a_change_to_another_service_does_not_end_the_trial_of_the_first(make_zone, written):
    text = """
    services:
      api: {image: "api:%d", healthcheck: {test: [CMD, "true"]}}
      side: {image: "side:%d"}
    """
    zone = make_zone("a")
    engine = zone.machines["a"].engine
    zone.client().wait(zone.client().deploy(written(text % (1, 1))))
    zone.run_for(10)
    engine.healthy_after_s = 10_000
    zone.client().deploy(written(text % (2, 1)))
    zone.run_for(20)
    engine.healthy_after_s = 0.5
    zone.client().deploy(written(text % (2, 2)))
    zone.run_for(60)
    engine.set_health(ContainerKey("shop", "api", 0), Health.UNHEALTHY)
    zone.run_for(60)
    assert images(zone, "api") == ["api:1"]
