"""A quick subset of the fault runs, and proof that their checks catch what they are for."""

import math
import os
import subprocess
import sys

import pytest

from fogorch.core.bindings import Binding
from fogorch.core.tasks import Slot
from node_agent.cluster.journal import Journal
from node_agent.cluster.ledger import RECORDS, Ledger
from node_agent.cluster.voter import Voter
from node_agent.control.intake import Intake
from node_agent.execute.admission import Admission
from node_agent.execute.custody import Custody
from node_agent.execute.data import Data
from node_agent.execute.fence import Fence
from node_agent.execute.host import Host
from node_agent.execute.rivals import Rivals
from node_agent.plan import exclusions, slots
from sim import recovery
from sim.burst import run_burst
from sim.engine import SimEngine
from sim.faults import run_faults
from sim.safety import ViolationError

SEEDS = 10


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_zone_stays_safe_and_recovers(seed):
    assert run_faults(seed).faults > 0


@pytest.mark.parametrize("seed", range(3))
def test_three_zones_stay_safe_and_recover(seed):
    assert run_faults(seed, zones=3).faults > 0


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_fenced_service_never_runs_twice(seed):
    assert run_faults(seed, fence=True).faults > 0


def test_a_burst_of_requests_takes_few_calls_and_overcommits_no_node():
    outcome = run_burst(nodes=60, requests=150)
    assert outcome.placed == 150
    assert outcome.bid_calls + outcome.award_calls <= 40 * outcome.placed


def test_a_seed_gives_the_same_history_in_any_process():
    def history(hash_seed):
        argv = [sys.executable, "-m", "fogorch", "sim", "faults", "--seed", "3", "--json"]
        return subprocess.check_output(argv, env={**os.environ, "PYTHONHASHSEED": hash_seed}, text=True)

    first = history("1")
    assert first == history("2")
    assert run_faults(3).history_digest in first


def ignore_ports(patch):
    patch.setattr(exclusions, "_check_ports", lambda *_: None)


def ignore_room(patch):
    patch.setattr(exclusions, "_check_room", lambda *_: None)


def acknowledge_early(patch):
    async def claim_copies(*_):
        return 2

    patch.setattr(Intake, "_replicate", claim_copies)


def drop_removed_stacks(patch):
    add = Ledger.add

    def add_and_tidy(ledger, entry, source=""):
        add(ledger, entry, source)
        if getattr(entry.record, "deleted", False):
            ledger._journal.put(RECORDS, entry.record.key, None)

    patch.setattr(Ledger, "add", add_and_tidy)


def readmit_after_removal(patch):
    on_request = Host._on_request

    def readmit(host, old, new):
        on_request(host, old, new)
        if old and new.record.deleted:
            for holding in host._holdings.of(new.record.stack.name):
                arguments = (holding.task.slot, 9, holding.group)
                host._k.routines.spawn(later(host._k, Admission.admit, host._admission, *arguments))

    async def later(k, act, *arguments):
        await k.clock.sleep(0.5)
        act(*arguments)

    patch.setattr(Host, "_on_request", readmit)


def skip_the_handover(patch):
    patch.setattr(Binding, "usable_by", lambda self, node: self.node == node and self.stage != "released")


async def make_volumes_unasked(data, holding, launch):
    for volume in holding.group.volumes:
        await data._engine.runtime.create_volume(volume.engine_name(holding.task.stack, holding.task.replica))


def keep_second_copies(patch):
    patch.setattr(Rivals, "review", lambda *_: None)


def ignore_moves(patch):
    patch.setattr(slots, "must_leave", lambda task, _: bool(task.trouble))


def never_write(patch):
    patch.setattr(Journal, "put", lambda *_, **__: None)


def count_one_vote_as_a_majority(patch):
    plead = Fence._plead

    async def settle_for_less(fence, *arguments):
        asked_at = fence._k.clock.now()
        until, votes = await plead(fence, *arguments)
        return until or any(vote.is_granted for vote in votes) * (asked_at + 9.8), votes

    patch.setattr(Fence, "_plead", settle_for_less)


def lose_the_watchdog(patch):
    patch.setattr(SimEngine, "_lease", lambda engine, key, until: setattr(engine, "_leases", {key: math.inf}))


def forget_pledges(patch):
    start = Voter.__init__

    def start_afresh(voter, knowledge):
        start(voter, knowledge)
        voter._ends_at.clear()

    patch.setattr(Voter, "__init__", start_afresh)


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
        *((bug, "is fenced, and runs on both") for bug in FENCE_BUGS),
    ],
)
def test_a_planted_bug_is_found_and_the_failure_says_how_to_replay_it(monkeypatch, bug, finding):
    def failures():
        for seed in range(6 * SEEDS):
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
    (group,) = other.knowledge.ledger.requests["db"].record.stack.groups
    zone.loop.call_soon(other._host._holdings.take, Slot("db", "app", 0), 2, group, 0, ())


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


def never_delete(patch):
    patch.setattr(Data, "is_doomed", lambda *_: False)


def forget_the_data(patch):
    patch.setattr(Custody, "has_lost", lambda *_: False)
    patch.setattr(Data, "prepare", make_volumes_unasked)


@pytest.mark.parametrize(
    ("bug", "story", "finding"),
    [
        (skip_the_handover, move_data_from_a_slow_node, "has data, and runs on"),
        (forget_the_data, start_data_on_another_node, "runs away from its data"),
        (forget_pledges, restart_the_voters_under_a_lease, "is fenced, and runs on both"),
        (ignore_moves, move_and_settle, "has not moved"),
        (never_delete, remove_with_volumes, "still has data of db"),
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
