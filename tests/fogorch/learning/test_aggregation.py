import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.learning.aggregation import Contribution, Rule, merge
from fogorch.learning.judging import judge
from fogorch.learning.messages import Verdict

BASE = {"w": np.ones((2, 3), np.float32), "b": np.zeros(2, np.float32)}


def moved(step, samples=100):
    return Contribution({name: array + np.float32(step) for name, array in BASE.items()}, samples)


def step_of(*contributions):
    merged = merge(BASE, {f"n{number}": each for number, each in enumerate(contributions)})
    assert {name: (a.shape, a.dtype) for name, a in merged.weights.items()} == {
        n: (a.shape, a.dtype) for n, a in BASE.items()
    }
    return merged.weights["b"][0]


def test_steps_are_weighted_by_samples_and_no_claim_counts_for_more_than_twice_the_median():
    assert step_of(moved(1.0, 100), moved(1.3, 200)) == pytest.approx(1.2)
    assert step_of(moved(1.0), moved(1.0), moved(1.4, 10**9)) == pytest.approx(1.2)


@given(
    st.lists(st.floats(0.9, 1.1), min_size=3, max_size=9),
    st.floats(-1e38, 1e38),
    st.integers(1, 2**32 - 1),
    st.data(),
)
def test_a_minority_moves_the_result_little_whatever_it_sends(honest, lie, claim, data):
    liars = [moved(lie, claim)] * data.draw(st.integers(1, len(honest) // 3))
    assert 0.5 < step_of(*map(moved, honest), *liars) < 1.4


def test_one_of_two_cannot_make_a_long_step_and_updates_that_change_nothing_are_fine():
    assert (step_of(moved(1), moved(1e6)) <= 1.25, step_of(moved(0), moved(0))) == (True, 0)


@pytest.mark.parametrize(
    ("losses_after", "trained", "is_accepted"),
    [
        ([0.9, 0.95, 1.0, 0.97, 1e6], 5, True),
        ([1.1, 1.05, 1.0, 1.02, 0], 5, False),
        ([1.0], 1, True),
        ([0.1], 5, False),
        ([], 0, False),
    ],
)
def test_a_model_needs_most_nodes_to_find_it_no_worse(losses_after, trained, is_accepted):
    assert judge([Verdict(1, "", 1.0, after) for after in losses_after], trained).is_accepted == is_accepted


@pytest.mark.parametrize(
    ("rule", "step", "outliers"),
    [
        (Rule.MEAN, (1 + 2 + 4 + 2 * 5 - 90) / 6, ()),
        (Rule.MEDIAN, 2, ()),
        (Rule.TRIMMED_MEAN, 7 / 3, ()),
        (Rule.MULTI_KRUM, 3, ("e",)),
    ],
)
def test_each_rule_gives_what_its_definition_says(rule, step, outliers):
    found = {"a": moved(1), "b": moved(2), "c": moved(4), "d": moved(5, 200), "e": moved(-90)}
    merged = merge(BASE, found, rule)
    assert (merged.weights["b"][0], tuple(merged.dropped)) == (pytest.approx(step), outliers)


@pytest.mark.parametrize("rule", [rule for rule in Rule if rule.is_built_in])
def test_large_arrays_are_merged_in_all_their_slices_and_counters_stay_whole(rule):
    base = {"w": np.zeros((300, 700), np.float16), "count": np.array(0)}
    step = np.random.default_rng(0).normal(size=(300, 700)).astype(np.float16)
    merged = merge(
        base, {str(n): Contribution({"w": step, "count": np.array(n)}, 1) for n in (1, 2, 9)}, rule
    )
    assert (merged.weights["count"], np.array_equal(merged.weights["w"], step)) == (2, True)


@pytest.mark.parametrize(("spread", "outliers"), [(0, ("8", "9")), (1, ())])
def test_steps_that_point_elsewhere_are_left_out_unless_the_others_disagree_too(spread, outliers):
    rng, base = np.random.default_rng(0), {"w": np.zeros(10_000)}
    aims = [*np.linspace(1 - spread, 1 + spread, 8), -0.5, -0.5]
    found = {
        str(n): Contribution({"w": 0.3 * aim + rng.normal(size=10_000)}, 1) for n, aim in enumerate(aims)
    }
    assert tuple(merge(base, found).dropped) == outliers
