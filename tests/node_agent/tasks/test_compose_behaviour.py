"""What users of Docker Compose expect of restarts, of `depends_on`, and of one version after another."""

from contextlib import closing
from dataclasses import replace

import pytest

from node_agent.runtime.interface import Ending, Health
from tests.support.shop import HEALTHY, Shop, key, on
from tests.support.zones import Zones

ONE = {"deploy": {"replicas": 1}}


@pytest.fixture
def shop(make_zone, written):
    return Shop(make_zone("abc"), written)


def needs(service, condition="started", **keys):
    return {"depends_on": {service: {"condition": f"service_{condition}", **keys}}}


def reboot(zone, *nodes, code=0):
    """Servers exit with 0 when they are told to stop."""
    for node in nodes:
        zone.stop_agent(node)
        zone.machines[node].engine.halt(code)
    zone.run_for(5)
    zone.start(*nodes)


@pytest.mark.parametrize("restart", ["on-failure", "on-failure:3", "no"])
@pytest.mark.parametrize("code", [0, 143])
def test_a_reboot_is_neither_completion_nor_failure(box, restart, code):
    box.deploy(app={"restart": restart})
    for _ in range(5):
        reboot(box.zone, "a", code=code)
        box.zone.run_for(5)
        assert box.states() == {"app": "running"}
    box.engine("app").exit(key("app"), 1)
    box.zone.run_for(5)
    assert box.states() == {"app": "failed" if restart == "no" else "running"}


def test_a_restart_of_the_engine_or_a_kill_is_neither_completion_nor_failure(box):
    box.deploy(app={"restart": "no"})
    engine = box.engine("app")
    engine.halt(0)
    engine.resume()
    box.zone.run_for(5)
    engine.exit(key("app"), 137, ending=Ending.KILLED)
    box.zone.run_for(5)
    assert (box.states(), box.starts("app")) == ({"app": "running"}, 3)


def test_what_ended_by_itself_stays_so_through_a_reboot(box):
    box.deploy(seen={"restart": "no"}, unseen={"restart": "on-failure"})
    engine = box.engine("seen")
    engine.exit(key("seen"), 0)
    box.zone.run_for(1)
    box.zone.stop_agent("a")
    engine.exit(key("unseen"), 0)
    box.zone.start("a")
    box.zone.run_for(5)
    reboot(box.zone, "a")
    box.zone.run_for(5)
    assert (box.states(), box.zone.starts()) == ({"seen": "done", "unseen": "done"}, 2)


def test_a_deploy_of_the_same_file_starts_what_has_failed_but_no_job(box):
    services = {"app": {"restart": "no"}, "job": {"restart": "no", "deploy": {"mode": "replicated-job"}}}
    box.submit(**services)
    box.zone.run_for(5)
    for name in services:
        box.engine(name).exit(key(name), 1)
    box.zone.run_for(5)
    assert box.submit(**services).changed
    box.zone.run_for(5)
    assert box.states() == {"app": "running", "job": "failed"}
    assert not box.submit(**services).changed


def test_waiting_for_a_repeated_deploy_does_not_report_the_old_failure(shop):
    app = on("c") | {"restart": "no"}
    shop.deploy(app=app)
    shop.engine("app").exit(key("app"), 1)
    shop.zone.run_for(5)
    shop.deploy(app=app)


@pytest.fixture
def stopped(shop):
    shop.deploy(always={}, until={"restart": "unless-stopped"})
    for name in ("always", "until"):
        shop.engine(name).exit(key(name), 0, ending=Ending.STOPPED)
    shop.zone.run_for(120)
    return shop


def test_docker_stop_is_respected_until_docker_start(stopped):
    (node,) = (name for name, machine in stopped.zone.machines.items() if machine.engine.containers)
    stopped.zone.stop_agent(node)
    stopped.zone.start(node)
    stopped.zone.run_for(60)
    assert (stopped.states(), stopped.zone.starts()) == ({"always": "stopped", "until": "stopped"}, 2)
    stopped.engine("until").start_by_hand(key("until"))
    stopped.zone.run_for(1)
    assert stopped.states() == {"always": "stopped", "until": "running"}
    stopped.engine("until").exit(key("until"), 1)
    stopped.zone.run_for(5)
    assert stopped.states()["until"] == "running"


