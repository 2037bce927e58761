import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.records.members import Liveness, NodeRecord, Rumor
from fogorch.security.identity import Identity, Role
from fogorch.spec.resources import Resources
from node_agent.membership.members import RINGS, Membership
from node_agent.settings import LAN


def view(me="a", names="abcde"):
    membership = Membership(me, LAN)
    for name in names:
        membership.meet(NodeRecord(name, f"{name}:1", Resources(), "", "", ""), Identity(Role.NODE, name))
    return membership


def test_a_suspect_is_lost_only_after_its_time_and_can_object_even_then():
    a = view()
    a.hear(Rumor("b", 0, Liveness.SUSPECT), now=10)
    a.give_verdicts(now=10 + LAN.suspicion_s - 0.01)
    assert a.state_of("b") is Liveness.SUSPECT
    a.give_verdicts(now=10 + LAN.suspicion_s)
    a.hear(Rumor("b", 0), now=20)
    assert a.state_of("b") is Liveness.LOST
    a.hear(Rumor("b", 1), now=20)
    assert a.state_of("b") is Liveness.ALIVE


def test_another_nodes_verdict_counts_only_as_a_suspicion():
    a = view()
    a.hear(Rumor("b", 0, Liveness.LOST), now=0)
    assert a.state_of("b") is Liveness.SUSPECT


def test_a_node_that_is_suspected_objects_and_is_slower_to_judge_others():
    a = view()
    a.hear(Rumor("a", 4, Liveness.SUSPECT), now=0)
    assert a.rumors() == (Rumor("a", 5),)
    a.hear(Rumor("b", 0, Liveness.SUSPECT), now=0)
    assert a.next_verdict_at == 2 * LAN.suspicion_s


def lose_and_regain(membership, node, at, away_s):
    membership.hear(Rumor(node, 0, Liveness.SUSPECT), now=at)
    membership.give_verdicts(verdict_at := membership.next_verdict_at)
    membership.hear(Rumor(node, 1), now=verdict_at + away_s)


@pytest.mark.parametrize(
    ("returning", "away_s", "later_s", "times"),
    [("b", 1, 40, 1), ("bc", 1, 40, 2), ("bcd", 1, 40, 3), ("bcd", 5, 40, 1), ("bcd", 1, 100, 1)],
)
def test_false_verdicts_make_the_next_ones_wait_longer_for_a_while(returning, away_s, later_s, times):
    a = view()
    for number, node in enumerate(returning):
        lose_and_regain(a, node, 10 * number, away_s)
    a.hear(Rumor("e", 0, Liveness.SUSPECT), now=later_s)
    assert a.next_verdict_at == pytest.approx(later_s + times * LAN.suspicion_s)


rumors = st.builds(Rumor, st.sampled_from("bcd"), st.integers(0, 3), st.sampled_from(list(Liveness)[:3]))


@given(st.lists(rumors), st.randoms())
def test_the_order_in_which_rumors_arrive_does_not_matter(heard, rng):
    one, other = view(), view()
    for rumor, shuffled in zip(heard, rng.sample(heard, len(heard)), strict=True):
        one.hear(rumor, now=0)
        other.hear(shuffled, now=0)
    assert (one.digest, {*one.rumors()}, one.present) == (other.digest, {*other.rumors()}, other.present)


@pytest.mark.parametrize("size", [2, 3, 20, 200])
def test_every_node_is_watched_and_has_only_a_few_neighbours(size):
    names = [f"n{number}" for number in range(size)]
    neighbours = [view(me, names).neighbours for me in names]
    assert {len(own) for own in neighbours} == {min(RINGS, size - 1)}
    assert sorted(own[0] for own in neighbours) == sorted(names)
