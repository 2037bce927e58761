"""Who may sign what."""

import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.errors import DeniedError, InputError
from fogorch.records.bindings import Binding, Stage
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeRecord
from fogorch.records.requests import Mandate, Request
from fogorch.records.tasks import TaskList
from fogorch.security.identity import Authority, Identity, Role, new_key
from fogorch.security.signing import Trust
from fogorch.security.tokens import Token
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Stack

AUTHORITY = Authority.create(new_key())
TRUST = Trust(AUTHORITY.certificate)
KEYS = {
    name: AUTHORITY.issue(Identity(Role.NODE, name), new_key(), time.time())
    for name in ("binder", "host", "thief")
}
KEYS["admin"] = AUTHORITY.issue(Identity(Role.ADMIN, "admin"), new_key(), time.time())
REQUEST = Request(Stack("shop"), counter=1)


def sign(record, author):
    return TRUST.sign(record, KEYS[author])


def authors_of(record):
    def is_allowed(author):
        entry = TRUST.verify(type(record), sign(record, author))
        try:
            entry.record.check_author(entry.author, TRUST)
        except DeniedError:
            return False
        return True

    return set(filter(is_allowed, KEYS))


OFFERED = Binding(
    "shop", "volume:db", 0, "host", Stage.OFFERED, basis=sign(Mandate("shop", "binder"), "admin")
)
MOVING = Binding("shop", "volume:db", 0, "binder", Stage.MOVING, moves=1, previous="host")
SELF_OFFERED = replace(OFFERED, node="thief", basis=sign(Mandate("shop", "thief"), "thief"))


@pytest.mark.parametrize(
    ("record", "authors"),
    [
        (REQUEST, {"admin"}),
        (Invitation("id"), {"admin"}),
        (NodeRecord("host", "host:1", Resources(), "", "", ""), {"host"}),
        (TaskList("host", 1), {"host"}),
        (TaskList("admin", 1), set()),
        (OFFERED, {"binder"}),
        (replace(OFFERED, stack="other"), set()),
        (replace(OFFERED, moves=5), set()),
        (SELF_OFFERED, set()),
        (SELF_OFFERED.advance(Stage.HELD, sign(SELF_OFFERED, "thief")), set()),
        (OFFERED.advance(Stage.HELD, sign(OFFERED, "binder")), {"host"}),
        (OFFERED.advance(Stage.RELEASED, sign(OFFERED, "binder")), {"host"}),
        (replace(OFFERED, moves=5, basis=sign(Mandate("shop", "binder", 5), "admin")), {"binder"}),
        (replace(OFFERED.advance(Stage.HELD, sign(OFFERED, "binder")), node="thief"), set()),
        (MOVING, {"admin"}),
        (MOVING.advance(Stage.HANDED, sign(MOVING, "admin")), {"host", "admin"}),
        (MOVING.advance(Stage.HELD, sign(MOVING, "admin")), set()),
    ],
)
def test_each_record_may_be_signed_only_by_certain_roles(record, authors):
    assert authors_of(record) == authors


def test_a_signature_holds_for_one_cluster_one_kind_and_one_payload():
    signed = sign(REQUEST, "admin")
    stranger = Authority.create(new_key()).issue(Identity(Role.ADMIN, "admin"), new_key(), time.time())
    for kind, forged in (
        (Request, replace(signed, payload=sign(replace(REQUEST, counter=2), "admin").payload)),
        (Request, replace(signed, certificate=b"nonsense")),
        (Request, TRUST.sign(REQUEST, stranger)),
        (Request, Trust(stranger.authority).sign(REQUEST, KEYS["admin"])),
        (Mandate, signed),
    ):
        with pytest.raises(DeniedError):
            TRUST.verify(kind, forged)


printable = st.text(st.characters(categories=("L", "N", "P", "S")), max_size=20)


@given(st.dictionaries(printable.filter(bool), printable, max_size=4))
def test_a_label_cannot_grant_anything_else(labels):
    identity = Identity(Role.NODE, "box", labels={**labels, "x&role=admin": "1&signer=yes"})
    assert AUTHORITY.issue(identity, KEYS["host"].key, time.time()).identity == identity


def test_certificates_are_valid_for_a_box_that_boots_in_1970():
    assert {
        c.not_valid_before_utc.timestamp() for c in (AUTHORITY.certificate, KEYS["host"].certificate)
    } == {0}


TOKEN = Token(("10.0.0.5:7401",), b"certificate" * 20, b"secret")


def test_a_token_survives_being_folded_by_mail():
    text = TOKEN.to_text()
    assert Token.from_text(f" {text[:70]}\r\n  {text[70:]}\n") == TOKEN


@given(st.integers(0, len(TOKEN.to_text()) - 2), st.sampled_from(["cut", "dropped", "é"]))
def test_a_damaged_token_is_refused(position, damage):
    text = TOKEN.to_text()
    rest = {"cut": "", "dropped": text[position + 1 :], "é": "é" + text[position + 1 :]}[damage]
    with pytest.raises(InputError, match="token"):
        Token.from_text(text[:position] + rest)
