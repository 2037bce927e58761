import numpy as np
import pytest

from fogorch.learning import models
from fogorch.learning.aggregation import Contribution, Rule
from fogorch.learning.messages import Model, Update
from fogorch.learning.reasons import DropReason
from fogorch.learning.rounds import Reply, Round


def weights(value, size=2):
    return {"w": np.full(size, value, np.float32)}


def update(value):
    return Update(1, "base", 10, models.pack(weights(value)))


def opened(invited, **options):
    return Round(weights(0), invited, key=(1, "base"), deadline=60, **options)


@pytest.mark.parametrize(
    ("sent", "reason", "is_still_awaited"),
    [
        (Update(2, "base", 10, update(1).model), DropReason.STALE, True),
        (Update(1, "other", 10, update(1).model), DropReason.STALE, True),
        (Update(1, "base", 0, update(1).model), DropReason.NO_SAMPLES, False),
        (Update(1, "base", 10, Model(update(1).model.data, "0")), DropReason.WRONG_CHECKSUM, False),
        (Update(1, "base", 10, models.pack(weights(1, size=3))), DropReason.WRONG_SHAPES, False),
        (update(np.nan), DropReason.NOT_FINITE, False),
        (Update(1, "base"), None, False),
    ],
)
def test_a_bad_or_empty_update_is_not_merged(sent, reason, is_still_awaited):
    current = opened("a")
    assert (current.receive("a", sent), current.updates, current.awaits("a")) == (
        reason,
        {},
        is_still_awaited,
    )


def test_only_the_first_reply_of_an_invited_member_counts_and_none_after_the_close():
    current = opened("ab")
    reasons = [current.receive(member, update(value)) for member, value in (("a", 1), ("a", 2), ("z", 3))]
    current.close()
    assert reasons == [None, DropReason.UNEXPECTED, DropReason.UNEXPECTED]
    assert current.receive("b", update(4)) is DropReason.STALE
    assert current.aggregate(Rule.MEAN).weights["w"][0] == 1


@pytest.mark.parametrize(
    ("now", "quorum", "present", "eligible", "is_over"),
    [
        pytest.param(0, 1, "ab", "ab", False, id="it waits for a member that is present"),
        pytest.param(60, 2, "ab", "ab", True, id="it ends at the deadline"),
        pytest.param(0, 1, "a", "ab", True, id="with a quorum it does not wait for the silent"),
        pytest.param(0, 2, "a", "ab", False, id="without one it does"),
        pytest.param(0, 2, "ac", "abc", True, id="unless another could step in"),
        pytest.param(0, 2, "ab", "a", True, id="it never waits for a member that has left"),
    ],
)
def test_when_a_round_is_over(now, quorum, present, eligible, is_over):
    current = opened("ab", quorum=quorum)
    current.receive("a", update(1))
    assert current.is_over(now, present.__contains__, set(eligible)) == is_over


def test_the_result_says_who_was_left_out_and_why():
    current = opened("abcdef")
    for member, value in zip("abcde", (1, 1, 1, -50, np.inf), strict=True):
        current.receive(member, update(value))
    result = current.aggregate(Rule.GUARDED)
    assert (result.weights["w"][0], sorted(result.scores)) == (1, list("abcd"))
    assert result.dropped == {"d": DropReason.OUTLIER, "e": DropReason.NOT_FINITE, "f": DropReason.LATE}


def test_a_group_counts_once_for_each_member_but_is_merged_once():
    current = opened("abc", quorum=3)
    for member in "ab":
        current.accept(member, Reply(Contribution(weights(1), 20), group="zone"))
    current.receive("c", update(4))
    assert (current.has_quorum, current.aggregate(Rule.MEAN).weights["w"][0]) == (True, 2)
