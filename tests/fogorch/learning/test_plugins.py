from pathlib import Path

import numpy as np
import pytest

from fogorch.errors import InputError
from fogorch.learning.aggregation import Contribution
from fogorch.learning.estimator.forecasts import exactly
from fogorch.learning.plugins import load_plugin
from fogorch.records.node_view import NodeView
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Service
from sim.stacks import group_of_one

BASE = {"w": np.zeros(2, np.float32)}
UPDATES = {"a": Contribution({"w": np.ones(2, np.float32)}, 3)}
USUAL = exactly(np.full(5, 7.0))


@pytest.fixture
def failures():
    return []


@pytest.fixture
def load(tmp_path, failures):
    def load(text):
        (tmp_path / "mine.py").write_text(text)
        return load_plugin(tmp_path / "mine.py", failures.append)

    return load


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def scores(site, group): pass", "defines none of the functions score, estimate, aggregate"),
        ("\nimport nothing_like_it", "mine.py:2: cannot load the plug-in: ModuleNotFoundError"),
        ("def score(:", "SyntaxError"),
    ],
)
def test_a_file_that_is_no_plug_in_is_refused(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_an_estimate_replaces_only_its_axes_and_never_undercuts_a_reservation(load):
    plugin = load(
        "def estimate(s, history, usual): return {'cpu': history['cpu'].max(), 'memory': usual['disk']}"
    )
    service = Service("a", reservations=Resources(memory_bytes=100))
    found = plugin.estimate(service, np.array([[1.0] * 5, [3.0] * 5]), USUAL)
    assert found.reserved.tolist() == found.quantiles[:, 0].tolist() == [3, 100, 7, 7, 7]


@pytest.mark.parametrize("result", ["float('nan')", "None", "{'gpu': 1e999}", "{'w': [1, 2, 3]}"])
def test_a_hook_that_returns_nonsense_is_reported_once_and_the_built_in_rule_applies(load, failures, result):
    plugin = load(
        "\n".join(f"def {name}(*_): return {result}" for name in ("score", "estimate", "aggregate"))
    )
    for _ in range(2):
        assert plugin.score(NodeView({}, Resources()), group_of_one("a")) is None
        assert plugin.estimate(Service("a"), np.zeros((0, 5)), USUAL) is USUAL
        assert plugin.merge(BASE, UPDATES).weights["w"].tolist() == [1, 1]
    assert len(failures) == 3


def test_the_examples_do_what_they_say():
    def example(name):
        return load_plugin(Path(__file__).parents[3] / "examples" / "plugins" / name, pytest.fail)

    site = NodeView({}, Resources(1000, 1000), reserved=Resources(500, 100))
    assert example("tightest.py").score(site, group_of_one("a")) == {"full": 0.3}
    found = example("last_day.py").estimate(Service("a"), np.array([[10.0] * 5, [np.nan] * 5]), USUAL)
    assert found.reserved.tolist() == [12, 12, 7, 7, 7]
    updates = {str(n): Contribution({"w": np.full(2, n)}, 1) for n in (1, 2, 90)}
    assert example("median.py").merge(BASE, updates).weights["w"].tolist() == [2, 2]
