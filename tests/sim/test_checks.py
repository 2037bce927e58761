"""A planted bug for each check, to show that it can fail."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

import pytest

from fogorch.client import request_edits, safeguards
from fogorch.client.local_state import LocalState
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError
from fogorch.records.bindings import Binding
from fogorch.records.requests import ChangeKind
from fogorch.records.rollouts import Direction
from fogorch.records.tasks import Slot, Task
from fogorch.spec.resources import Resources
from fogorch.spec.stack import OnFailure, Service
from node_agent.api.intake import Intake
from node_agent.estimate.reservations import Reservations
from node_agent.leases.holder import LeaseHolder
from node_agent.leases.voter import Voter
from node_agent.rollout.pacing import GroupRollout
from node_agent.runtime.interface import ContainerKey
from node_agent.scheduler import copies, exclusions
from node_agent.scheduler.planners.base import Planner
from node_agent.store.instances import Instance
from node_agent.store.records import RECORDS, RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.tasks.admission import Admission
from node_agent.tasks.duplicates import Duplicates
from node_agent.tasks.reconciler import TaskReconciler
from node_agent.tasks.trials import Trials
from node_agent.volumes.checks import VolumeChecks
from node_agent.volumes.manager import VolumeManager
from sim import recovery
from sim.checks.violations import ViolationError
from sim.engine import SimEngine
from sim.faults.runs import run_faults
from sim.stacks import group_of_one
from tests.support.updates import fail_on, images, serve, web

SEEDS = 60


def ignore_ports(patch):
    patch.setattr(exclusions, "_check_ports", lambda *_: None)


def ignore_room(patch):
    patch.setattr(exclusions, "_check_room", lambda *_: None)


def acknowledge_early(patch):
    async def claim_copies(*_):
        return 2

    patch.setattr(Intake, "_replicate", claim_copies)


def drop_removed_stacks(patch):
    add = RecordStore.add

    def add_and_tidy(store, entry, source=""):
        add(store, entry, source)
        if getattr(entry.record, "deleted", False):
            store._buffer.put(RECORDS, entry.record.key, None)

    patch.setattr(RecordStore, "add", add_and_tidy)


def readmit_after_removal(patch):
    on_request = TaskReconciler.on_request

    def readmit(host, old, new):
        on_request(host, old, new)
        if old and new.record.deleted:
            for local in host._table.of(new.record.stack.name):
                arguments = (local.task.slot, 9, local.group)
                host._duplicates._routines.spawn(later(Admission.admit, host._admission, *arguments))

    async def later(act, *arguments):
        await asyncio.sleep(0.5)
        act(*arguments)

    patch.setattr(TaskReconciler, "on_request", readmit)


def skip_the_handover(patch):
    patch.setattr(Binding, "usable_by", lambda self, node: self.node == node and self.stage != "released")


async def make_volumes_unasked(volumes, local, launch):
    for volume in local.group.volumes:
        await volumes._engine.runtime.create_volume(volume.engine_name(local.task.stack, local.task.replica))


def keep_second_copies(patch):
    patch.setattr(Duplicates, "review", lambda *_: None)


def ignore_moves(patch):
    patch.setattr(copies, "must_leave", lambda task, _: bool(task.trouble))


def never_write(patch):
    async def keep_in_memory(store, entries, source=""):
        for entry in entries:
            store.add(entry, source)

    patch.setattr(RecordStore, "keep", keep_in_memory)
    patch.setattr(WriteBuffer, "put", lambda *_, **__: None)


def count_one_vote_as_a_majority(patch):
    request = LeaseHolder._request

    async def settle_for_less(holder, *arguments):
        asked_at = holder._clock.now()
        until, votes = await request(holder, *arguments)
        return until or any(vote.is_granted for vote in votes) * (asked_at + 9.8), votes

    patch.setattr(LeaseHolder, "_request", settle_for_less)


def lose_the_watchdog(patch):
    patch.setattr(SimEngine, "_lease", lambda engine, key, until: setattr(engine, "_leases", {key: math.inf}))


def forget_lease_grants(patch):
    start = Voter.__init__

    def start_afresh(voter, *parts):
        start(voter, *parts)
        voter._ends_at.clear()

    patch.setattr(Voter, "__init__", start_afresh)


def change_the_pace(patch, **changes):
    pace_of, conclude = Instance.pace_of, Trials._conclude

    def conclude_otherwise(trials, instance, local):
        group = replace(local.group, update=replace(local.group.update, **changes))
        return conclude(trials, instance, replace(local, group=group.known_as(local.group.revision)))

    patch.setattr(Instance, "pace_of", lambda *arguments: replace(pace_of(*arguments), **changes))
    patch.setattr(Trials, "_conclude", conclude_otherwise)


def ignore_parallelism(patch):
    change_the_pace(patch, parallelism=0)


def ignore_the_delay(patch):
    change_the_pace(patch, delay_s=0)


def always_go_back(patch):
    change_the_pace(patch, on_failure=OnFailure.ROLLBACK)


def always_pause(patch):
    change_the_pace(patch, on_failure=OnFailure.PAUSE)


def always_go_on(patch):
    change_the_pace(patch, on_failure=OnFailure.CONTINUE)


def end_good_updates(patch, direction):
    decide = GroupRollout.decide

    def decide_and_regret(rollout, reach):
        update = rollout.update
        is_begun = any(copy.task.is_healthy for copy in rollout._current)
        if update.direction is Direction.FORWARD and is_begun:
            return replace(update, direction=direction, witnesses=9)
        return decide(rollout, reach)

    patch.setattr(GroupRollout, "decide", decide_and_regret)


def roll_back_good_versions(patch):
    end_good_updates(patch, Direction.BACK)


def pause_good_versions(patch):
    end_good_updates(patch, Direction.PAUSED)


def skip_the_canary(patch):
    patch.setattr(Task, "has_passed", Task.is_sound)


def go_back_too_far(patch):
    earlier_specs = request_edits.earlier_specs

    def oldest_specs(stack, last, *rest):
        return (last.earlier_of(spec.name) or spec for spec in earlier_specs(stack, last, *rest))

    patch.setattr(request_edits, "earlier_specs", oldest_specs)


def forget_global_data(patch):
    check = VolumeChecks.check

    async def check_bound_data(checks, local, *rest):
        if not local.group.everywhere:
            await check(checks, local, *rest)

    patch.setattr(VolumeChecks, "check", check_bound_data)


def delete_at_any_rm(patch):
    revise = RecordClient.revise

    def revise_and_purge(records, state, request, command, **options):
        if command == "rm":
            command, options = ChangeKind.PURGE, options | {"deletes_data": True}
        return revise(records, state, request, command, **options)

    patch.setattr(RecordClient, "revise", revise_and_purge)


def act_before_storing(patch):
    store = Intake.store

    async def add_and_store(intake, entries, *rest):
        for entry in entries:
            intake._records.add(entry)
        return await store(intake, entries, *rest)

    patch.setattr(Intake, "store", add_and_store)


def overlook_old_copies(patch):
    patch.setattr("fogorch.client.moves._former", lambda _: set())


def clone_bystanders(patch):
    patch.setattr(safeguards, "check_scale", lambda *_: ())


def scale_nothing(patch):
    patch.setattr(request_edits, "scaled", lambda request, _: request)


def count_only_declared_reservations(patch):
    offer = Reservations.offer

    def offer_all(reservations, *arguments):
        _, needs = offer(reservations, *arguments)
        return sum((local.group.declared for local in reservations._table), Resources()), needs

    patch.setattr(Reservations, "offer", offer_all)


def forget_own_versions(patch):
    patch.setattr(LocalState, "save_submission", lambda *_: None)


FENCE_BUGS = (count_one_vote_as_a_majority, lose_the_watchdog)


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (ignore_ports, "gave a port twice"),
        (ignore_room, "more than it has"),
        (acknowledge_early, "was acknowledged, but only"),
        (never_write, "was acknowledged, but only 0"),
        (drop_removed_stacks, "lost version"),
        (readmit_after_removal, "knowing that the stack was removed"),
        (keep_second_copies, "is on both"),
        (ignore_parallelism, "breaks its parallelism"),
        (roll_back_good_versions, "is good, and was rolled back"),
        (forget_global_data, "was made anew"),
        *((bug, "is fenced, and runs on both") for bug in FENCE_BUGS),
    ],
)
def test_a_planted_bug_is_found_and_the_failure_says_how_to_replay_it(monkeypatch, bug, finding):
    def failures():
        for seed in range(SEEDS):
            try:
                run_faults(seed, fence=bug in FENCE_BUGS)
            except ViolationError as violation:
                assert f"`fogorch sim faults --seed {seed} --" in str(violation)  # noqa: PT017
                yield str(violation)

    bug(monkeypatch)
    assert any(finding in failure for failure in failures())


def move_data_from_a_slow_node(zone):
    zone.client().wait(zone.deploy("db", has_data=True))
    zone.machines[zone.host_of("db")].engine.stop_delay_s = (3, 3)
    zone.client().move("db", "app", allow_empty=True)


def start_data_on_another_node(zone):
    zone.client().wait(zone.deploy("db", has_data=True))
    home = zone.host_of("db")
    zone.machines[home].power_off()
    other = zone.machines[zone.other_than(home)[0]].agent
    (group,) = other.records.instances["db"].request.stack.groups
    zone.loop.call_soon(other._reconciler._table.take, Slot("db", "app", 0), 2, group, 0, ())


def restart_the_voters_under_a_lease(zone):
    zone.client().wait(zone.deploy("solo", is_fenced=True))
    holder = zone.host_of("solo")
    zone.cut_off(holder)
    zone.run_for(6)
    for name in zone.other_than(holder):
        zone.machines[name].kill_agent()
        zone.start(name)


def move_and_settle(zone):
    zone.client().wait(zone.deploy("web"))
    zone.client().move("web", "app")
    recovery.settle(zone, patience_s=10)


def remove_with_volumes(zone):
    zone.client().wait(zone.deploy("db", has_data=True))
    zone.client().remove("db", volumes=True)
    recovery.settle(zone, patience_s=10)


def remove_without_volumes(zone):
    zone.client().wait(zone.deploy("log", has_data=True, everywhere=True))
    zone.client().remove("log")


def remove_volumes_with_full_disks(zone):
    zone.client().wait(zone.deploy("db", has_data=True))
    for machine in zone.machines.values():
        machine.store.is_full = True
    with pytest.raises(FogorchError, match="no node could store"):
        zone.client().remove("db", volumes=True)


def lose_a_global_volume_twice(zone):
    zone.client().wait(zone.deploy("log", has_data=True, everywhere=True))
    engine = zone.machines["b"].engine
    for is_accepted in (True, False):
        zone.complete(engine.remove(ContainerKey("log", "app", 0)))
        engine.volumes.clear()
        if is_accepted:
            zone.client().move("log", "app", to="b", allow_empty=True)
        zone.settle()


def move_there_and_back(zone):
    zone.client().wait(zone.deploy("db", has_data=True))
    home = zone.host_of("db")
    zone.client().wait(zone.client().move("db", "app", allow_empty=True))
    zone.client().wait(zone.client().scale("db", {"app": 0}))
    with suppress(FogorchError):
        zone.client().move("db", "app", to=home)
    zone.client().scale("db", {"app": 1})


def scale_beside_a_database(zone):
    db = group_of_one("db", has_data=True)
    zone.client().wait(zone.deploy("shop", replace(db, services=(*db.services, Service("proxy", "app:1")))))
    with suppress(InputError):
        zone.client().scale("shop", {"proxy": 2})


def scale_up(zone):
    zone.deploy("web")
    zone.client().scale("web", {"app": 2})


def deploy_more_than_fits_by_its_charts(zone):
    group = group_of_one("app", replicas=60)
    zone.deploy("web", replace(group, services=(replace(group.services[0], radar={"memory": 4}),)))


def deploy_through_a_node_that_is_behind(zone):
    zone.partition("a", "bc")
    for via, replicas in (("b", 1), ("b", 2), ("a", 3)):
        zone.deploy("web", replicas=replicas, via=via)


def update(*images, **pace):
    def update_and_settle(zone):
        serve(zone, web())
        for image in images:
            zone.run_for(30)
            zone.deploy("shop", web(image, **pace))
            zone.run_for(20)
        recovery.settle(zone, patience_s=30)

    return update_and_settle


def update_after_a_registry_outage(zone):
    unpullable = zone.machines["a"].engine.unpullable
    unpullable.add("app:2")
    zone.safety.look()
    unpullable.clear()
    update("app:2")(zone)


def update_without_a_health_check(zone):
    serve(zone, group_of_one("web", replicas=3))
    zone.deploy("shop", group_of_one("web", replicas=3, image="crashes:1"))


def never_delete(patch):
    patch.setattr(VolumeManager, "awaits_purge", lambda *_: False)


def forget_the_data(patch):
    patch.setattr(Planner, "_check_data", lambda *_: None)
    patch.setattr(VolumeManager, "prepare", make_volumes_unasked)


@pytest.mark.parametrize(
    ("bug", "story", "finding"),
    [
        (skip_the_handover, move_data_from_a_slow_node, "has data, and runs on"),
        (forget_the_data, start_data_on_another_node, "runs away from its data"),
        (forget_lease_grants, restart_the_voters_under_a_lease, "is fenced, and runs on both"),
        (ignore_moves, move_and_settle, "has not moved"),
        (never_delete, remove_with_volumes, "still there after an `rm --volumes`"),
        (delete_at_any_rm, remove_without_volumes, "log_app on . was deleted, though nobody asked"),
        (act_before_storing, remove_volumes_with_full_disks, "was deleted, though no disk holds the request"),
        (forget_global_data, lose_a_global_volume_twice, "log_app on b was made anew"),
        (overlook_old_copies, move_there_and_back, "is an old copy"),
        (clone_bystanders, scale_beside_a_database, "is not what its user's scale asked for"),
        (scale_nothing, scale_up, "is not what its user's scale asked for"),
        (forget_own_versions, deploy_through_a_node_that_is_behind, "loses to its user's earlier version 2"),
        (count_only_declared_reservations, deploy_more_than_fits_by_its_charts, "set aside more than it has"),
        (ignore_parallelism, update("app:2", parallelism=2), "breaks its parallelism"),
        (ignore_parallelism, update("app:2", starts_first=True), "breaks its parallelism"),
        (ignore_the_delay, update("app:2", delay_s=5), "breaks its delay"),
        (skip_the_canary, update_without_a_health_check, "breaks its parallelism"),
        (roll_back_good_versions, update("app:2"), "is good, and was rolled back"),
        (roll_back_good_versions, update_after_a_registry_outage, "is good, and was rolled back"),
        (pause_good_versions, update("app:2"), "has not won"),
        (always_pause, update("sickens:1"), "is bad, and was not rolled back"),
        (always_pause, update("sickens:1", on_failure=OnFailure.CONTINUE), "has not won"),
        (always_go_back, update("sickens:1", on_failure=OnFailure.PAUSE), "against its failure_action"),
        (always_go_on, update("sickens:1", on_failure=OnFailure.PAUSE), "breaks its parallelism"),
        (go_back_too_far, update("app:2", "sickens:1"), "is bad, and was not rolled back"),
    ],
)
def test_a_planted_bug_that_few_runs_show_is_found_in_its_own_story(
    make_zone, monkeypatch, bug, story, finding
):
    def play():
        zone = make_zone("abc")
        story(zone)
        zone.run_for(10)

    play()
    bug(monkeypatch)
    with pytest.raises(ViolationError, match=finding):
        play()


def test_a_failure_on_a_host_that_was_never_late_must_roll_the_others_back(zone, monkeypatch):
    stopped = GroupRollout._stopped

    def end_once_proven(rollout, update, culprit):
        return replace(update, is_over=True) if rollout._proven_zones else stopped(rollout, update, culprit)

    monkeypatch.setattr(GroupRollout, "_stopped", end_once_proven)
    serve(zone, web(everywhere=True))
    zone.run_for(60)
    zone.deploy("shop", web("app:2", everywhere=True))
    while "app:2" not in images(zone):
        zone.run_for(0.1)
    fail_on(zone, "abcde", "app:2")
    zone.run_for(60)
    with pytest.raises(ViolationError, match="has not won"):
        zone.settle()
