"""Other libraries' models as participants, on virtual time."""

import subprocess
import sys
from collections import OrderedDict
from contextlib import closing

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeRegressor

from fogorch.client import FlowerParticipant, InputError, Round, SklearnParticipant, TorchParticipant
from tests.support.federations import FederationWorld


@pytest.fixture
def world():
    with closing(FederationWorld()) as world:
        yield world


def points(seed, *, labelled=True):
    x = np.random.default_rng(seed).normal(size=(128, 2)).astype(np.float32)
    return x, (x @ [2, -1] > 0).astype(int) if labelled else x @ [2, -1]


def torch_participant(seed):
    import torch
    from torch import nn

    torch.manual_seed(0)
    device = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU())
    module = nn.Sequential(OrderedDict(device=device, server=nn.Linear(16, 2)))
    batches = list(zip(*(torch.tensor(part).split(32) for part in points(seed)), strict=True))
    return TorchParticipant(module, nn.functional.cross_entropy, batches[:3], batches[3:], epochs=3)


def distance(one, other):
    return sum(np.square(one[name] - other[name]).sum() for name in one if "weight" in name or "coef" in name)


@pytest.mark.parametrize(
    ("make", "labelled"),
    [
        (LogisticRegression, True),
        (lambda: SGDClassifier(random_state=0), True),
        (lambda: MLPClassifier((8,), learning_rate_init=0.05, random_state=0), True),
        (lambda: SGDRegressor(random_state=0), False),
        (Ridge, False),
    ],
)
def test_scikit_learn_estimators_learn_together(world, make, labelled):
    sites = {
        f"s{n}": SklearnParticipant(
            make(), points(n, labelled=labelled), points(9, labelled=labelled), epochs=3
        )
        for n in range(3)
    }
    metrics = world.train(sites, sites["s0"].weights(), rounds=8, quorum=3)[-1].metrics
    assert metrics["accuracy"] > 0.9 if labelled else metrics["rmse"] < 0.1


def test_an_estimator_with_nothing_to_average_is_refused():
    with pytest.raises(InputError, match="no coefficients"):
        SklearnParticipant(DecisionTreeRegressor(), points(0))


@pytest.mark.parametrize(
    "terms",
    [{}, {"method": "fedsgd"}, {"method": "split"}, {"method": "split", "settings": {"forward_only": True}}],
)
def test_a_pytorch_module_learns_by_each_method(world, terms):
    sites, server = {f"s{n}": torch_participant(n) for n in range(2)}, torch_participant(9)
    first, aggregator = server.weights(), server if terms.get("method") == "split" else None
    assert world.train(sites, first, aggregator=aggregator, rounds=8, **terms)[-1].metrics["accuracy"] > 0.85
    result = world.owner.registry.weights("f:latest")
    assert np.array_equal(result["device.0.weight"], first["device.0.weight"]) == ("settings" in terms)


def test_split_learning_gives_what_one_whole_model_would(world):
    whole, first = torch_participant(0), torch_participant(0).weights()
    world.train({"x": torch_participant(0)}, first, aggregator=torch_participant(9), method="split")
    assert distance(world.owner.registry.weights("f:latest"), whole.fit(first, Round())[0]) < 1e-10


@pytest.mark.parametrize(
    "make",
    [
        torch_participant,
        lambda seed: SklearnParticipant(SGDRegressor(random_state=0), points(seed, labelled=False)),
    ],
)
def test_fedprox_keeps_a_participant_nearer_to_the_given_model(make):
    first = make(0).weights()
    free, held = (distance(make(0).fit(dict(first), Round(mu=mu))[0], first) for mu in (0, 20))
    assert held < free / 2


def test_no_adapter_loads_its_library_before_it_is_used():
    code = "import sys; from fogorch.client import *; print(*{'torch', 'flwr', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_a_flower_client_gets_numbered_arrays_in_their_order():
    class Echo:
        def fit(self, arrays, config):
            return arrays, 1, {"order": [int(array) for array in arrays]}

    weights = {f"arr_{number}": np.array(number) for number in range(12)}
    fitted, _, metadata = FlowerParticipant(Echo()).fit(weights, Round())
    assert (fitted, metadata["order"]) == (weights, list(range(12)))
