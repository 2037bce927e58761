"""Replayed: the detectors on recordings of real servers, whose anomalies their publishers labelled."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np

from benchmarks import _traces
from node_agent.detect.anomalies.default import HISTORY_S, DefaultDetector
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
        return Verdicts(scores, scores > 3, scores > 3, deviations)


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


def judge(name, path, detector):
    rows, labels = load(name, path)
    step_s, judged = SETS[name][2], ~np.isnan(labels)
    return AlarmCounts.of(replay(detector(step_s), rows)[1][judged], labels[judged] == 1, step_s)


def main() -> None:
    parser = _traces.options(__doc__)
    parser.add_argument("--without-isotree", action="store_true", help="even if it is installed")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    if options.without_isotree:
        sys.modules["isotree"] = None
    figures = {"simulated": False, "forest": "isotree" if find_spec("isotree") else "scikit-learn"}
    with ProcessPoolExecutor() as pool:
        for name in options.sets:
            folder = SETS[name][0]
            paths = sorted((options.data / "traces" / folder).rglob("*.csv*"))
            if not paths:
                sys.exit(
                    f"there are no traces in {options.data / 'traces' / folder}; name their place with --data"
                )
            for detector in (DefaultDetector, PaperDetector, ThreeSigma):
                runs = [pool.submit(judge, name, path, detector) for path in paths]
                counts = sum((run.result() for run in runs), AlarmCounts())
                results = figures.setdefault(name, {"machines": len(paths), "events": counts.events})
                results[detector.name] = {
                    "recall": round(counts.recall, 3),
                    "false_alarms_per_day": round(counts.false_alarms_per_day, 2),
                    "share_in_alarm": round(counts.share_in_alarm, 4),
                }
                print(name, detector.name, results[detector.name], flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
