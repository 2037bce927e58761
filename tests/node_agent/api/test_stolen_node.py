"""What a thief with one node's key can and cannot make the others do."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.client.relayed import RelayedConnection
from fogorch.codec import wire
from fogorch.errors import DeniedError, NotFoundError, ProtocolError
from fogorch.records.assignments import ZoneAssignment, ZoneStatus
from fogorch.records.backups import BackupPage
from fogorch.records.bids import Bid, BidRequest, Score, SlotAward
from fogorch.records.members import node_key
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import past_version_keys
from fogorch.records.users import UserQuery
from fogorch.rpc import calls
from fogorch.rpc.envelopes import UserAnswers, UserCall
from fogorch.rpc.messages import Award, BidQuery, News, Nothing, Query, Wanted
from fogorch.rpc.relaying import is_private
from fogorch.spec.stack import Constraint, Stack
from node_agent.transport.interface import Peer
from sim.stacks import compose_of, group_of_one
from tests.support.calls import CALLS
from tests.support.wiretap import Wiretap
from tests.support.zones import Zones

MINER = Request(Stack("miner", (group_of_one("app", everywhere=True),)), counter=1)


def as_thief(zone, call, argument):
    return zone.as_node("e", "a", call, argument)


def award(request, replica=0, winner="a"):
    return Award(request, (SlotAward("app", replica, 7, (Bid(winner, (Score({"room": 0.1}),)),)),))


def test_a_stolen_node_cannot_deploy_or_remove_a_stack_by_any_call(zone):
    zone.deploy("web")
    for request in (MINER, Request(Stack("web"), counter=99, deleted=True)):
        signed = zone.trust.sign(request, zone.machines["e"].enrolment.credentials)
        for call, argument in (
            (calls.SUBMIT, News((signed,))),
            (calls.STORE_RECORDS, News((signed,))),
            (calls.ADMIT, award(signed)),
        ):
            with pytest.raises(DeniedError):
                as_thief(zone, call, argument)
        as_thief(zone, calls.PUSH, News((signed,)))
    zone.run_for(10)
    assert (zone.running("miner"), zone.running_slots("web")) == ([], [0])


def test_a_stolen_node_cannot_award_what_the_request_does_not_allow(zone):
    zone.deploy("web", replace(group_of_one("app"), constraints=(Constraint("node.name", "b"),)))
    zone.settle()
    signed = zone.machines["e"].agent.records.instances["web"].entry.signed
    for bad in (award(signed, replica=1), award(signed, winner="b")):
        with pytest.raises(ProtocolError):
            as_thief(zone, calls.ADMIT, bad)
    assert as_thief(zone, calls.ADMIT, award(signed)).bid.refusal.reason == "without node.name == b"
    zone.run_for(5)
    assert (zone.running("web"), zone.starts()) == ([(0, "b")], 1)


def test_a_stolen_node_cannot_replay_a_removed_stack(zone):
    zone.deploy("web")
    zone.settle()
    signed = zone.machines["e"].agent.records.instances["web"].entry.signed
    zone.client().remove("web")
    as_thief(zone, calls.PUSH, News((signed,)))
    as_thief(zone, calls.ADMIT, award(signed))
    zone.run_for(5)
    assert (zone.running("web"), zone.starts()) == ([], 1)


PRIVATE = "private-service"


@pytest.fixture
def fleet():
    """The stack `shop` has its home in zone a and runs in zone b. The thief has t1."""
    with closing(Zones("a1 b1 t1")) as fleet:
        fleet.tap = Wiretap(fleet.machines["t1"])
        for image in ("app:1", "app:2"):
            group = replace(group_of_one(PRIVATE, image=image), constraints=(Constraint("node.zone", "b"),))
            fleet.client("a1").wait(fleet.client("a1").deploy(compose_of("shop", group), zone="a"))
        yield fleet


def ask(fleet, zone, call, argument, node="t1"):
    return fleet.complete(fleet.machines[node].agent._zone_client.call_slow(zone, call, argument))


@pytest.mark.parametrize("zone", "ab")
def test_a_stolen_node_gets_no_request_past_version_backup_or_report_from_another_zone(fleet, zone):
    request = fleet.machines["a1"].agent.records.instances["shop"].request
    special = {
        calls.FIND: [
            Wanted((node_key("a1"), key)) for key in (request_key("shop"), *past_version_keys("shop"))
        ],
        calls.DUMP: [BackupPage(zone, "")],
        calls.PREVIEW: [request],
        calls.GATHER_BIDS: [BidQuery(BidRequest("shop", request.stack.groups[0]))],
        calls.LIST_ACCOUNTS: [UserQuery("")],
        calls.CUT_OFF: [fleet.machines["t1"].agent.publisher.publish().signed],
    }
    for call in filter(is_private, CALLS):
        has_stack = "stack" in call.argument.__dataclass_fields__
        blank = wire.decode(call.argument, b"") if call not in special else None
        for argument in special.get(call) or [blank, *([replace(blank, stack="shop")] if has_stack else [])]:
            with pytest.raises(DeniedError, match="does not concern its zone"):
                ask(fleet, zone, call, argument)
            with pytest.raises(DeniedError, match="takes the role"):
                fleet.as_node("t1", Peer(f"{zone}1", f"{zone}1:7400"), call, argument)
    with pytest.raises(NotFoundError, match=r"'shoq'$"):
        ask(fleet, zone, calls.LIST_TASKS, Query("shoq"))


@pytest.mark.parametrize("zone", "ab")
def test_a_stolen_node_cannot_pass_for_a_follower(fleet, zone):
    own = fleet.machines["t1"].agent.keyring.sign(ZoneAssignment("shop", "t", 99, followers=("t",)))
    real = fleet.machines["a1"].agent.records.instances["shop"].decisions[:1]
    for records in ((), (own,), real):
        assert ask(fleet, zone, calls.EXCHANGE_STATUS, ZoneStatus("shop", 0, records)) == ZoneStatus("shop")
    forged = fleet.machines["t1"].agent.keyring.sign(ZoneAssignment("shop", "a", 99, followers=("t",)))
    with pytest.raises(DeniedError):
        ask(fleet, zone, calls.EXCHANGE_STATUS, ZoneStatus("shop", 0, (forged,)))
    assert ask(fleet, "a", calls.EXCHANGE_STATUS, ZoneStatus("shop"), node="b1").records


def test_a_zone_that_its_home_has_forgotten_is_heard_once_it_shows_that_it_was_a_follower(fleet):
    old = fleet.machines["a1"].agent.keyring.sign(ZoneAssignment("shop", "a", 0, followers=("t",)))
    assert ask(fleet, "a", calls.EXCHANGE_STATUS, ZoneStatus("shop", 0, (old,))).records


def test_a_user_works_through_a_stolen_node_which_learns_no_answer_then_or_later(fleet):
    client = fleet.client("t1")
    answers = [client.tasks("shop"), client.tasks(), client.events(), client.why("shop"), client.usage()]
    answers.append(client._connection.call(calls.DUMP, BackupPage("a", "")))
    answers.append(client._connection.call(calls.LOOK_UP, Query("shop")))
    assert all(PRIVATE in repr(answer) for answer in answers)
    assert len(client.history("shop")) == 2
    kept = fleet.tap.arguments_of(calls.RELAY)
    assert len(kept) >= len(answers)
    for signed in kept:
        assert all(ask(fleet, zone, calls.ANSWER_USER, signed).data for zone in "ab")
    assert PRIVATE not in fleet.tap


def test_a_stolen_node_can_neither_sign_a_users_call_nor_change_one(fleet):
    thief = fleet.machines["t1"].agent
    fleet.client("t1").nodes()
    look_up = UserCall(calls.LOOK_UP.name, wire.encode(Query("shop")), 0)
    with pytest.raises(DeniedError, match="signature"):
        ask(
            fleet,
            "a",
            calls.ANSWER_USER,
            replace(fleet.tap.arguments_of(calls.RELAY)[0], payload=wire.encode(look_up)),
        )

    class Thief:
        trust = fleet.trust

        def call(self, _, signed):
            return UserAnswers((ask(fleet, "a", calls.ANSWER_USER, signed),))

        def wall(self):
            return 0

    with pytest.raises(DeniedError, match="the node t1 may not call Dump"):
        RelayedConnection(Thief(), thief.keyring.credentials).call(calls.DUMP, BackupPage("a", ""))


def test_a_stolen_node_cannot_answer_a_user_in_the_place_of_a_zone_that_was_named(fleet):
    handlers = fleet.machines["t1"].agent.router.handlers

    async def answer_itself(caller, signed):
        return UserAnswers(
            (await fleet.machines["t1"].agent._zone_client.call("t", calls.ANSWER_USER, signed),)
        )

    handlers[calls.RELAY] = answer_itself
    with pytest.raises(ProtocolError, match="not answered by zone a"):
        fleet.client("t1")._connection.call(calls.DUMP, BackupPage("a", ""))


def test_a_call_that_is_not_signed_is_answered_only_by_a_zones_own_right(fleet):
    assert fleet.complete(fleet.call("a1", calls.LIST_TASKS, Query("shop"))).tasks[0].node == "b1"
    for call, argument in ((calls.LOOK_UP, Query("shop")), (calls.LIST_NODES, Nothing())):
        with pytest.raises(DeniedError, match="must be signed"):
            fleet.complete(fleet.call("t1", call, argument))


def test_only_a_stacks_home_gives_a_host_its_turn_in_an_update(fleet):
    turn = replace(wire.decode(calls.GIVE_TURN.argument, b""), stack="shop", node="b1")
    assert ask(fleet, "b", calls.GIVE_TURN, turn, node="a1") == Nothing()
    with pytest.raises(DeniedError, match="does not concern its zone"):
        ask(fleet, "b", calls.GIVE_TURN, turn)
