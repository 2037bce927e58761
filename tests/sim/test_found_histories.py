"""Histories that the checks have found."""

from dataclasses import replace

from fogorch.spec.ranking import rank
from fogorch.spec.stack import OnFailure, OnLoss
from sim.stacks import group_of_one
from tests.support.updates import on, serve, settle_cleanly, web


def test_a_node_that_has_lost_its_state_deletes_its_data_when_told(zone):
    zone.client().wait(zone.deploy("db", on(group_of_one("app", has_data=True), "node.name", "c")))
    zone.machines["e"].power_off()
    zone.machines["c"].kill_agent()
    zone.machines["c"].store.damage({})
    zone.run_for(10)
    zone.start("c")
    zone.run_for(30)
    zone.client().remove("db", volumes=True)
    settle_cleanly(zone)


def test_a_bad_version_that_gives_its_port_to_another_group_harms_only_the_first_node(make_zone):
    zone = make_zone("abc")
    serve(zone, web(port=8080, everywhere=True))
    zone.deploy("shop", web("sickens:1", everywhere=True), group_of_one("proxy", port=8080, everywhere=True))
    zone.run_for(120)
    assert sorted(launch.service.image for launch in zone.launches("web")) == ["app:1", "app:1", "sickens:1"]


def test_a_fenced_copy_that_cannot_run_makes_way_though_its_successor_is_bad(make_zone):
    zone, fenced = make_zone("abc"), {"on_loss": OnLoss.FENCE}
    serve(zone, replace(web(replicas=1), **fenced))
    (old,) = zone.nodes_of("web")
    zone.machines[old].power_off()
    bad = replace(web("sickens:1", replicas=1, on_failure=OnFailure.PAUSE), **fenced)
    zone.deploy("shop", bad, via=zone.other_than(old)[0])
    zone.run_for(60)
    zone.start(old)
    settle_cleanly(zone)
    assert len([task for task in zone.client().tasks("shop") if task.node]) == 1


def test_the_whole_delay_passes_between_batches(make_zone):
    zone = make_zone("abc")
    serve(zone, web(replicas=6))
    zone.deploy("shop", web("app:2", replicas=6, delay_s=4))
    settle_cleanly(zone)


def test_a_new_steward_keeps_the_delay(zone):
    steward = rank("shop", zone.machines)[0]
    serve(zone, on(web(replicas=3), "node.name", steward, negated=True))
    zone.deploy("shop", on(web("app:2", replicas=3, delay_s=30), "node.name", steward, negated=True))
    zone.run_for(10)
    zone.machines[steward].power_off()
    zone.run_for(15)
    assert sorted(launch.service.image for launch in zone.launches("web")) == ["app:1", "app:1", "app:2"]
    zone.run_for(80)
    assert {launch.service.image for launch in zone.launches("web")} == {"app:2"}
