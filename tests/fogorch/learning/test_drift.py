import numpy as np
import pytest

from fogorch.learning.drift import Drift


def weights(value):
    return {"w": np.array([value], float)}


def federate(leans):
    """Two nodes whose best weights are 0 and 1. The second one's loss is nine times as steep."""
    base, nodes = 0.0, [(Drift(), 0, 0.01), (Drift(), 1, 0.09)]
    for number in range(100):
        sent = []
        for drift, best, slope in nodes:
            lean, weight = leans * drift.lean_for(number, weights(base))["w"][0], base
            for _ in range(100):
                weight += lean / 100 - slope * (weight - best)
            drift.note(number, weights(base), weights(weight))
            sent.append(weight)
        base = np.mean(sent)
    return base


def test_nodes_with_unlike_data_come_close_to_the_model_that_is_best_for_all():
    assert federate(leans=False) == pytest.approx(0.61, abs=0.01)
    assert federate(leans=True) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("number", "base", "lean"),
    [(2, 1.5, 0.25), (2, 1e9, 1), (2, 0, 0), (5, 1.5, 0)],
    ids=["merged", "a lie", "rejected", "after an absence"],
)
def test_only_the_outcome_of_its_own_round_moves_a_node_and_never_far(number, base, lean):
    drift = Drift()
    drift.note(1, weights(0), weights(1))
    assert drift.lean_for(number, weights(base))["w"] == pytest.approx(lean)
