from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.errors import InputError
from fogorch.learning.estimator import RISK, network, training
from fogorch.learning.estimator.calibration import Calibration
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.evidence import NO_SAMPLES, Evidence, Samples
from fogorch.learning.estimator.files import read_model, shipped_model, write_model
from fogorch.learning.estimator.forecasts import Forecast, Forecaster, exactly
from fogorch.learning.estimator.pooling import Pool
from fogorch.learning.estimator.quantiles import CHANCES, index_of
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import DAY, HOUR, WEEK, Stat, nothing_known, summarize
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Service
from tests.support.learners import wavy

MIB = 2**20
BOX = np.array([4, 4096 * MIB, 2**36, 1e8, 1e8])
PLAIN = Chart.of(Service("web"))


def estimate_for(series=NO_SAMPLES.series, risk=RISK, weights=None, **fields):
    case = Evidence(Chart.of(Service("web", **fields)), Samples(series))
    return Forecaster(shipped_model(), BOX, risk, weights).forecast([case])[0]


@pytest.mark.parametrize("cores", [0.05, 0.4, 1.5])
def test_a_steady_service_is_within_its_estimate_even_if_the_network_is_low(cores):
    weights = dict(shipped_model().weights)
    last = max(name for name in weights if name.startswith("bias"))
    weights[last] = weights[last] - 1
    series = np.tile([cores, 40 * MIB, 0, 0, 0], (HOUR, 1))
    assert 0.999 * cores <= estimate_for(series, weights=weights).reserved[0] <= 1.1 * cores


@given(st.integers(0, 99), st.integers(1, 2 * DAY), st.integers(1, 2 * DAY))
def test_a_summary_has_the_statistics_of_what_is_known_before_its_moment(seed, at, reach):
    series = wavy(seed)
    series[np.random.default_rng(seed).random(len(series)) < 0.2] = np.nan
    summary = summarize(series, np.array([at]), reach)[0]
    for first, length in ((Stat.HOUR_MEAN, HOUR), (Stat.DAY_MEAN, DAY), (Stat.MEAN, reach)):
        window = series[:at, 0][-min(length, reach) :]
        known = window[np.isfinite(window)]
        expected = [known.mean(), known.std(), known.max()] if len(known) else [np.nan] * 3
        np.testing.assert_allclose(summary[0, first : first + 3], expected, atol=1e-6)
    np.testing.assert_equal(summary[:, Stat.LAST], series[at - 1])
    assert np.isnan(summary[2:]).all()


@pytest.mark.parametrize("is_held_back", [False, True])
def test_a_node_trains_though_gaps_have_taken_all_samples_of_one_kind(is_held_back):
    series, model = wavy(0), shipped_model()
    series[(np.arange(len(series)) % 20 >= 16) == is_held_back] = np.nan
    given = training.training_input(model.weights, {}, model, [training.UsageHistory(series, PLAIN)], seed=0)
    weights, held_back = training.outcome(training.train_locally(given))
    has_learned = any((weights[name] != array).any() for name, array in model.weights.items())
    assert (has_learned, len(held_back.targets) > 0) == (is_held_back, not is_held_back)


def test_the_gradients_are_those_of_the_loss():
    examples = training.examples_from(training.UsageHistory(wavy(0), PLAIN), 200, np.random.default_rng(0))
    weights = {name: array.astype(float) for name, array in shipped_model().weights.items()}
    for name, gradient in network._Pass(weights, examples.features).gradients(examples.targets):
        step = 1e-7 * gradient / np.linalg.norm(gradient)
        up, down = (network.loss(weights | {name: weights[name] + sign * step}, examples) for sign in (1, -1))
        assert (up - down) / 2e-7 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


