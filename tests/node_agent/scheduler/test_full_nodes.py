"""No change stops the last running copy of a service for a successor that has no room."""

import contextlib

import pytest

from fogorch.spec.resources import Resources
from tests.support.zones import Zones

DATA = "volumes: ['data:/data']"
OWN_GROUP = "replicas: 1"


def compose(**services):
    """Each service is given as (MiB, its other keys under `deploy`, its other keys)."""

    def line(name, mib, deploy="", more=""):
        deploy = ", ".join(filter(None, [f"resources: {{reservations: {{memory: {mib}M}}}}", deploy]))
        return f"  {name}: {{{', '.join(filter(None, ['image: app:1', f'deploy: {{{deploy}}}', more]))}}}\n"

    lines = (line(name, *shape) for name, shape in services.items())
    return f"services:\n{''.join(lines)}volumes: {{data: {{}}}}\n"


def fill(zone, *nodes):
    """Programs outside fogorch take all that is left."""
    for node in nodes or zone.machines:
        zone.machines[node].meter.load = Resources(cpu_millis=4000)
    zone.run_for(90)


CHANGES = {
    "a service gains replicas": (compose(web=[300]), compose(web=[300, "replicas: 3"])),
    "one of two gains replicas": (compose(web=[300], db=[300]), compose(web=[300, "replicas: 3"], db=[300])),
    "one beside data gains replicas": (
        compose(web=[300, "", "ports: ['80:80']"], db=[300, "", DATA]),
        compose(web=[300, "replicas: 3", "ports: ['80:80']"], db=[300, "", DATA]),
    ),
    "data gets its own group": (
        compose(web=[300], db=[300, "", DATA]),
        compose(web=[300], db=[300, OWN_GROUP, DATA]),
    ),
    "a service becomes global": (compose(web=[600]), compose(web=[600, "mode: global"])),
    "a service joins another": (compose(web=[300, OWN_GROUP], db=[300]), compose(web=[300], db=[300])),
    "a group is scaled up": (compose(web=[300, OWN_GROUP]), compose(web=[300, "replicas: 3"])),
    "a chart grows": (
        compose(web=[300, OWN_GROUP]),
        compose(web=[300, "replicas: 3", "x-fogorch: {radar: {memory: 1}}"]),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_on_a_full_node_a_service_passes_its_room_to_its_successor(make_zone, written, change):
    zone, (before, after) = make_zone("a", memory_mib=1024), CHANGES[change]
    services = sorted(task.service for task in zone.client().wait(zone.client().deploy(written(before))))
    fill(zone)
    zone.deploy("other", memory_mib=300)
    zone.client().deploy(written(after))
    zone.run_for(60)
    placed = [task for task in zone.client().tasks("shop") if task.node]
    assert sorted((t.service, t.state, t.current) for t in placed) == [(s, "running", True) for s in services]
    assert (zone.running("other"), zone.events("start-failed")) == ([], [])


@pytest.mark.parametrize("others", [{}, {"db": [300]}], ids=["alone", "in a group"])
def test_the_old_copy_runs_until_a_node_has_room_for_a_larger_successor(make_zone, written, others):
    zone = make_zone("a", memory_mib=1024)
    zone.client().wait(zone.client().deploy(written(compose(web=[300], **others))))
    zone.client().wait(zone.deploy("other", memory_mib=400))
    zone.client().deploy(written(compose(web=[700, "replicas: 2"], **others)))
    zone.run_for(600)
    assert zone.nodes_of("web") == ["a"]
    states = [task.state for task in zone.client().tasks("shop") if task.service == "web"]
    assert sorted(states) == ["running", "waiting", "waiting"]
    zone.client().remove("other")
    zone.run_for(60)
    assert zone.nodes_of("web") == ["a"]
    assert [t.current for t in zone.client().tasks("shop") if t.service == "web" and t.node] == [True]


def test_scaling_down_keeps_the_only_replica_that_runs(make_zone):
    zone = make_zone("ab", memory_mib=1024)
    zone.client().wait(zone.deploy("shop", replicas=2, memory_mib=700, port=80))
    (_, lost), (_, left) = zone.running("shop")
    zone.machines[lost].power_off()
    fill(zone, left)
    zone.client().scale("shop", {"app": 1})
    zone.run_for(60)
    assert zone.running("shop") == [(0, left)]
    assert zone.events("start-failed") == []


@pytest.mark.parametrize("full", ["ab", "b"])
def test_the_same_holds_for_work_that_has_spilled_over(written, full):
    with contextlib.closing(Zones("a1 b1")) as fleet:
        fill(fleet, "a1")
        fleet.client("a1").wait(fleet.client("a1").deploy(written(compose(web=[300]))))
        fleet.machines["a1"].meter.load = Resources()
        fill(fleet, *(f"{zone}1" for zone in full))
        seen = set()
        for machine in fleet.machines.values():
            machine.engine.on_change.append(lambda: seen.add(fleet.zones_of("shop")))
        fleet.client("a1").deploy(written(compose(web=[300, OWN_GROUP])))
        fleet.run_for(60)
        assert [(t.group, t.zone) for t in fleet.client().tasks("shop")] == [("web", full[1:] or "a")]
        assert "" not in seen


@pytest.mark.parametrize("nodes", ["a", "abc"])
@pytest.mark.parametrize("is_loaded", [False, True], ids=["others wait", "full cpu"])
@pytest.mark.parametrize("names", [["web"], ["web", "api"]], ids=["one", "two"])
def test_a_service_that_gains_data_and_its_own_group_keeps_its_room(
    make_zone, written, nodes, is_loaded, names
):
    zone, mib = make_zone(nodes, memory_mib=1024), 600 // len(names)
    zone.client().wait(zone.client().deploy(written(compose(**{name: [mib] for name in names}))))
    (host,) = zone.nodes_of("web")
    zone.deploy("other", replicas=len(nodes), memory_mib=750)
    fill(zone) if is_loaded else zone.run_for(30)
    after = {name: [mib, OWN_GROUP, f"volumes: ['{name}:/data']"] for name in names}
    zone.client().deploy(written(compose(**after).replace("data: {}", "web: {}, api: {}")))
    zone.run_for(60)
    assert {(t.node, t.state, t.current) for t in zone.client().tasks("shop")} == {(host, "running", True)}
    assert host not in zone.nodes_of("app")
