"""Two ways to tell a new shop what the others know: shared profiles, and a network that knows identities.

That network has an input for each identity, which makes it a learned embedding. It is trained on all shops'
samples in one place, which is the best that rounds could do.
"""

from dataclasses import replace

import numpy as np

from fogorch.learning import profiling
from fogorch.learning.estimator import RISK, network, training
from fogorch.learning.estimator.charts import LEVEL_0, Chart, amounts_of
from fogorch.learning.estimator.evidence import Evidence, Samples
from fogorch.learning.estimator.files import shipped_model
from fogorch.learning.estimator.forecasts import Forecaster
from fogorch.learning.estimator.quantiles import index_of
from fogorch.learning.estimator.summaries import DAY, nothing_known
from sim.scenario.plan import draw_plan
from sim.scenario.reader import read_scenario, shipped

KNOWN = 5 * DAY // 2
STEPS, RATE = 3000, 3e-3


def compare(seed):
    """Learns from the shops of one seed, and predicts CPU and memory in those of another."""
    scenario = read_scenario(shipped()["learning"])
    known, new = (draw_plan(replace(scenario, seed=each)).deployments for each in (seed, seed + 1000))
    charts = {name: Chart.of(service) for name, service in known[0].stack.services.items()}
    forecaster = Forecaster(shipped_model(), amounts_of(scenario.classes[0].capacity), RISK)

    def shared(name):
        voices = [profiling.from_samples(Samples(shop.use[name][:KNOWN])) for shop in known]
        return Evidence(charts[name], peers=profiling.screened(voices, profiling.ZONE_VOICE))

    ways = {
        "chart_alone": [each.quantiles for each in forecaster.forecast(list(map(Evidence, charts.values())))],
        "shared_profiles": [each.quantiles for each in forecaster.forecast(list(map(shared, charts)))],
        "embedding": _embedded(charts, known, np.random.default_rng(seed)),
    }
    used = np.array([np.concatenate([shop.use[name] for shop in new]) for name in charts])[..., :2]
    return {way: _judged(np.array(quantiles)[:, :2], used) for way, quantiles in ways.items()}


def _embedded(charts, shops, rng):
    def named(features, number):
        return np.hstack([features, np.eye(len(charts), dtype=np.float32)[[number] * len(features)]])

    parts = [
        training.examples_from(training.UsageHistory(shop.use[name][:KNOWN], chart), 100, rng)
        for name, chart in charts.items()
        for shop in shops
    ]
    examples = training.joined(
        p._replace(features=named(p.features, n // len(shops))) for n, p in enumerate(parts)
    )
    weights = dict(shipped_model().weights)
    weights["weights0"] = np.pad(weights["weights0"], ((0, len(charts)), (0, 0)))
    weights = network.train(weights, examples, STEPS, RATE, rng)
    found = []
    for number, chart in enumerate(charts.values()):
        # With an outcome of what was asked for, the target is 0: outputs are relative to that.
        features, _ = network.examples_of(nothing_known(), chart, chart.asked[:, None].repeat(2, axis=1))
        outputs = network.outputs_for(weights, named(features, number))[:, network.LATER]
        found.append(np.exp(outputs) * (chart.asked + LEVEL_0 / 8)[:, None] - LEVEL_0[:, None] / 8)
    return found


def _judged(quantiles, used):
    """The level for the risk as a multiple of mean use, and the same if scaled to meet the risk."""
    level = quantiles[..., index_of(1 - RISK)]
    multiple, shares = float((level / used.mean(axis=1)).mean()), used / level[:, None]
    return {
        "level": multiple,
        "exceeded": float((shares > 1).mean()),
        "level_at_equal_risk": multiple * float(np.quantile(shares, 1 - RISK)),
    }
