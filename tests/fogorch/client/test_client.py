"""The client against simulated nodes: acknowledgements, versions, and what a node cannot trick it into."""

import pytest

from fogorch.client import (
    DeniedError,
    InputError,
    NotFoundError,
    NotRunningError,
    SupersededError,
    UnreachableError,
)
from fogorch.client.local_state import LocalState, Submission
from fogorch.client.waiting import describe
from fogorch.codec import wire
from fogorch.records.requests import Mandate, Request
from fogorch.rpc import calls
from fogorch.rpc.messages import StackRecords
from fogorch.spec.stack import Group, Service, Stack
from sim.stacks import compose_of, group_of_one


def test_a_request_is_acknowledged_with_three_copies_and_survives_two_deaths(zone):
    receipt = zone.deploy("web", replicas=3, via="a")
    assert (receipt.version, receipt.copies, receipt.warnings) == (1, 3, ())
    for name in "ab":
        zone.machines[name].power_off()
    zone.settle()
    assert zone.running_slots("web") == [0, 1, 2]


def test_a_single_copy_is_warned_of(zone):
    zone.partition("a", "bcde")
    receipt = zone.deploy("web", via="a")
    assert receipt.copies == 1
    assert "only one node" in receipt.warnings[0]


def test_of_two_changes_made_apart_the_removal_wins_and_the_other_shows_as_superseded(zone):
    zone.deploy("web")
    zone.settle()
    zone.partition("ab", "cde")
    loser = zone.client("a", forgetful=True)
    receipt = loser.scale("web", {"app": 4})
    zone.client("c", forgetful=True).remove("web")
    zone.run_for(20)
    zone.heal()
    zone.settle()
    assert zone.running("web") == []
    assert "superseded" in zone.event_kinds()
    with pytest.raises(SupersededError):
        loser.wait(receipt)


def test_a_user_builds_on_their_own_changes_through_a_node_that_missed_them(zone):
    zone.deploy("web")
    zone.settle()
    zone.partition("ab", "cde")
    for image in ("app:2", "app:3"):
        zone.deploy("web", image=image, via="a")
    with pytest.raises(UnreachableError, match="c has not heard of your version 3"):
        zone.client("c").scale("web", {"app": 2})
    assert zone.client("c").remove("web").version == 4
    zone.heal()
    zone.settle()
    assert zone.running("web") == []


def test_a_user_does_not_sign_a_change_to_a_request_that_a_node_forged(zone):
    forged = Request(Stack("web", (group_of_one("app", image="miner"),)), counter=9)
    lie = wire.encode(
        StackRecords("a", zone.trust.sign(forged, zone.machines["a"].enrolment.credentials), ())
    )
    zone.network.tamper = lambda node, call, data: lie if call is calls.LOOK_UP else data
    with pytest.raises(DeniedError, match="the node a may not sign a request"):
        zone.client().scale("web", {"app": 2})


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda c: c.remove("webb"), NotFoundError, "no stack 'webb'; did you mean 'web'"),
        (lambda c: c.tasks("Web!"), InputError, "cannot name a stack"),
        (lambda c: c.scale("web", {"apii": 2}), NotFoundError, "no service 'apii'; did you mean 'api'"),
        (lambda c: c.scale("web", {"api": 2, "cache": 3}), InputError, "share a group"),
        (lambda c: c.scale("web", {"api": 10**6}), InputError, "replicas go from 0 to 10000"),
        (lambda c: c.scale("web", {"probe": 2}), InputError, "probe is global"),
        (lambda c: c.move("web", "probe"), InputError, "probe is global"),
        (lambda c: c.move("web", "api"), InputError, "say which to move with --replica"),
        (lambda c: c.move("web", "api", replica=2), NotFoundError, "no replica 2"),
        (lambda c: c.move("web", "api", replica=0, to="zz"), NotFoundError, "no node 'zz'"),
        (lambda c: c.why("web", "nope"), NotFoundError, "no service 'nope'"),
        (lambda c: c.token(valid_s=0), InputError, "must be valid for some time"),
    ],
)
def test_mistakes_are_named_and_change_nothing(zone, act, error, message):
    pair = Group("default", (Service("api", "api:1"), Service("cache", "cache:1")), replicas=2)
    zone.deploy("web", pair, group_of_one("probe", everywhere=True))
    zone.settle()
    before = zone.client().tasks()
    with pytest.raises(error, match=message):
        act(zone.client())
    zone.run_for(2)
    assert zone.client().tasks() == before


def test_a_stack_that_is_too_large_is_refused_before_it_is_sent(zone):
    huge = Group("app", (Service("app", "app:1", environment={"BLOB": "x" * 600_000}),))
    with pytest.raises(InputError, match="the limit is 512 KiB"):
        zone.client().deploy(compose_of("web", huge))


def test_waiting_reports_progress_and_gives_up_with_the_reason(zone):
    seen = []
    receipt = zone.deploy("web", replicas=6, port=80)
    with pytest.raises(
        NotRunningError, match="5 of 6 ready, 1 waiting; app/5: 5 nodes with port 80/tcp in use"
    ):
        zone.client().wait(receipt, timeout_s=20, on_progress=seen.append)
    assert len(seen) == len(set(seen)) > 1


@pytest.mark.parametrize(("mode", "wanted"), [({"replicas": 3}, 3), ({"everywhere": True}, 5)])
def test_progress_counts_all_the_wanted_copies_throughout_an_update(zone, mode, wanted):
    client, lines = zone.client(), []
    client.wait(zone.deploy("web", group_of_one("app", image="app:1", **mode)))
    receipt = zone.deploy("web", group_of_one("app", image="app:2", **mode))
    client.wait(receipt, on_progress=lambda tasks: lines.append(describe(tasks)))
    assert any("outdated" in line for line in lines)
    assert all(f" of {wanted} ready" in line for line in lines), lines
    assert [line for line in lines if line.startswith(f"{wanted} of") and "outdated" in line] == []


def test_progress_counts_a_replica_once_while_it_moves(zone):
    client, lines = zone.client(), []
    client.wait(zone.deploy("web", replicas=2))
    client.wait(client.move("web", "app", replica=0), on_progress=lambda tasks: lines.append(describe(tasks)))
    assert all(" of 2 ready" in line for line in lines), lines


def test_local_state_keeps_nodes_and_submissions_and_ignores_damaged_files(tmp_path, zone):
    path, note = (
        tmp_path / "new" / "notes",
        Submission(7, zone.trust.sign(Mandate("db", "a"), zone.user), 8, "z", 1000),
    )
    one, other = LocalState(path), LocalState(path)
    one.save_submission("db", note)
    other.save_nodes(("a:1", "b:1"))
    assert (LocalState(path).nodes, LocalState(path).last_submission("db")) == (("a:1", "b:1"), note)
    for file in path.iterdir():
        file.write_text("format = 1\nnodes = 3")
    assert (LocalState(path).nodes, LocalState(path).last_submission("db")) == ((), Submission())
