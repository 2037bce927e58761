"""The flat form gives the scores of the library that fitted it."""

from importlib.util import find_spec

import numpy as np
import pytest

from fogorch.learning.arrays import from_bytes, to_bytes
from node_agent.detect.anomalies import forest_fitting
from node_agent.detect.anomalies.forest import Forest


def cuts_in(forest):
    return (forest.children[:, 0] != np.arange(len(forest.children))).sum()


def by_sklearn(rows, sample_size):
    model, projections = forest_fitting.fit_sklearn(rows, 40, sample_size)
    return forest_fitting.from_sklearn(
        model, projections
    ), lambda new: -model.score_samples(new @ projections)


def by_isotree(rows, sample_size):
    if not find_spec("isotree"):
        pytest.skip("the extra `isotree` is not installed")
    model = forest_fitting.fit_isotree(rows, 40, sample_size)
    padding = ((0, 0), (0, int(rows.shape[1] < 2)))
    return forest_fitting.from_isotree(model, sample_size), lambda new: model.predict(np.pad(new, padding))


@pytest.mark.parametrize("fit", [by_sklearn, by_isotree])
@pytest.mark.parametrize(("width", "sample_size"), [(1, 256), (2, 20), (14, 256), (76, 1000)])
def test_the_flat_form_scores_as_the_library_does(fit, width, sample_size):
    rng = np.random.default_rng(width)
    rows, new = rng.standard_t(4, (1000, width)), rng.normal(0, 3, (3000, width))
    rows[:, 2::3] = 0
    rows[::2, 1::3] = 0
    forest, own_scores = fit(rows, sample_size)
    errors = np.abs(Forest.from_arrays(from_bytes(to_bytes(forest.to_arrays()))).score(new) - own_scores(new))
    # Cuts are rounded, so now and then a row that lies on one takes the other branch in one tree.
    assert np.mean(errors < 1e-6) > 0.995
    assert errors.max() < 0.02


@pytest.mark.parametrize("fit", [by_sklearn, by_isotree])
def test_cuts_are_oblique_so_a_broken_correlation_stands_out(fit):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1000, 1)) + rng.normal(0, 0.05, (1000, 2))
    forest, _ = fit(rows, 256)
    along, across = forest.score(np.array([[1.0, 1.0], [1.0, -1.0]]))
    assert across > along + 0.05
    assert (forest.weights != 0).all(axis=1).sum() == cuts_in(forest)


def test_rows_that_are_all_alike_give_a_forest_that_finds_nothing():
    assert forest_fitting.fit_forest(np.zeros((50, 3)), 10, 256).score(np.ones((2, 3))).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("fit", [by_sklearn, by_isotree])
def test_a_forest_takes_under_12_bytes_for_each_node_of_its_trees(fit):
    forest, _ = fit(np.random.default_rng(0).normal(size=(5000, 14)), 4096)
    assert len(to_bytes(forest.to_arrays())) < 12 * 2 * cuts_in(forest)
