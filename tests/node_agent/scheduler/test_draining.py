"""`cordon` and `drain`, on virtual time."""

from dataclasses import replace

import pytest

from fogorch.client import InputError, NotRunningError
from sim.stacks import group_of_one


def test_a_cordoned_node_keeps_and_updates_its_work_and_takes_no_more(make_zone):
    zone = make_zone("ab")
    client = zone.client()
    client.wait(zone.deploy("web", replicas=2))
    client.cordon("a")
    zone.run_for(1)
    client.wait(
        zone.deploy("web", replace(group_of_one("app", replicas=4, image="app:2"), tolerates=("cordon",)))
    )
    assert sorted(zone.nodes_of("app")) == ["a", "b", "b", "b"]
    client.uncordon("a")
    client.uncordon("a")
    zone.run_for(1)
    client.wait(client.scale("web", {"app": 5}))
    assert zone.nodes_of("app").count("a") == 2
    with pytest.raises(InputError, match="`fogorch cordon`"):
        client.untaint("a", "cordon")


def test_a_drain_moves_what_can_move_with_no_gap_and_names_what_stays(make_zone):
    zone = make_zone("abc")
    groups = (
        group_of_one("web", replicas=6),
        group_of_one("solo", replicas=3, is_fenced=True),
        group_of_one("db", replicas=3, has_data=True),
        group_of_one("probe", everywhere=True),
    )
    zone.client().wait(zone.deploy("shop", *groups))
    counts = []
    for machine in zone.machines.values():
        machine.engine.on_change.append(lambda: counts.append(len(zone.nodes_of("web"))))
    assert sorted(task.service for task in zone.client().drain("b", timeout_s=30)) == ["db", "probe"]
    assert sorted(key.service for key in zone.machines["b"].engine.containers) == ["db", "probe"]
    assert min(counts) == 6


def test_work_that_fits_nowhere_else_runs_on_and_the_drain_says_so(make_zone):
    zone = make_zone("ab")
    zone.client().wait(zone.deploy("web", replicas=2, port=80))
    with pytest.raises(NotRunningError, match=r"a is not drained after 5 s: web/app/\d is still there"):
        zone.client().drain("a", timeout_s=5)
    zone.client().uncordon("a")
    zone.run_for(2)
    assert (zone.starts(), {task.current for task in zone.client().tasks()}) == (2, {True})
