import csv
import gzip
import json
import subprocess

import numpy as np
import pytest

from sim.replay.anomalies import AlarmCounts
from tests.support.fleet import FOGORCH


def replay(folder, *words, status=0):
    argv = [*FOGORCH, "replay", "anomalies", *words]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done


def alarms_in(path):
    with path.open() as file:
        return np.array([{"0": False, "1": True}[row["alarm"]] for row in csv.DictReader(file)])


def test_a_spreadsheets_file_gives_the_same_alarms_as_a_clean_one_and_a_plot(tmp_path):
    rows = np.random.default_rng(0).normal(50, 1, (600, 2))
    rows[500, 1] = 90
    clean = "cpu,$memory$\n" + "".join(f"{cpu:.2f},{memory:.2f}\n" for cpu, memory in rows)
    (tmp_path / "clean.csv").write_text(clean)
    (tmp_path / "saved.csv").write_text("Web server;\n" + clean.replace(",", ";").replace(".", ","))
    flags = ("--columns", "cpu,$memory$", "--step", "60")
    done = replay(tmp_path, "clean.csv", *flags, "--out", "one.csv", "--plot", "plot.png", "--json")
    replay(tmp_path, "saved.csv", *flags, "--out", "two.csv")
    assert json.loads(done.stdout) == {"rows": 600, "alarms": 11, "episodes": 1}
    assert np.flatnonzero(alarms_in(tmp_path / "one.csv"))[0] == 500
    assert (tmp_path / "one.csv").read_text() == (tmp_path / "two.csv").read_text()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    paper = replay(tmp_path, "clean.csv", *flags, "--out", "three.csv", "--detector", "paper")
    assert "still learning: it judges only rows after the first 1,000" in paper.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--out", "in.csv"), "must be different files"),
        (("--out", "no/out.csv"), "its folder does not exist"),
        (("--plot", "plot.doc"), "must end in .png"),
        (("--step", "nan"), "--step must be above 0"),
        (("--columns", "cpu,,"), "--columns must name"),
    ],
)
def test_bad_flags_get_one_line_and_overwrite_nothing(tmp_path, flags, cause):
    (tmp_path / "in.csv").write_text("cpu\n1\n")
    done = replay(
        tmp_path, "in.csv", "--columns", "cpu", "--step", "60", "--out", "out.csv", *flags, status=2
    )
    assert cause in done.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("in.csv", "cpu\n1\n")]


def test_on_a_real_server_the_default_catches_events_with_far_fewer_false_alarms(test_data, tmp_path):
    header, *rows = gzip.decompress((test_data / "traces/asd/omi-11.csv.gz").read_bytes()).splitlines()
    trace = tmp_path / "server.csv"
    trace.write_bytes(b"\n".join([header, *rows[-22 * 288 :]]))  # The 15 labelled days, and a week before.
    labels = np.genfromtxt(trace, delimiter=",", skip_header=1, usecols=-1)
    all_counts = []
    for detector in ("default", "paper"):
        columns = ",".join(f"m{number}" for number in range(1, 20))
        replay(
            tmp_path, trace, "--columns", columns, "--step", "300", "--out", "out.csv", "--detector", detector
        )
        all_counts.append(
            AlarmCounts.of(alarms_in(tmp_path / "out.csv")[labels >= 0], labels[labels >= 0] == 1, 300)
        )
    default, paper = all_counts
    assert default.recall > 0.5
    assert default.false_alarms < paper.false_alarms / 2


def test_events_and_episodes_are_counted_with_no_point_adjustment():
    alarms, events = np.zeros(100, bool), np.zeros(100, bool)
    events[10:20] = events[90:] = True
    alarms[[8, 19, 40, 55, 71]] = True
    assert AlarmCounts.of(alarms, events, 60) == AlarmCounts(2, 1, 2, 6000, 4800, 240)