def test_after_docker_stop_a_reboot_starts_only_what_restarts_always_and_a_deploy_the_rest(stopped):
    reboot(stopped.zone, *(name for name, m in stopped.zone.machines.items() if m.engine.containers))
    stopped.zone.run_for(10)
    assert stopped.states() == {"always": "running", "until": "stopped"}
    stopped.deploy(always={}, until={"restart": "unless-stopped"})
    assert (stopped.starts("always"), stopped.starts("until")) == (2, 2)


def test_a_deploy_runs_an_image_that_was_rebuilt_on_the_node(shop):
    shop.deploy(till={}, other={})
    shop.engine("till").rebuild("till:1")
    assert shop.deploy(till={}, other={}).changed
    assert (shop.starts("till"), shop.starts("other")) == (2, 1)
    assert not shop.deploy(till={}, other={}).changed


@pytest.mark.parametrize("placed", [{}, ONE], ids=["one-group", "two-groups"])
def test_a_dependant_waits_for_a_service_that_never_started(shop, placed):
    for machine in shop.zone.machines.values():
        machine.engine.unpullable.add("db:1")
    receipt = shop.submit(db=placed, app=needs("db"))
    shop.zone.run_for(120)
    assert shop.starts("app") == 0
    for machine in shop.zone.machines.values():
        machine.engine.unpullable.clear()
    shop.zone.run_for(400)
    shop.wait(receipt)


def test_a_service_that_keeps_crashing_has_started(shop):
    for engine in (machine.engine for machine in shop.zone.machines.values()):
        engine.behaviour = lambda launch, engine=engine: (
            launch.key.service == "db" and engine.exit(launch.key, 1)
        )
    shop.submit(db=on("a"), app=on("b") | needs("db"))
    shop.zone.run_for(20)
    assert shop.zone.nodes_of("app") == ["b"]


@pytest.mark.parametrize(("db", "app"), [({}, {}), (on("a"), on("a")), (on("a"), on("b"))])
def test_the_order_holds_after_a_power_cut_and_after_a_crash(shop, db, app):
    zone = shop.zone
    shop.deploy(db=db | HEALTHY, app=app | needs("db", "healthy"))
    zone.run_for(60)
    for machine in zone.machines.values():
        machine.power_off()
        machine.engine.healthy_after_s = None
    zone.start("b", "c")
    zone.run_for(3)
    zone.start("a")
    zone.run_for(60)
    assert shop.states() == {"db": "checking", "app": "restarting"}

    shop.engine("db").set_health(key("db"), Health.HEALTHY)
    zone.run_for(2)
    assert shop.states()["app"] == "running"
    shop.engine("db").set_health(key("db"), Health.UNHEALTHY)
    zone.run_for(2)
    shop.engine("app").exit(key("app"), 1)
    zone.run_for(60)
    assert (shop.starts("app"), "waits for db" in shop.details()) == (2, True)


def test_after_a_reboot_a_service_starts_after_the_one_that_it_depends_on(box):
    box.deploy(app=needs("db"), db={})
    box.engine("db").start_delay_s = (0.1, 2)
    for _ in range(5):
        reboot(box.zone, "a")
        changes = box.watch()
        box.zone.run_for(40)
        assert changes == ["+db", "+app"]


def test_a_node_that_is_cut_off_starts_its_work_without_what_it_cannot_reach(shop):
    shop.deploy(db=on("a") | HEALTHY, app=on("b") | needs("db", "healthy"))
    shop.engine("db").set_health(key("db"), Health.UNHEALTHY)
    shop.zone.run_for(60)
    shop.zone.cut_off("b")
    reboot(shop.zone, "b")
    shop.zone.run_for(60)
    assert shop.zone.nodes_of("app") == ["b"]


