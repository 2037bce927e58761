"""What a node keeps of work that has changed or gone: images, files, records and memory."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.spec.stack import Constraint
from node_agent.blobs.image_collector import FALLBACKS, PULLED, SPARE_IMAGES, PulledImage, still_ours, surplus
from node_agent.handlers.cool_downs import COOL_DOWNS
from node_agent.leases.holder import TOKEN_VARIABLE, TOKENS
from node_agent.settings import WAN, Learning, Monitoring
from node_agent.store.instances import Instances
from node_agent.task_table.table import LOCAL_TASKS, SLOT_AWARDS
from node_agent.volumes.manager import COPIES, PURGES
from sim.contents import BundleLocation
from sim.stacks import group_of_one
from tests.support.parts import parts_of
from tests.support.zones import Zones

SWEEP_S = 310
FILES = {"conf/app.ini": "port=1"}


def run(zone, stack, image, **fields):
    zone.client().wait(zone.deploy(stack, replace(group_of_one("app", image=image), **fields)))


def churn(zone, **fields):
    """Pulls enough later images to crowd out any that is not needed. Returns those that are kept."""
    images = [f"trial:{number}" for number in range(SPARE_IMAGES + 1)]
    for image in images:
        run(zone, "trial", image, **fields)
    zone.client().wait(zone.client().remove("trial"))
    zone.run_for(SWEEP_S)
    return set(images[1:])


def test_images_go_but_for_the_current_one_those_to_roll_back_to_and_the_operators_own(make_zone):
    zone = make_zone("a")
    machine = zone.machines["a"]
    machine.engine.images |= {"theirs:1", "app:0"}
    for version in range(6):
        run(zone, "web", f"app:{version}")
    for replicas in (2, 0):
        zone.client().wait(zone.client().scale("web", {"app": replicas}))
    machine.power_off()
    zone.start("a")
    spare = churn(zone)
    assert machine.engine.images == {"theirs:1", "app:0", "app:3", "app:4", "app:5", *spare}
    assert len(zone.events("image-removed")) == 3

    zone.client().remove("web")
    zone.run_for(SWEEP_S)
    assert machine.engine.images == {"theirs:1", "app:0", *spare}
    assert (machine.store.table(PULLED).keys(), machine.store.table(FALLBACKS)) == (spare, {})


def test_bad_versions_do_not_crowd_out_the_image_to_roll_back_to(make_zone):
    zone = make_zone("a")
    engine = zone.machines["a"].engine
    engine.behaviour = lambda launch: "bad" in launch.service.image and engine.exit(launch.key, 1)
    for image in ("app:1", "app:2", "bad:1", "bad:2", "bad:3"):
        zone.deploy("web", image=image)
        zone.run_for(60)
    zone.client().wait(zone.client().scale("web", {"app": 2}))
    spare = churn(zone)
    assert engine.images == {"app:1", "app:2", *spare}
    engine.unpullable.add("app:1")
    zone.client().wait(zone.client().roll_back("web", 1))


def test_a_zone_without_the_stacks_history_keeps_the_image_to_roll_back_to():
    with closing(Zones("a1 b1")) as zone:
        away = {"constraints": (Constraint("node.name", "b1"),)}
        zone.run("web", via="a1", image="app:0")
        for version in range(1, 5):
            run(zone, "web", f"app:{version}", **away)
        run(zone, "web", "app:4", replicas=2, **away)
        spare = churn(zone, **away)
        assert zone.machines["b1"].engine.images == {"app:2", "app:3", "app:4", *spare}


def test_an_image_that_the_operator_loads_during_a_failing_pull_is_never_removed(make_zone):
    zone = make_zone("a")
    engine = zone.machines["a"].engine
    engine.unpullable.add("app:1")
    zone.deploy("web")
    zone.run_for(5)
    engine.images.add("app:1")
    engine.resume()
    zone.run_for(60)
    assert zone.host_of("web") == "a"
    zone.client().remove("web")
    spare = churn(zone)
    assert engine.images == {"app:1", *spare}


@pytest.mark.parametrize(
    ("ids", "needed", "goes"),
    [
        ({"app:1": "old", "app@d": "old"}, [], True),
        ({"app:1": "old", "app@d": "old"}, ["docker.io/library/app:1@d"], False),
        ({"app:1": "old", "mine:1": "old"}, [], False),
        ({"app:1": "rebuilt"}, [], False),
    ],
    ids=["unused", "needed under another name", "tagged by the operator", "replaced by the operator"],
)
def test_an_image_is_known_by_its_id_and_not_by_its_name(ids, needed, goes):
    later = {f"id{number}": PulledImage((f"later:{number}",), 2 + number) for number in range(SPARE_IMAGES)}
    ids = ids | {id_: id_ for id_ in ids.values()} | {image.names[0]: id_ for id_, image in later.items()}
    ours = still_ours(later | {"old": PulledImage(("app:1",), 1)}, ids)
    assert surplus(ours, ids, needed) == ["old"] * goes


@pytest.mark.parametrize("modes", [["ro"], ["ro", "rw"], ["rw", "ro"]], ids="-".join)
def test_files_go_with_rm_unless_a_container_could_ever_write_to_them(make_zone, written, modes):
    zone = make_zone("a")
    client, machine = zone.client(), zone.machines["a"]
    for mode in modes:
        text = f"services: {{web: {{image: 'app:1', volumes: ['./conf:/etc/app:{mode}']}}}}"
        client.wait(client.deploy(written(text, files=FILES)))
    machine.kill_agent()
    zone.start("a")
    assert BundleLocation("shop", 0, "conf") in machine.engine.files
    client.wait(client.remove("shop"))
    zone.run_for(1)
    assert (BundleLocation("shop", 0, "conf") in machine.engine.files) == ("rw" in modes)
    assert machine.store.table(COPIES) == {}


def test_one_number_stands_for_the_tokens_of_removed_stacks_and_none_is_used_twice(make_zone):
    zone, tokens = make_zone("a"), []
    for stack in ("one", "two", "three", "one"):
        zone.client().wait(zone.deploy(stack, is_fenced=True))
        tokens += [int(launch.service.environment[TOKEN_VARIABLE]) for launch in zone.launches("app")]
        zone.client().wait(zone.client().remove(stack))
    assert tokens[-1] > tokens[0]
    assert zone.machines["a"].store.table(TOKENS).keys() == {"", "one/app/0"}


def remembered(agent, stacks):
    """Those that any part of the agent's loop has among its keys, by the attribute that has them."""

    def words(value):
        if isinstance(value, str):
            return set(value.replace("/", " ").split())
        if isinstance(value, Mapping | list | set | frozenset | tuple):
            return set().union(*map(words, value))
        return set()

    folders = "monitor detect estimate tasks task_table runtime volumes leases blobs handlers recovery"
    steps = tuple(f"node_agent.{step}." for step in folders.split())
    parts = (each for each in parts_of(agent) if str(type(each).__module__).startswith(steps))
    return {
        f"{type(part).__name__}.{name}": found
        for part in parts
        for name, value in vars(part).items()
        if isinstance(value, Collection)
        and not isinstance(value, Instances)
        and (found := words(value) & stacks)
    }