def test_a_held_back_sample_is_never_trained_on_however_the_window_moves():
    def targets(first, held_back):
        series = np.tile(np.exp(np.arange(first, first + 100.0) / 10)[:, None], 5)
        series[:, 1:] = np.nan
        examples = training.examples_from(
            training.UsageHistory(series, PLAIN, first), 3000, np.random.default_rng(0), held_back
        )
        anchors = 4 * examples.features[:, [-9]]
        return set(np.round(10 * np.log((np.exp(examples.targets + anchors) - 1 / 8) / 128)).ravel().tolist())

    trained, held_back = targets(0, False) | targets(7, False), targets(0, True) | targets(13, True)
    assert (trained & held_back, len(held_back) > 15, len(trained) > 70) == (set(), True, True)


def test_history_beats_the_chart_whether_that_is_too_high_or_too_low():
    for level in (0, 4):
        cpu, memory, *_ = estimate_for(wavy(0), radar={"cpu": level, "memory": level}).reserved
        assert (0.05 < cpu < 0.6, 50 * MIB < memory < 200 * MIB) == (True, True)


def test_a_small_chart_is_taken_nearly_at_its_word_until_more_is_known():
    assert estimate_for(radar={"memory": 2}).reserved[1] == pytest.approx(256 * MIB, rel=0.3)


@given(
    st.integers(0, 99),
    st.sampled_from([0, 1, 1e30]),
    st.integers(0, DAY),
    st.sampled_from([0, 1e-5, RISK, 0.5]),
)
def test_no_model_goes_below_a_declared_reservation_or_above_a_limit(seed, scale, length, risk):
    weights = {name: array * np.float32(scale) for name, array in network.untrained(seed).items()}
    found = estimate_for(
        wavy(seed)[:length], risk, weights, reservations=Resources(100), limits=Resources(200, 40 * MIB)
    )
    for amounts in (found.reserved, found.firm, *found.quantiles.T):
        assert (0.1 - 1e-9 <= amounts[0] <= 0.2 + 1e-9, amounts[1] <= 40 * MIB + 1e-3) == (True, True)
        assert np.isfinite(amounts).all()


def test_less_risk_sets_more_aside_and_none_keeps_to_the_chart():
    found = [estimate_for(wavy(0), risk, radar={"cpu": 4}).reserved[0] for risk in (0.3, RISK, 0)]
    assert found[0] < found[1] < found[2] == 2


def bursty():
    """Idle, or for about a twentieth of the time at half a core."""
    quantiles = np.outer([0.5, 0, 0, 0, 0], network.QUANTILES > 0.95)
    return Forecast(quantiles[:, -1], quantiles @ CHANCES, quantiles, (quantiles @ CHANCES)[:, None, None])


def test_the_pool_is_exceeded_no_more_often_than_the_risk_and_is_far_below_the_sum_of_peaks():
    level = Pool(BOX, RISK, dict.fromkeys(range(30), bursty())).reserved[0]
    totals = np.random.default_rng(0).choice(bursty().quantiles[0], (20_000, 30), p=CHANCES).sum(axis=1)
    assert ((totals > level).mean() <= RISK, level < 15 / 4) == (True, True)


def test_replicas_are_taken_to_peak_together_and_declared_amounts_add_up_exactly():
    assert sum(islice(Pool(BOX, RISK, {}).margins("web", bursty()), 6))[0] == pytest.approx(3)
    np.testing.assert_allclose(Pool(BOX, RISK, dict.fromkeys(range(4), exactly(BOX / 4))).reserved, BOX)


def test_a_model_file_comes_back_and_a_damaged_one_is_named(tmp_path):
    path = tmp_path / "model.npz"
    write_model(path, StartingModel.untrained())
    np.testing.assert_equal(read_model(path).weights, network.untrained())
    whole = path.read_bytes()
    for content in (whole[:1000], whole[:3000] + b"flipped" + whole[3007:], b"", b"time,cpu"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"model.npz is damaged"):
            read_model(path)


