"""Fits a forest with isotree or scikit-learn, and flattens it. Only the worker can afford to import them."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats
from node_agent.detect.anomalies.forest import Forest

_MIN_PROJECTIONS = 64


class _Node(NamedTuple):
    """A leaf has no children, and its `cut` is its path length."""

    cut: float
    children: Sequence[int] = ()
    columns: Sequence[int] = (0, 0)
    weights: Sequence[float] = (0, 0)


def fit_forest(rows: Floats, trees: int, sample_size: int) -> Forest:
    """Rows must be standardised, since isotree exports six decimals. The same rows give the same forest."""
    sample_size = min(sample_size, len(rows))
    if not np.ptp(rows, axis=0).any():
        return _flatten([[_Node(_path_length(sample_size))]], sample_size)
    if find_spec("isotree"):
        return from_isotree(fit_isotree(rows, trees, sample_size), sample_size)
    return from_sklearn(*fit_sklearn(rows, trees, sample_size))


def fit_isotree(rows: Floats, trees: int, sample_size: int) -> Any:
    from isotree import IsolationForest

    # With one column it would fit another kind of model. It never cuts along a constant one.
    padded = np.pad(rows, ((0, 0), (0, int(rows.shape[1] < 2))))
    options = {"missing_action": "fail", "standardize_data": False, "nthreads": 1, "random_seed": 0}
    return IsolationForest(ndim=2, ntrees=trees, sample_size=sample_size, **options).fit(padded)


def from_isotree(model: Any, sample_size: int) -> Forest:
    def node(entry: dict[str, Any]) -> _Node:
        if entry["terminal"] == "yes":
            return _Node(entry["score"])
        terms, padding = entry["combination"], [0] * (2 - len(entry["combination"]))
        return _Node(
            entry["value"] + sum(term["coefficient"] * term["centering"] for term in terms),
            (entry["node_when_condition_is_met"], entry["node_when_condition_is_not_met"]),
            [int(term["column"].removeprefix("column_")) for term in terms] + padding,
            [term["coefficient"] for term in terms] + padding,
        )

    trees = ([node(tree[str(number)]) for number in range(len(tree))] for tree in model.to_json())
    return _flatten(trees, sample_size, harmonic=True)


def fit_sklearn(rows: Floats, trees: int, sample_size: int) -> tuple[Any, Floats]:
    """scikit-learn cuts along one column, so it is given random mixes of two. Also returns their matrix."""
    from sklearn.ensemble import IsolationForest

    rng, width = np.random.default_rng(0), rows.shape[1]
    projections = np.zeros((width, max(_MIN_PROJECTIONS, 4 * width)), np.float32)
    for projection in projections.T:
        columns = rng.choice(width, min(2, width), replace=False)
        projection[columns] = rng.normal(size=len(columns))
    model = IsolationForest(n_estimators=trees, max_samples=sample_size, random_state=0)
    return model.fit(rows @ projections), projections.astype(float)


def from_sklearn(model: Any, projections: Floats) -> Forest:
    padded = np.pad(projections, ((0, 1), (0, 0)))
    pairs = np.argsort(padded == 0, axis=0, kind="stable")[:2]
    weights, columns = np.take_along_axis(padded, pairs, axis=0).T, (pairs % len(projections)).T

    def nodes(tree: Any) -> list[_Node]:
        return [
            _Node(depth - 1 + _path_length(size)) if left < 0 else _Node(cut, (left, right), *mixes[mix])
            for left, right, mix, cut, depth, size in zip(
                tree.children_left,
                tree.children_right,
                tree.feature,
                tree.threshold,
                tree.compute_node_depths(),
                tree.n_node_samples,
                strict=True,
            )
        ]

    mixes = list(zip(columns.tolist(), weights.tolist(), strict=True))
    return _flatten((nodes(estimator.tree_) for estimator in model.estimators_), model.max_samples_)


def _path_length(size: int, *, harmonic: bool = False) -> float:
    """How deep an average row lies in a tree of `size`. isotree sums what scikit-learn approximates."""
    if size <= 2:
        return size - 1.0
    total = (1 / np.arange(1, size)).sum() if harmonic else np.log(size - 1) + np.euler_gamma
    return float(2 * total - 2 * (size - 1) / size)


def _flatten(trees: Iterable[Sequence[_Node]], sample_size: int, *, harmonic: bool = False) -> Forest:
    """Leaves with one path length become one node, which nearly halves a forest."""
    average = _path_length(sample_size, harmonic=harmonic)
    roots: list[int] = []
    nodes: dict[int, _Node] = {}
    numbers: dict[float | tuple[int, int], int] = {}
    for tree in trees:
        keys = [(len(roots), place) if node.children else node.cut for place, node in enumerate(tree)]
        own = [numbers.setdefault(key, len(numbers)) for key in keys]
        roots.append(own[0])
        for number, node in zip(own, tree, strict=True):
            if node.children:
                nodes[number] = node._replace(children=[own[child] for child in node.children])
            else:
                nodes[number] = _Node(node.cut / average, (number, number))
    cuts, children, columns, weights = zip(*nodes.values(), strict=True)
    index_type = np.min_scalar_type(len(nodes))
    return Forest(
        np.array(roots, index_type),
        np.array(columns, np.min_scalar_type(np.max(columns))),
        np.array(weights, np.float32),
        np.array(cuts, np.float32),
        np.array(children, index_type),
    )
