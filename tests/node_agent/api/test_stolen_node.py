"""What a thief with one node's key can and cannot make the others do."""

from dataclasses import replace

import pytest

from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.bids import Bid, Score, SlotAward
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Award, News
from fogorch.spec.stack import Constraint, Stack
from sim.stacks import group_of_one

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