@pytest.mark.parametrize("placed", [{}, ONE], ids=["one-group", "two-groups"])
@pytest.mark.parametrize("trouble", ["unhealthy", "unpullable"])
def test_an_optional_dependency_is_waited_for_until_it_fails(shop, placed, trouble):
    for machine in shop.zone.machines.values():
        machine.engine.healthy_after_s = None
        machine.engine.unpullable |= {"cache:1"} if trouble == "unpullable" else set()
    shop.submit(cache=placed | HEALTHY, app=needs("cache", "healthy", required=False))
    shop.zone.run_for(10)
    assert shop.starts("app") == 0
    if trouble == "unhealthy":
        shop.engine("cache").set_health(key("cache"), Health.UNHEALTHY)
    shop.zone.run_for(120 if trouble == "unpullable" else 2)
    assert shop.starts("app")
    assert "starts without cache" in shop.zone.events("dependency-skipped")[0].message


@pytest.mark.parametrize("placed", [{}, ONE], ids=["one-group", "two-groups"])
def test_a_dependant_that_asks_for_it_restarts_after_the_service_does(shop, placed):
    rest = {"proxy": needs("api", restart=True), "edge": needs("proxy", restart=True), "idle": needs("api")}
    shop.deploy(api=placed, **rest)
    changes = shop.watch()
    shop.deploy(api=placed | {"image": "api:2"}, **rest)
    assert changes == ["-api", "+api", "-proxy", "+proxy", "-edge", "+edge"]
    assert not shop.deploy(api=placed | {"image": "api:2"}, **rest).changed
    shop.wait(shop.zone.client().restart("shop", ["proxy"]))
    assert changes[6:] == ["-proxy", "+proxy", "-edge", "+edge"]


def slow_to_stop(zone, *nodes):
    for node in nodes:
        zone.machines[node].engine.stop_delay_s = (3, 3)


@pytest.mark.parametrize(
    ("db", "app", "web"),
    [({}, {}, {}), (on("a"), on("a"), on("a")), (on("a"), on("b"), on("c")), ({}, on("b"), {})],
    ids=["one-group", "one-node", "three-nodes", "there-and-back"],
)
@pytest.mark.parametrize("command", ["rm", "scale"])
def test_dependants_stop_first(shop, db, app, web, command):
    shop.deploy(db=db, app=app | needs("db"), web=web | needs("app"))
    slow_to_stop(shop.zone, shop.node("app"))
    changes, client, since = shop.watch(), shop.zone.client(), shop.zone.now
    shop.wait(
        client.remove("shop") if command == "rm" else client.scale("shop", dict.fromkeys(shop.states(), 0))
    )
    assert changes == ["-web", "-app", "-db"]
    assert shop.zone.now - since < 20


@pytest.mark.parametrize(("db", "app"), [("n1", "s1"), ("s1", "n1"), ("s1", "w1")])
def test_dependants_stop_first_across_zones(written, db, app):
    with closing(Zones("n1 s1 w1")) as fleet:
        shop = Shop(fleet, written)
        shop.deploy({"zone": "n"}, db=on(db), app=on(app) | needs("db"))
        fleet.run_for(20)
        slow_to_stop(fleet, app)
        changes = shop.watch()
        fleet.client().remove("shop")
        fleet.run_for(40)
        assert changes == ["-app", "-db"]


def test_a_dependant_on_a_lost_node_holds_nothing_up(shop):
    shop.deploy(db=on("a"), app=on("b") | needs("db"))
    shop.zone.cut_off("b")
    shop.zone.client().remove("shop")
    shop.zone.run_for(15)
    assert shop.zone.nodes_of("db") == []


def test_a_service_is_replaced_only_after_a_dependant_that_is_removed_with_it(box):
    box.deploy(db={}, app=needs("db"))
    box.engine("db").stop_delay_s = (0.1, 3)
    for version in range(2, 6):
        changes = box.watch()
        box.deploy(db={"image": f"db:{version}"})
        assert changes == ["-app", "-db", "+db"]
        box.deploy(db={"image": f"db:{version}"}, app=needs("db"))


HANDOVERS = {
    "port": ({"ports": ["8080:80"]}, {}),
    "two-ports": ({"ports": ["8080:80"]}, {"ports": ["8081:80"]}),
    "name": ({"container_name": "front"}, {}),
    "two-names": ({"container_name": "front"}, {"container_name": "back"}),
}