def test_a_day_after_rm_a_node_remembers_only_a_few_profiles(make_zone):
    """A row is a second here."""
    zone = make_zone(
        "a", timing=WAN, monitoring=Monitoring(1, 1, learn_rows=5000), learning=Learning(round_every_s=1e6)
    )
    machine, stacks = zone.machines["a"], {f"stack{number}" for number in range(34)}
    for stack in sorted(stacks):
        zone.deploy(stack, image=f"{stack}:1", has_data=stack < "stack2")
    zone.run_for(25)
    assert {"TaskTable._held", "RecentUsage._parts", "AnomalyDetector.trackers"} <= remembered(
        machine.agent, stacks
    ).keys()
    for stack in sorted(stacks):
        zone.client().remove(stack, volumes=True)
    zone.deploy("next")
    zone.run_for(24 * 60 + 30)

    found = remembered(machine.agent, stacks)
    assert len(found.pop("StorageHistory._known")) == 12, "an `rm --volumes` may yet lose to another change"
    assert {name: len(names) for name, names in found.items()} == dict.fromkeys(
        (
            "Profiles._by_service",
            "Profiles._has_hosted",
            "ProfilePublisher._own",
            "ProfilePublisher._left_at",
        ),
        32,
    )
    for table in (LOCAL_TASKS, SLOT_AWARDS, PURGES, COOL_DOWNS):
        assert not [key for key in machine.store.table(table) if "stack" in key]
    assert (len(machine.engine.images), machine.engine.volumes) == (1 + SPARE_IMAGES, set())