def test_a_model_of_the_first_release_opens_and_predicts_from_the_inputs_that_it_had(tmp_path):
    old = network.untrained() | {"weights0": network.untrained()["weights0"][:-2]}
    np.savez(tmp_path / "old.npz", format=np.array(1), **old)
    found = read_model(tmp_path / "old.npz")
    features = training.examples_from(
        training.UsageHistory(wavy(0), PLAIN), 9, np.random.default_rng(0)
    ).features
    np.testing.assert_allclose(
        network.outputs_for(found.weights, features), network.outputs_for(old, features[:, :-2]), atol=1e-5
    )
    np.testing.assert_equal(found.support, shipped_model().support)


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([0.005, RISK, 0.05]))
def test_the_pooled_level_is_the_quantile_of_the_sum(seed, count, risk):
    rng = np.random.default_rng(seed)
    loads = np.sort(rng.lognormal(0, 1, (count, 1, 11)), axis=-1) * BOX[:, None] / (8 + 2 * count)
    work = {n: Forecast(0 * BOX, 0 * BOX, each, np.zeros((5, 1, 1))) for n, each in enumerate(loads)}
    totals = sum(rng.choice(each[0], 20_000, p=CHANCES) for each in loads)
    level, step = Pool(BOX, risk, work).independent[0], BOX[0] / 40
    assert (totals > level + step).mean() <= 1.3 * risk <= 2 * (
        totals > level - step
    ).mean() or level > 1.5 * BOX[0]


def test_a_chart_that_the_model_has_seldom_met_is_nearly_taken_at_its_word():
    def high(support):
        model = StartingModel(shipped_model().weights, np.full_like(shipped_model().support, support))
        case = Evidence(Chart.of(Service("web", radar={"cpu": 3.5})))
        return Forecaster(model, BOX, RISK).forecast([case])[0].quantiles[0, index_of(0.85)]

    assert (high(1000) < 0.2, high(1)) == (True, pytest.approx(1))


def test_no_model_makes_a_service_smaller_than_it_has_been():
    blind = {name: 0 * array for name, array in network.untrained().items()}
    blind["bias2"][:22] = -40
    assert estimate_for(wavy(0), weights=blind).quantiles[0, index_of(0.98)] >= np.quantile(
        wavy(0)[:, 0], 0.97
    )


def test_a_few_quiet_hours_do_not_teach_that_the_week_is_quiet():
    def week_by_chart(starting):
        chart = Chart.of(Service("web", radar={"memory": 3}))
        histories, weights = (
            [training.UsageHistory(wavy(n, 4 * HOUR), chart) for n in range(5)],
            shipped_model().weights,
        )
        for seed in range(3):
            weights, _ = training.outcome(
                training.train_locally(training.training_input(weights, {}, starting, histories, seed))
            )
        return network.predict(weights, nothing_known(), chart)[1, network.LATER, index_of(0.96)]

    assert week_by_chart(shipped_model()) > 700 * MIB
    assert week_by_chart(StartingModel.untrained()) < 200 * MIB  # With nothing to stand in for the rest.


@pytest.mark.parametrize("risk", [0.005, RISK, 0.05])
@pytest.mark.parametrize("error", [1, 1.5])
def test_calibration_brings_a_poor_estimate_within_the_risk(risk, error):
    loads = np.random.default_rng(0).lognormal(np.log(0.3), 0.2, (3 * WEEK, 5))
    loads[:, 1:] = 0
    state, estimate = Calibration(), np.quantile(loads, 1 - risk, axis=0) / error
    for load in loads:
        state = state.after(load, estimate, load > 1, risk)
    assert (state.exceeded <= risk, state.short, state.scale[0] < 1.15 * error) == (True, 0, True)


def test_a_whole_week_needs_nothing_to_stand_in_for_the_rest():
    histories, model = [training.UsageHistory(wavy(0, WEEK), PLAIN)], shipped_model()
    work = training.training_input(model.weights, {}, model, histories, seed=0)
    weights, held_back = training.outcome(training.train_locally(work))
    assert network.loss(weights, held_back) < 0.8 * network.loss(model.weights, held_back)
