import contextlib
import csv
import json
import re
import signal
import subprocess
import sys

import pytest

from fogorch.cli.demo.cluster import free_port
from sim.run.sweep import Point, interval_of
from sim.scenario.reader import read_scenario
from tests.support.fleet import FOGORCH, eventually
from tests.support.users import User


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_seed_gives_the_same_history_in_any_process(user, write):
    path = write(
        "sdn: true\nlinks: {loss: 2%}\nfaults: [{at: 5s, for: 20s, crash: 2}, {at: 9s, isolate: edge-1-1}]"
    )

    def summary(hash_seed, seed):
        user.env["PYTHONHASHSEED"] = hash_seed
        found = user.ask("sim", "run", path, "--seed", seed, "--deployments", "30")
        return {key: value for key, value in found.items() if key not in ("wall_s", "peak_memory_bytes")}

    first = summary("1", "7")
    assert first == summary("2", "7")
    assert first["history_digest"] != summary("1", "8")["history_digest"]


def test_a_topology_alone_is_enough(user):
    found = user.ask("sim", "run", "--topology", "topozoo/Geant2012", "--nodes", "60", "--duration", "1m")
    assert (found["nodes"], found["zones"], found["placed"], found["simulated_s"]) == (60, 3, 30, 60)
    assert {"agents use wan timing", "anomaly detection is off"} < set(found["notes"])
    assert found["wall_s"] > 0


def test_the_result_files_agree_and_the_report_is_self_contained_and_escaped(user, write, tmp_path):
    path = write("about: <script>alert(1)</script>\nfaults: [{at: 20s, crash: box-1}]")
    assert "deployments placed" in user.run("sim", "run", path, "--out", "out", "--report", "r.html").stdout
    summary, page = json.loads((tmp_path / "out/result.json").read_text()), (tmp_path / "r.html").read_text()
    figures = {row["scheduler"]: row for row in rows(tmp_path / "out/figures.csv")}
    assert float(figures["central"]["cpu_used"]) == summary["schedulers"]["central"]["cpu_used"]
    assert len(rows(tmp_path / "out/deployments.csv")) == 6 * 8
    assert len(rows(tmp_path / "out/timeline.csv")) == 6 * 120
    assert summary["history_digest"] in page
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|src=|https?:|url\(|\bnan\b", page)
    for title in ("Map", "Placement delay", "CPU utilisation", "Overload", "Recovery", "Traffic", "Learning"):
        assert f"<h2>{title}</h2>" in page


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run", "or give --topology"),
        ("run cty", "did you mean 'city'?"),
        ("run city --nodes 9000000", "would take about"),
        ("run city --report nowhere/r.html", "cannot write"),
        ("sweep city --out o --vary faults.1.crash=1,nowhere", "no node, zone"),
        ("sweep city --out o --vary agent.risk", "needs a key and a value"),
        ("sweep city --out o --vary agent.risk=1%,lots", "a percentage such as 5%"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(user, words, cause):
    assert cause in user.error("sim", *words.split(), status=2)


def test_confidence_intervals_follow_students_t_distribution():
    interval = interval_of([1, 2, 3])
    assert (interval.mean, interval.low, interval.high) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert interval_of([5]).low is None


@contextlib.contextmanager
def dask(user, *words):
    argv = [sys.executable, "-m", "dask", *words, "--host", "127.0.0.1", "--no-dashboard"]
    with subprocess.Popen(argv, env=user.env, cwd="/", stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_sweep_on_a_real_cluster_is_interrupted_and_resumed_on_local_processes(user, write, tmp_path):
    port, runs = free_port(), tmp_path / "out" / "runs"
    address = f"tcp://127.0.0.1:{port}"
    (tmp_path / "mine.py").write_text("def estimate(service, history, usual):\n    return {'cpu': 2}\n")
    sweep = ["sim", "sweep", write(), "--out", "out", "--seeds", "4", "--vary", "deployments=4,20"]
    sweep += ["--plugin", "mine.py", "--compare", "central"]
    worker = ("worker", address, "--nthreads", "1", "--no-nanny")
    with (
        dask(user, "scheduler", "--port", str(port), "--dashboard-address", "127.0.0.1:0"),
        dask(user, *worker),
        dask(user, *worker),
        subprocess.Popen([*FOGORCH, *sweep, "--cluster", address], env=user.env, cwd=tmp_path) as first,
    ):
        try:
            eventually(lambda: len(list(runs.glob("*"))) >= 3, "three runs", every_s=0.01)
        finally:
            first.send_signal(signal.SIGINT)
    broken, *kept = sorted(runs.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    broken.write_text('{"form')
    written = [path.stat().st_mtime_ns for path in kept]

    done = user.run(*sweep, "--json")
    assert f"{len(kept)} of 8 runs are in out already" in done.stderr
    assert [path.stat().st_mtime_ns for path in kept] == written
    few, many = json.loads(done.stdout)
    assert (few["values"], few["schedulers"]["fogorch"]["placed"]["mean"]) == ({"deployments": "4"}, 4)
    assert (
        many["schedulers"]["fogorch"]["placed"]["mean"],
        many["schedulers"]["central"]["placed"]["mean"],
    ) == (12, 20)
    delay = many["schedulers"]["fogorch"]["delay_median_s"]
    assert delay["low"] < delay["mean"] < delay["high"]
    assert len({row["history_digest"] for row in rows(tmp_path / "out/runs.csv")}) == 8
    assert "agents use the plug-in mine.py" in few["notes"]
    printed = user.run(*sweep).stdout
    assert "±" in printed
    assert "note: agents use lan timing" in printed


def test_kept_runs_outlive_a_comment_and_a_move_but_not_a_change_in_a_file_that_compose_reads(
    write, tmp_path
):
    def digest(path):
        return Point({}, read_scenario(path), None).digest()

    path = write("faults: [{at: 1s, crash: 1}]")
    text = path.read_text().replace("cpus: 1}", 'cpus: "${CORES:-1}"}')
    path.write_text(text)
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/other.yaml").write_text(f"# A comment\nabout: More words\n{text}")
    first = digest(path)
    assert digest(tmp_path / "moved/other.yaml") == first
    (tmp_path / ".env").write_text("CORES=2\n")
    assert digest(path) != first


def test_a_plug_in_that_fails_in_a_sweep_is_called_by_its_own_name(user, write, tmp_path):
    (tmp_path / "mine.py").write_text("def score(site, group):\n    return 1 / 0\n")
    words = ["--out", "out", "--seeds", "1", "--plugin", "mine.py"]
    assert "mine.py:2: score failed" in user.error("sim", "sweep", write(), *words, status=2)


def test_an_idle_fleets_files_have_headers_and_its_report_can_go_beside_them(user, write, tmp_path):
    user.run("sim", "run", write(), "--deployments", "0", "--out", "new", "--report", "new/idle.html")
    assert (tmp_path / "new/deployments.csv").read_text().startswith("scheduler,stack,workload,")
    assert (tmp_path / "new/idle.html").exists()
