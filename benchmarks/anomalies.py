"""Replayed: the detectors on recordings of real servers, whose anomalies their publishers labelled.

The default detector is judged on each machine with the tuning that does best on all the other machines. NAB
has no part in any choice.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np

from benchmarks import _traces
from benchmarks._tuning import MARGINS, POWERS, Current, FirstRelease, alarms_by_tuning
from node_agent.detect.anomalies.default import HISTORY_S, TUNING, DefaultDetector, Tuning
from node_agent.detect.anomalies.detector import LEARN_S, Detector, Verdicts, describe, deviations_of, rows_in
from node_agent.detect.anomalies.paper import PaperDetector
from sim.replay.anomalies import AlarmCounts, replay
from sim.replay.table import read_columns

SETS = {  # The folder, the metrics and the step.
    "smd5": ("smd", (1, 6, 13, 19, 20), 60),
    "smd38": ("smd", range(1, 39), 60),
    "asd": ("asd", range(1, 20), 300),
    "nab": ("nab", (), 300),
}
NAB_WARM_UP = 0.15
MOST_FALSE_ALARMS_PER_DAY = 1
MOST_SHARE_IN_ALARM = 0.015


class ThreeSigma(Detector):
    """Any metric more than three standard deviations from its mean over the last week."""

    name = "3-sigma"

    def __init__(self, step_s):
        super().__init__(step_s, rows_in(LEARN_S, step_s), rows_in(HISTORY_S, step_s))

    @staticmethod
    def fit(training_input):
        return describe(training_input["history"])

    def observe(self, rows):
        if not self.model:
            return self._unjudged(rows)
        deviations = deviations_of(rows, self.model)
        scores = np.nan_to_num(np.abs(deviations)).max(axis=1)
        return Verdicts(scores, scores > 3, scores > 3, deviations, np.abs(deviations))


def load(name, path):
    """The rows, and for each 1 in an event, 0 outside, or NaN if it is not to be judged."""
    if name != "nab":
        table = read_columns(path, [*(f"m{number}" for number in SETS[name][1]), "label"])
        return table[:, :-1], table[:, -1]
    times = np.loadtxt(path, "datetime64[s]", delimiter=",", skiprows=1, usecols=0)
    windows = json.loads((path.parents[1] / "combined_windows.json").read_text())
    labels = np.zeros(len(times))
    for start, end in next(found for key, found in windows.items() if key.endswith(path.name)):
        labels[(np.datetime64(start) <= times) & (times <= np.datetime64(end))] = 1
    labels[: int(NAB_WARM_UP * len(labels))] = np.nan
    return read_columns(path, ["value"]), labels


def count(alarms, labels, step_s):
    judged = ~np.isnan(labels)
    return AlarmCounts.of(alarms[judged], labels[judged] == 1, step_s)


def judge(name, path, detector):
    (rows, labels), step_s = load(name, path), SETS[name][2]
    return count(replay(detector(step_s), rows)[1], labels, step_s)


def judge_tunings(name, path, detector):
    (rows, labels), step_s = load(name, path), SETS[name][2]
    return {
        tuning: count(found, labels, step_s) for tuning, found in alarms_by_tuning(detector(step_s), rows)
    }


def choose(counts, left_out=None):
    """`counts` has what each tuning did, by set and machine. A machine of SMD is left out of both its sets.

    Each choice of powers gets the lowest margin from which on every set keeps within both limits. The one
    that catches most wins. Events are few, so that is averaged over the margins around its own.
    """
    sets = [
        [tunings for path, tunings in machines.items() if path != left_out]
        for name, machines in counts.items()
        if name != "nab"
    ]

    def candidate(powers):
        tunings = [Tuning(powers, margin) for margin in MARGINS]
        totals = [[sum((each[t] for each in machines), AlarmCounts()) for machines in sets] for t in tunings]
        too_low = [number for number, each in enumerate(totals) if not all(map(is_within_limits, each))]
        best = min(max(too_low, default=-1) + 1, len(tunings) - 1)
        around = totals[max(0, best - 10) : best + 11]
        return np.mean([[total.recall for total in each] for each in around]), tunings[best]

    return max(map(candidate, POWERS))[1]


def is_within_limits(counts):
    is_rare = counts.false_alarms_per_day <= MOST_FALSE_ALARMS_PER_DAY
    return is_rare and counts.share_in_alarm <= MOST_SHARE_IN_ALARM


def each_left_out(counts):
    """For each set, what each machine's own recording gave under the tuning that was chosen without it."""
    chosen = {path: choose(counts, path) for path in {path for each in counts.values() for path in each}}
    return {name: [each[path][chosen[path]] for path in each] for name, each in counts.items()}


def main() -> None:
    parser = _traces.options(__doc__)
    parser.add_argument("--without-isotree", action="store_true", help="even if it is installed")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--jobs", type=int, help="how many processes to use")
    options = parser.parse_args()
    if options.without_isotree:
        sys.modules["isotree"] = None
    folders = {name: options.data / "traces" / SETS[name][0] for name in options.sets}
    paths = {name: sorted(folder.rglob("*.csv*")) for name, folder in folders.items()}
    for name, found in paths.items():
        if not found:
            sys.exit(f"there are no traces in {folders[name]}; name their place with --data")
    figures = {"simulated": False, "forest": "isotree" if find_spec("isotree") else "scikit-learn"}

    def report(label, counts_by_set):
        for name, each in counts_by_set.items():
            counts = sum(each, AlarmCounts())
            results = figures.setdefault(name, {"machines": len(paths[name]), "events": counts.events})
            results[label] = {
                "recall": round(counts.recall, 3),
                "false_alarms_per_day": round(counts.false_alarms_per_day, 2),
                "share_in_alarm": round(counts.share_in_alarm, 4),
            }
            print(name, label, results[label], flush=True)

    with ProcessPoolExecutor(options.jobs) as pool:

        def run(job, detector):
            runs = {name: {p: pool.submit(job, name, p, detector) for p in paths[name]} for name in paths}
            return {name: {p: each.result() for p, each in runs[name].items()} for name in paths}

        if paths.keys() - {"nab"}:
            for label, detector, shipped in (
                ("default", Current, TUNING),
                ("0.1.0", FirstRelease, FirstRelease.TUNING),
            ):
                counts = run(judge_tunings, detector)
                report(f"{label}, each machine left out", each_left_out(counts))
                if detector is FirstRelease:
                    report(
                        label, {name: [t[shipped] for t in each.values()] for name, each in counts.items()}
                    )
                figures[f"{label} tuning"] = {"best on all machines": choose(counts), "shipped": shipped}
        for detector in (DefaultDetector, PaperDetector, ThreeSigma):
            report(detector.name, {name: each.values() for name, each in run(judge, detector).items()})
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
