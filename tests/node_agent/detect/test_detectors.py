from itertools import pairwise

import numpy as np
import pytest

from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.detect.anomalies.forest import Forest
from node_agent.detect.anomalies.paper import PaperDetector
from sim.replay.anomalies import episodes, replay

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DAY = 1440


def server(days, seed=0):
    """Four noisy metrics, of which two follow the time of day."""
    wave = np.sin(np.arange(days * DAY) * 2 * np.pi / DAY)[:, None]
    return (
        [50, 900, 10, 30] + wave * [10, 0, 0, 6] + np.random.default_rng(seed).normal(0, 1, (days * DAY, 4))
    )


def alarms_in(rows):
    return episodes(replay(DefaultDetector(60), rows)[1], 60)


def fitted_on(history):
    detector = DefaultDetector(60)
    detector.adopt(detector.fit(detector.training_input(history, np.zeros(4))))
    return detector


def test_a_steady_server_raises_no_alarm_after_its_first_day():
    assert [episode for episode in alarms_in(server(6)) if episode.start > DAY] == []


def test_a_spike_raises_an_alarm_at_once_which_holds_for_ten_minutes():
    rows = server(3)
    rows[4000, 2] += 15
    assert alarms_in(rows)[-1] == slice(4000, 4011)


def test_a_leak_that_is_too_slow_to_jump_is_caught_within_the_day():
    rows = server(9)
    rows[8 * DAY :, 1] += np.linspace(0, 100, DAY)
    assert any(episode.start > 8 * DAY for episode in alarms_in(rows))


def test_a_lasting_change_is_not_in_alarm_for_long():
    rows = server(5)
    rows[3 * DAY + 10 :, 2] += 30
    found = [episode for episode in alarms_in(rows) if episode.start > DAY]
    assert found[0].start == 3 * DAY + 10
    assert sum(episode.stop - episode.start for episode in found) < 360


def test_gaps_and_constant_or_missing_metrics_raise_no_alarm():
    rows = np.column_stack([server(4), np.zeros(4 * DAY), np.full(4 * DAY, 7), np.full(4 * DAY, np.nan)])
    rows[2000:2600] = np.nan
    rows[3000:3400, 1] = np.nan
    rows[4000:4200:2, 0] = np.nan
    assert [episode for episode in alarms_in(rows) if episode.start > DAY] == []


@pytest.mark.parametrize("make", [DefaultDetector, PaperDetector])
@pytest.mark.parametrize("value", [0, 5, np.nan, 1e100])
def test_a_recording_with_nothing_in_it_raises_no_alarm(make, value):
    scores, alarms = replay(make(60), np.full((1500, 2), value, float))
    assert (np.isfinite(scores).all(), alarms.any()) == (True, False)


@pytest.mark.parametrize("make", [DefaultDetector, PaperDetector])
def test_a_score_depends_only_on_the_past(make):
    rows = server(2)
    other_future = np.vstack([rows[:1700], 3 * rows[1700:]])
    one, other = (replay(make(60), each)[0] for each in (rows, other_future))
    assert one[1000:1700].all()
    assert (np.array_equal(one[:1700], other[:1700]), one[1700] == other[1700]) == (True, False)


@pytest.mark.parametrize("make", [DefaultDetector, PaperDetector])
def test_scoring_row_by_row_gives_the_same_as_scoring_all_at_once(make):
    history, rows = np.split(server(2), [2500])
    rows[50:60, 1] = np.nan
    rows[100:, 2] += np.linspace(10, 300, len(rows) - 100)
    model = make.fit(make(60).training_input(history, np.zeros(4)))

    def verdicts(edges):
        detector = make(60)
        detector.adopt(model)
        parts = [detector.observe(rows[start:end]) for start, end in pairwise(edges)]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    for single, batch in zip(verdicts(range(len(rows) + 1)), verdicts([0, len(rows)]), strict=True):
        assert batch.any()
        np.testing.assert_allclose(single, batch)


def test_the_papers_threshold_is_the_upper_whisker_of_its_last_1000_points():
    from matplotlib.cbook import boxplot_stats

    history = server(1)
    model = PaperDetector.fit(PaperDetector(60).training_input(history, np.zeros(4)))
    points = history[-1000:]
    scores = Forest.from_arrays(model).score((points - points.mean(axis=0)) / points.std(axis=0))
    assert model["whisker"] == pytest.approx(boxplot_stats(scores)[0]["whishi"])


def test_a_restless_metric_is_soon_discounted_and_the_others_are_not():
    history, rows = np.split(server(3), [2 * DAY])
    rows[:, 2] += np.random.default_rng(1).normal(0, 20, DAY)
    rows[800, 1] += 70
    raised = fitted_on(history).observe(rows).raised
    assert (raised[:3].any(), raised[800]) == (True, True)
    assert raised[400:].mean() < 0.01


def test_a_metric_that_sinks_slowly_is_no_leak():
    history, rows = np.split(server(3), [2 * DAY])
    rows[:, 1] -= np.linspace(0, 100, DAY)
    assert not fitted_on(history).observe(rows).raised.any()
