"""The benchmark's shortcuts give what the detector does, and a machine has no say in its own tuning."""

import numpy as np

from benchmarks._tuning import MARGINS, POWERS, Current, alarms_by_tuning
from benchmarks.anomalies import choose
from node_agent.detect.anomalies.default import TUNING, DefaultDetector, Tuning
from sim.replay.anomalies import AlarmCounts, replay


def test_the_shipped_tuning_is_a_candidate_and_scores_as_the_detector_does():
    rows = np.random.default_rng(0).standard_t(2, (900, 3))
    rows[700:, 0] += np.linspace(0, 500, 200)
    alarms = replay(DefaultDetector(300), rows)[1]
    assert 0 < alarms.mean() < 0.5
    assert np.array_equal(dict(alarms_by_tuning(Current(300), rows))[TUNING], alarms)


def test_neither_the_machine_that_is_left_out_nor_nab_has_a_part_in_the_choice():
    def machine(quiet_from, likes, events):
        return {
            Tuning(powers, margin): AlarmCounts(
                events, events * (powers == likes), 9 * (margin < quiet_from), 86400, 86400, 0
            )
            for powers in POWERS
            for margin in MARGINS
        }

    machines = {"a": machine(1.2, POWERS[1], 1), "b": machine(1.4, POWERS[2], 5)}
    counts = {"smd5": machines, "smd38": machines, "nab": {"c": machine(1.8, POWERS[3], 50)}}
    assert (choose(counts), choose(counts, "b")) == (Tuning(POWERS[2], 1.4), Tuning(POWERS[1], 1.2))
