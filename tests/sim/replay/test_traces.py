import csv
import gzip
import json
import shutil
import subprocess
from datetime import UTC, datetime

import numpy as np
import pytest

from fogorch.errors import InputError
from sim.replay.traces import read_trace, read_traces
from tests.support.fleet import FOGORCH
from tests.support.learners import wavy

START = 1_767_311_400  # Ten minutes before the midnight that ends 1 January 2026.
BITBRAINS = (
    "Timestamp [ms];\tCPU cores;\tCPU capacity provisioned [MHZ];\tCPU usage [MHZ];\tCPU usage [%];\t"
    "Memory capacity provisioned [KB];\tMemory usage [KB];\tNetwork received throughput [KB/s];\t"
    "Network transmitted throughput [KB/s]\n"
)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "vm.csv").write_text(text)
        return read_trace(tmp_path / "vm.csv", "vm")

    return read


def plain(series, cores=2):
    rows = (
        f"{START + 300 * n},{cpu},{memory:.0f},{cores},{2**32}\n"
        for n, (cpu, memory, *_) in enumerate(series)
    )
    return "time,cpu_cores,memory_bytes,requested_cpu_cores,requested_memory_bytes\n" + "".join(rows)


def replay(*words, status=0):
    done = subprocess.run([*FOGORCH, "replay", *map(str, words)], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(
    "spell",
    [
        *(
            lambda t, form=form: datetime.fromtimestamp(t, UTC).strftime(form)
            for form in (
                "%Y-%m-%dT%H:%M:%SZ",
                "%d.%m.%Y %H:%M",
                "%d/%m/%Y %H:%M:%S",
                "%m/%d/%Y %I:%M %p",
                "%d %b %Y %H:%M",
            )
        ),
        lambda t: f"{datetime.fromtimestamp(t + 7200, UTC):%Y-%m-%d %H:%M}+02:00",
        lambda t: f"{datetime.fromtimestamp(t + 7200, UTC):%Y-%m-%d %H:%M} UTC+02:00",
        lambda t: f"{datetime.fromtimestamp(t, UTC):%Y%m%d%H%M%S}",
        lambda t: 1000 * t,
        lambda t: 10**6 * t,
        lambda t: f"{t / 86400 + 25569:.7f}".replace(".", ","),
    ],
)
def test_times_read_the_same_however_they_are_spelt(read, spell):
    times = [START + 300 * n for n in range(4)]
    text = (
        "Load\nTime;CPU_cores;memory_bytes\n"
        + "".join(f"{spell(t)};0,5;100\n" for t in times)
        + "Total;2;400"
    )
    assert read(text).times.tolist() == times


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("01/02/2026 10:00,1,1\n01/02/2026 10:05,1,1", "day or the month first"),
        ("2026-01-02 10:00,1,1\nyesterday,1,1", "vm.csv:3: 'yesterday' is not a time"),
        ("2026-01-02 10:00 EST,1,1", "is not a time like"),
        ("00:05:00,1,1", "is not a time like"),
        ("0,45%,1", "is a share"),
        ('0,"1,450",1', "fraction or thousands"),
        ("0,1,1\n1767311400,1,1", "lines 2 and 3 are more than 400 days apart"),
    ],
)
def test_ambiguous_times_are_refused_with_the_reason(read, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(f"time,cpu_cores,memory_bytes\n{rows}")


def test_a_trace_may_have_gaps_repeats_downtime_and_changes_of_size(read):
    rows = [
        (0, 2, 5000, 1250, 4, 1),
        (299, 2, 5000, 5500, 4, 3),
        (299, 2, 5000, 4500, 4, 1),
        (600, 0, 0, 0, 0, 0),
        (1200, 4, 10000, 0, 8, 2),
    ]
    trace = read(
        BITBRAINS
        + "".join(
            f"{START + t};\t{c};\t{cap};\t{mhz};\t0;\t{m};\t{u};\t1;\t2\n" for t, c, cap, mhz, m, u in rows
        )
    )
    np.testing.assert_equal(
        trace.series[:, :2].T, [[0.5, 2, np.nan, np.nan, 0], [1024, 3072, np.nan, np.nan, 2048]]
    )
    assert trace.chart.levels[:, 0].round(6).tolist() == [4, 4, 4, 4, 4.5]


@pytest.mark.parametrize(("folder", "count"), [("bitbrains/original", 3), ("borg2019", 28)])
def test_published_folders_are_read_as_they_are(test_data, folder, count):
    traces, warnings = read_traces(test_data / "traces" / folder)
    assert (len({trace.name for trace in traces}), warnings) == (count, [])
    assert all(0 < np.nanmean(trace.series[:, 1] / trace.requested[:, 1]) < 1.5 for trace in traces)


def test_materna_has_dates_decimal_commas_and_no_capacity(test_data):
    trace = read_trace(test_data / "traces/materna/01.csv.gz", "01")
    assert (trace.times[0], *trace.series[0, :2], trace.requested[0, 0]) == pytest.approx(
        (1451865600, 0.0502, 122474 * 1024, 2)
    )


def test_a_reservation_is_made_from_earlier_samples_alone(tmp_path):
    (tmp_path / "in").mkdir()
    series, upset = wavy(0), wavy(0)
    upset[400:] *= 9
    (tmp_path / "in/calm.2026.csv").write_text(plain(series))
    (tmp_path / "in/=upset.csv.gz").write_bytes(gzip.compress(plain(upset).encode()))
    report = json.loads(replay("estimates", tmp_path / "in", "--out", tmp_path / "out.csv", "--json"))
    with (tmp_path / "out.csv").open() as file:
        header, *rows = csv.reader(file)
    calm, other = ([row[1:] for row in rows if row[0] == name] for name in ("calm", "'=upset"))
    assert (header, calm[0][0], len(calm)) == (
        ["workload", "time", "cpu_cores", "memory_bytes"],
        str(START),
        len(series),
    )
    assert (calm[:401] == other[:401], int(other[401][2]) >= upset[400, 1] - 1) == (True, True)
    assert report["learned"]["memory"]["slack"] < report["as_requested"]["memory"]["slack"]


def test_packing_by_estimates_beats_packing_by_requests_on_real_machines(test_data, tmp_path):
    for path in sorted((test_data / "traces/bitbrains/rnd-2013-8-14d").iterdir())[::4]:
        shutil.copy(path, tmp_path)
    report = json.loads(replay("packing", tmp_path, "--hosts", 2, "--orders", 8, "--json"))
    assert report["by_request"]["placed"] < report["radar_only"]["placed"] < report["learned"]["placed"]
    assert report["overcommit"]["overloaded_share"] <= 0.01


def test_a_trained_model_can_be_used_and_bad_input_is_explained(tmp_path):
    folder, out, model = tmp_path / "in", tmp_path / "out.csv", tmp_path / "model.npz"
    assert "is not a folder" in replay("estimates", folder, "--out", out, status=2)
    folder.mkdir()
    assert "has no .csv" in replay("packing", folder, status=2)
    (folder / "vm.csv").write_text(plain(wavy(0)[:400]))
    assert "among the traces" in replay("estimates", folder, "--out", folder / "vm.csv", status=2)
    assert "two days" in replay("packing", folder, status=2)
    replay("train", folder, "--out", model)
    starting, trained = (
        json.loads(replay("estimates", folder, "--out", out, "--json", *more))["learned"]["cpu"]["slack"]
        for more in ((), ("--model", model))
    )
    assert trained != starting