@pytest.mark.parametrize("placed", [{}, ONE], ids=["one-group", "two-groups"])
@pytest.mark.parametrize("data", [{}, {"volumes": ["/state"]}], ids=["stateless", "bound"])
@pytest.mark.parametrize("what", HANDOVERS)
def test_a_port_or_a_name_passes_between_services_either_way(box, placed, data, what):
    for web, proxy in (HANDOVERS[what], HANDOVERS[what][::-1], HANDOVERS[what]):
        box.deploy(web=web | placed | data | needs("proxy"), proxy=proxy | placed | data)
    assert box.zone.events("start-failed") == []


def test_a_volume_is_not_written_by_its_old_and_its_new_service_at_once(box):
    data = {"volumes": ["data:/data"]}
    box.deploy(old=data | needs("new"), new={})
    changes = box.watch()
    box.deploy(old=needs("new"), new=data)
    assert changes.index("-old") < changes.index("+new")


def test_an_old_container_runs_through_a_migration_though_its_network_has_a_subnet(box):
    def version(number):
        return {
            "networks": {"default": {"ipam": {"config": [{"subnet": "10.9.0.0/24"}]}}},
            "migrate": {"image": f"migrate:{number}"},
            "app": {"image": f"app:{number}"} | needs("migrate", "completed_successfully"),
        }

    for number in (1, 2):
        box.submit(**version(number))
        box.zone.run_for(20)
        assert box.zone.nodes_of("app") == ["a"] * (number - 1)
        box.engine("migrate").exit(key("migrate"), 0)
        box.zone.run_for(20)


@pytest.mark.parametrize(("cache", "app"), [("n1", "s1"), ("s1", "n1")])
def test_an_optional_dependency_in_another_zone_is_waited_for_until_it_fails(written, cache, app):
    with closing(Zones("n1 s1")) as fleet:
        shop = Shop(fleet, written)
        fleet.machines[cache].engine.healthy_after_s = None
        shop.submit(
            {"zone": "n"}, cache=on(cache) | HEALTHY, app=on(app) | needs("cache", "healthy", required=False)
        )
        fleet.run_for(60)
        assert shop.starts("app") == 0
        shop.engine("cache").set_health(key("cache"), Health.UNHEALTHY)
        fleet.run_for(60)
        assert shop.starts("app") == 1


@pytest.mark.parametrize("fault", ["crash", "failover"])
def test_a_dependant_makes_do_with_the_old_version_while_the_new_one_is_stuck(shop, fault):
    db = {
        "deploy": on("a")["deploy"] | {"update_config": {"failure_action": "pause"}},
        "volumes": ["data:/data"],
    }
    app = {"deploy": {"placement": {"constraints": ["node.name != a"]}}} | needs("db")
    shop.deploy(db=db, app=app)
    shop.engine("db").unpullable.add("db:2")
    shop.submit(db=db | {"image": "db:2"}, app=app)
    shop.zone.run_for(200)
    if fault == "crash":
        shop.engine("app").exit(key("app"), 1)
    else:
        shop.zone.machines[shop.node("app")].power_off()
    shop.zone.run_for(30)
    assert shop.starts("app") == 2


def test_a_node_that_reboots_in_the_middle_of_an_update_does_not_wait_for_a_lost_one(shop):
    db, app = on("a") | {"volumes": ["data:/data"]}, on("b") | needs("db")
    shop.deploy(db=db, app=app)
    shop.zone.machines["a"].power_off()
    shop.zone.run_for(30)
    shop.zone.client("b").deploy(shop.file(db=db | {"image": "db:2"}, app=app | {"image": "app:2"}))
    shop.zone.run_for(60)
    reboot(shop.zone, "b")
    shop.zone.run_for(60)
    assert shop.zone.nodes_of("app") == ["b"]


def test_a_dependant_that_awaits_its_turn_in_an_update_holds_nothing_up(shop):
    web, data = {"deploy": {"replicas": 2}}, {"volumes": ["data:/data"]}
    shop.deploy(db=on("a") | data, web=web, side={"network_mode": "service:web"} | needs("db"))
    shop.submit(pg=on("a") | data, web=web | {"image": "web:2"} | needs("pg"))
    shop.zone.run_for(30)
    assert shop.zone.nodes_of("pg") == ["a"]


