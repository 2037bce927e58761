"""Who sees a federation, who may join or change it, and its messages."""

import numpy as np
import pytest

from controller.federations.mail import MAX_MESSAGES
from fogorch.client import Definition, DeniedError, InputError, NotFoundError, Status
from tests.support.federations import Stepper, zero


@pytest.fixture
def joined(world):
    """x, y and z have joined f."""
    world.owner.federations.create("f", invited=("x", "y", "z"))
    for user in "xyz":
        world.of(user).federations.join("f")
    return world


def test_a_definition_is_stored_changed_and_read_by_participants(joined):
    joined.owner.federations.update("f", description="Air", rounds=3, settings={"input": ["pm25"]})
    seen = joined.of("x").federations.show("f")
    assert seen.definition == Definition("f", "Air", rounds=3, settings={"input": ["pm25"]})
    assert (seen.status, seen.participants, seen.owner) == (Status.CREATED, 3, "owner")
    assert list(joined.members()) == ["x", "y", "z"]


def test_only_open_federations_are_listed_to_everyone(joined):
    joined.owner.federations.create("open", is_open=True)
    listed = {user: [f.name for f in joined.of(user).federations.list()] for user in ("x", "stranger")}
    assert listed == {"x": ["f", "open"], "stranger": ["open"]}
    assert joined.of("stranger").federations.join("open").participants == 1


def test_a_stranger_cannot_tell_a_closed_federation_from_none(joined):
    stranger = joined.of("stranger", "provider").federations
    acts = (stranger.show, stranger.join, stranger.lineage, stranger.cancel, stranger.start, stranger.receive)
    for act, name in ((act, name) for act in (*acts, stranger.send, stranger.delete) for name in ("f", "g")):
        with pytest.raises(NotFoundError, match=f"you have no federation '{name}'"):
            act(name)


def test_only_the_owner_steers_and_an_administrator_can_only_tidy_up(world):
    world.owner.federations.create("f", description="secret", invited="member")
    member, admin = world.of("member", "provider").federations, world.client().federations
    member.join("f")
    for act in (member.start, member.cancel, member.delete, member.update):
        with pytest.raises(DeniedError, match="only owner"):
            act("f")
    with pytest.raises(NotFoundError):
        admin.show("f")
    assert [(f.name, f.definition.description) for f in (*admin.list(), admin.cancel("f"))] == [("f", "")] * 2
    admin.delete("f")
    assert world.owner.federations.list() == ()


def test_one_who_leaves_may_return_and_one_who_is_expelled_may_not(joined):
    joined.owner.registry.push("f", zero())
    joined.owner.federations.update("f", is_open=True)
    joined.of("x").federations.leave("f")
    joined.owner.federations.expel("f", "y")
    assert (joined.owner.federations.show("f").participants, len(joined.of("z").registry.list())) == (1, 1)
    assert joined.of("x").registry.list() == joined.of("y").registry.list() == ()
    assert joined.of("x").federations.join("f").participants == 2
    with pytest.raises(DeniedError, match="expelled"):
        joined.of("y").federations.join("f")


def test_only_a_named_fleet_can_take_several_seats(joined):
    with pytest.raises(DeniedError, match="only the fleets"):
        joined.of("x").federations.join("f", seat="second")
    joined.owner.federations.update("f", fleets="boxes")
    for seat in ("n1", "n2"):
        joined.of("boxes").federations.join("f", seat=seat)
    assert list(joined.members())[:2] == ["boxes/n1", "boxes/n2"]


def test_the_owner_writes_to_all_or_to_one_and_messages_wait_through_a_restart(joined):
    joined.owner.federations.send("f", {"ask": "mean"}, {"w": np.arange(3.0)})
    joined.owner.federations.send("f", {"only": "y"}, to="y")
    joined.restart_controller()
    joined.run_for(3600)
    inboxes = {u: list(iter(lambda u=u: joined.of(u).federations.receive("f"), None)) for u in "xy"}
    assert [(m.sender, m.body) for m in inboxes["y"]] == [
        ("aggregator", {"ask": "mean"}),
        ("aggregator", {"only": "y"}),
    ]
    assert [m.arrays["w"].tolist() for m in inboxes["x"]] == [[0, 1, 2]]


def test_a_participant_writes_to_the_owner_who_learns_its_name(joined):
    waiting = joined.run_as("owner", lambda client, _: client.federations.receive("f", timeout_s=100))
    joined.run_for(50)
    joined.of("z").federations.send("f", {"mean": np.float32(2.5)})
    joined.run_for(0.1)
    assert (waiting.result.sender, waiting.result.body) == ("z", {"mean": 2.5})


def test_a_message_goes_round_the_ring_with_no_names(joined):
    for user in "xyz":
        joined.of(user).federations.send("f", {"from": user}, to="next")
    got = {user: joined.of(user).federations.receive("f") for user in "xyz"}
    assert {m.sender for m in got.values()} == {"previous"}
    assert "".join(m.body["from"] for m in got.values()) in ("yzx", "zxy")
    assert joined.owner.federations.receive("f") is None
    with pytest.raises(InputError, match="writes to the aggregator"):
        joined.of("x").federations.send("f", to="y")


def test_mail_is_bounded(joined):
    send = joined.of("x").federations.send
    for _ in range(MAX_MESSAGES):
        send("f")
    for arguments, why in (
        ((), "has not read"),
        (({"a": "x" * 10**5},), "limit"),
        (({}, zero(2**21)), "4 MiB"),
    ):
        with pytest.raises(InputError, match=why):
            send("f", *arguments)


def test_the_owner_stores_status_and_its_own_reckoning(joined):
    joined.owner.federations.note("f", "Sensors are being serviced")
    joined.owner.federations.credit("f", "x", score=0.25, reward=12)
    seen = joined.of("x").federations.show("f")
    assert (seen.notices[-1].text, seen.members[0].score, seen.members[0].reward) == (
        "Sensors are being serviced",
        0.25,
        12,
    )


def test_participants_read_the_model_and_only_the_owner_deletes_it(world):
    world.train({"x": Stepper()})
    (listed,) = world.of("x").registry.list()
    assert (listed.version().loss, world.of("x").registry.weights("f")["w"][0]) == (99, 1)
    with pytest.raises(DeniedError):
        world.of("x").registry.delete("f")
    world.owner.registry.delete("f")
    world.owner.federations.delete("f")
    assert world.owner.registry.list() == world.owner.federations.list() == ()


def test_a_federation_cannot_open_up_the_model_of_another(world):
    world.owner.registry.push("m", zero())
    world.owner.registry.share("m", writers="other")
    with pytest.raises(DeniedError, match="only owner may have it trained"):
        world.of("other", "provider").federations.create("g", model="m", is_open=True)


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"rounds": 0}, "number of rounds must be from 1"),
        ({"quorum": 3, "per_round": 2}, "participants of a round must be from 3"),
        ({"deadline_s": float("nan")}, "deadline"),
        ({"rule": "krumm"}, "no rule 'krumm'"),
        ({"method": "fedsgd", "shapes": "hierarchy"}, "no hierarchy"),
        ({"method": "split", "rule": "median"}, "no effect"),
        ({"invited": ["a b"]}, "user"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(terms, why):
    with pytest.raises(InputError, match=why):
        Definition("f", **terms)


def test_each_change_is_logged_with_its_author(world, caplog):
    caplog.set_level("INFO", "controller.context")
    world.train({"x": Stepper()})
    assert caplog.messages == [
        "f: Create by owner",
        "f: Enter by x",
        "f: Commit by owner",
        "f: Start by owner",
    ]