def test_a_stop_by_an_agent_that_does_not_live_to_see_it_is_not_taken_for_docker_stop(box):
    box.deploy(app={"restart": "unless-stopped"})
    machine = box.zone.machines["a"]
    machine.engine.stop_delay_s = (10, 10)
    machine.engine.containers[key("app")] = replace(machine.engine.containers[key("app")], is_orphaned=True)
    machine.engine.set_health(key("app"), Health.HEALTHY)
    box.zone.run_for(2)
    machine.kill_agent()
    machine.engine.exit(key("app"), 0, ending=Ending.STOPPED)
    box.zone.start("a")
    box.zone.run_for(5)
    assert (box.states(), box.starts("app")) == ({"app": "running"}, 2)


def test_a_node_that_was_away_resumes_for_a_deploy_that_another_change_has_followed(shop):
    shop.deploy(app=on("c"), web=ONE)
    shop.engine("app").exit(key("app"), 0, ending=Ending.STOPPED)
    shop.zone.run_for(5)
    shop.zone.cut_off("c")
    shop.submit(app=on("c"), web=ONE)
    shop.zone.client().scale("shop", {"web": 2})
    shop.zone.heal()
    shop.zone.run_for(60)
    assert shop.states()["app"] == "running"


def test_neither_a_paused_container_nor_an_absent_node_with_a_rebuilt_image_makes_a_deploy_a_change(shop):
    till = {"deploy": {"replicas": 3}, "volumes": ["data:/data"]}
    shop.deploy(till=till)
    shop.zone.machines["c"].engine.rebuild("till:1")
    engine = shop.zone.machines["b"].engine
    (paused,) = engine.containers
    engine.containers[paused] = replace(engine.containers[paused], paused=True)
    shop.zone.run_for(70)
    shop.zone.machines["c"].power_off()
    shop.zone.run_for(30)
    assert not shop.submit(till=till).changed


def test_start_first_does_not_replace_a_container_that_needs_no_change(shop):
    web = {"deploy": {"replicas": 2, "update_config": {"order": "start-first"}}}
    shop.deploy(web=web)
    shop.deploy(web=web | {"restart": "unless-stopped"})
    assert shop.starts("web") == 2


def test_a_changed_one_shot_waits_for_the_new_version_of_what_it_needs(box):
    def version(number):
        migrate = {"image": f"migrate:{number}", "restart": "no"} | needs("db")
        return {"db": ONE | {"image": f"db:{number}"}, "migrate": migrate}

    box.deploy(**version(1))
    box.engine("migrate").exit(key("migrate"), 0)
    box.zone.run_for(5)
    box.engine("db").unpullable.add("db:2")
    box.submit(**version(2))
    box.zone.run_for(5)
    assert box.starts("migrate") == 1


def test_a_copy_that_was_global_leaves_a_node_where_its_update_cannot_run(shop):
    shop.deploy(web={"deploy": {"mode": "global", **on("a")["deploy"]}})
    shop.deploy(web={"deploy": {"replicas": 1, **on("b")["deploy"]}})
    shop.zone.run_for(30)
    assert shop.zone.nodes_of("web") == ["b"]


def test_a_copy_that_is_global_again_forgets_the_update_that_it_could_not_run(shop):
    shop.deploy(web={"deploy": {"mode": "global"}})
    shop.submit(web={"deploy": {"replicas": 1, "resources": {"reservations": {"memory": "90G"}}}})
    shop.zone.run_for(30)
    assert "cannot run" in shop.details()
    shop.deploy(web={"deploy": {"mode": "global"}})
    shop.zone.run_for(5)
    assert "cannot run" not in shop.details()


def test_a_deploy_sees_a_rebuilt_image_before_the_engine_has_told_of_it(box):
    box.deploy({"pin": False}, till={})
    engine = box.engine("till")
    engine._watchers.clear()
    engine.rebuild("till:1")
    assert box.submit({"pin": False}, till={}).changed
