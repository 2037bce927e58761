"""Rounds between real agents and controllers on loopback. Each node has a service with a past on its disk."""

import contextlib
import functools
import json
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from controller.folder import DataFolder as ControllerFolder
from fogorch.cli.demo.cluster import LocalCluster, free_port
from fogorch.client import read_compose
from fogorch.codec import wire
from fogorch.learning.arrays import to_bytes
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import DAY, WEEK
from fogorch.learning.estimator.training import UsageHistory, training_input
from fogorch.learning.messages import Update
from fogorch.records.tasks import Slot
from fogorch.security.config import Config
from node_agent.folder import DataFolder
from node_agent.monitor.archive import Archive
from sim.learning import add_history
from tests.support.fleet import eventually
from tests.support.learners import wavy
from tests.support.recording_proxy import RecordingProxy
from tests.support.users import User

SIZES = {"small": 1, "medium": 2, "large": 8}
PASTS = {"small": wavy(0, WEEK), "medium": wavy(1, DAY), "large": wavy(2)}
SAMPLES = np.unique(np.concatenate([past[:, :2].ravel() for past in PASTS.values()]).astype("<f4"))
PACE = ("--round-every", "4s", "--deadline", "60s")


def sleeper(**deploy):
    return {"image": "none", "command": ["sleep", "9999"], "deploy": deploy}


class Site:
    def __init__(self, home, *flags, is_tapped=True):
        (home / "nodes").mkdir()
        self.cluster = LocalCluster(home / "nodes")
        self.user = User(home, self.cluster.folder / "small" / "admin.toml")
        self.proxy = RecordingProxy(functools.cache(self._credentials))
        self._flags = flags
        self._launch = self._behind_tap if is_tapped else lambda start, *words: start(*words)

    def start(self):
        services = {node: sleeper(placement={"constraints": [f"node.name == {node}"]}) for node in SIZES}
        file = self.user.home / self.user.write("fleet.yaml", json.dumps({"services": services}))
        groups, joining = {g.name: g for g in read_compose(file, name="fleet").stack.groups}, ["--init"]
        for node, size in SIZES.items():
            folder = DataFolder(self.cluster.folder / node)
            folder.path.mkdir()
            with contextlib.closing(Archive(folder.samples, 2**26)) as archive:
                add_history(archive, node, Slot("fleet", node, 0), groups[node], PASTS[node])
            share = ("--cpus", str(size), "--memory", f"{size}G", "--detector", "off")
            self._launch(self.cluster.start, node, *joining, *share, *self._flags)
            if "--init" in joining:
                joining = [
                    "--join",
                    eventually(lambda: self.user.run("token", status=None).stdout.strip(), node),
                ]
        self.user.run("deploy", file, "--name", "fleet", "--wait")

    def start_controller(self, name, *flags):
        token = self.user.run("token", "--controller").stdout.strip()
        self._behind_tap(self.cluster.start_controller, name, "--join", token, *PACE, *flags)

    def kill_at_first(self, call, victim=lambda exchange: exchange.caller):
        """Returns a list that will hold the victim's name."""
        killed, lock = [], threading.Lock()

        def on_call(exchange):
            with lock:
                if exchange.call == call and not killed:
                    killed.append(victim(exchange))
                    self.cluster.kill(killed[0])

        self.proxy.on_call = on_call
        return killed

    def await_round(self, number):
        def closed():
            self.cluster.check()
            rounds = (self.user.ask("models")["releases"] or {}).get("rounds", [])
            return next((r for r in rounds if (r["number"], r["phase"]) == (number, "closed")), None)

        return eventually(closed, f"round {number}", every_s=1)

    def _behind_tap(self, start, name, *flags):
        advertised = f"127.0.0.1:{free_port()}"
        start(name, "--advertise", advertised, *flags)
        eventually(lambda: self.cluster.check() or any(f.is_enrolled for f in self._folders(name)), name)
        self.proxy.cover(name, advertised, (self.cluster.addresses | self.cluster.controllers)[name])

    def _folders(self, name):
        return DataFolder(self.cluster.folder / name), ControllerFolder(self.cluster.folder / name)

    def _credentials(self, name):
        if name == "admin":
            return Config.read(self.cluster.folder / "small" / "admin.toml").credentials
        node, controller = self._folders(name)
        return node.read().credentials if node.is_enrolled else controller.credentials


@pytest.fixture
def make_site(tmp_path):
    def make(*flags, **options):
        site = Site(tmp_path, *flags, **options)
        cleanup.callback(site.proxy.close)
        cleanup.callback(site.cluster.remove)
        site.start()
        return site

    with contextlib.ExitStack() as cleanup:
        yield make
        for log in tmp_path.glob("nodes/*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


def samples_in(data):
    """How many of the nodes' samples it holds, as floats of either width at any offset."""
    found = set()
    for width in (4, 8):
        for offset in range(width):
            count = max(0, len(data) - offset) // width
            with np.errstate(all="ignore"):
                floats = np.frombuffer(data[offset:], f"<f{width}", count).astype("<f4")
            found.update(floats[SAMPLES.take(SAMPLES.searchsorted(floats), mode="clip") == floats])
    return len(found)


def test_no_sample_leaves_a_node(make_site):
    site = make_site()
    site.start_controller("cloud")
    assert site.await_round(1)["zones"][0]["nodes"] == 3
    heard = list(site.proxy.heard)
    assert {"Teach", "Contribute", "Judge", "Report", "Vote"} <= {exchange.call for exchange in heard}

    # Among a model's 5,000 weights, a few equal one of 5,000 samples by chance.
    assert max(samples_in(exchange.data) for exchange in heard) < 8
    hour = UsageHistory(PASTS["small"][:12], Chart(*np.zeros((3, 5))))
    assert samples_in(to_bytes(training_input({}, {}, StartingModel.untrained(), [hour], 0))) == 24

    # Nor are they there in another form: a week's update is as long as a day's, and all else is far shorter.
    updates = {e.caller: wire.decode(Update, e.data) for e in heard if e.call == "Contribute" and e.data}
    assert (updates["small"].samples, updates["medium"].samples) == (WEEK, DAY)
    (model_bytes,) = {len(wire.encode(update.model)) for update in updates.values()}
    for exchange in heard:
        assert len(exchange.data) - model_bytes * exchange.data.count(b"weights0") < 8000, exchange.call


def test_a_round_completes_when_its_leader_is_killed_in_it(make_site):
    site = make_site()
    killed = site.kill_at_first("Contribute", victim=lambda exchange: exchange.callee)
    site.start_controller("cloud")
    ended = site.await_round(1)
    assert (killed, ended["zones"][0]["leader"], ended["zones"][0]["nodes"]) == (["large"], "medium", 2)
    assert ended["outcome"].startswith("version 1")


def test_nodes_stay_members_while_they_train_and_every_core_is_busy(make_site):
    site = make_site("--round-every", "4s", is_tapped=False)
    agents = [psutil.Process(agent.pid) for agent in site.cluster._agents.values()]

    def is_training():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any("node_agent.worker" in c.cmdline() for agent in agents for c in agent.children())

    eventually(is_training, "a node to train", every_s=0.02)
    spin = "import time\nend = time.monotonic() + 8\nwhile time.monotonic() < end: pass"
    for hog in [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(3 * psutil.cpu_count())]:
        hog.wait()
    assert "node-lost" not in site.user.run("events").stdout


def test_versions_can_be_pinned_and_without_the_controller_placement_and_zone_learning_go_on(make_site):
    site = make_site("--round-every", "8s")
    user = site.user
    site.start_controller("cloud")
    site.await_round(1)
    assert user.run("models", "pin", "0").stdout.startswith("Version 0 is pinned.")
    eventually(lambda: user.run("models").stdout.count("global 0") == 3, "the pin to spread")
    assert "there is no version 99" in user.error("models", "pin", "99", status=1)
    assert user.ask("models", "rollback", "1") == {"current": 1, "pinned": False}
    eventually(lambda: all(n["global_version"] for n in user.ask("models")["learners"]), "the rollback")

    site.cluster.kill("cloud")
    user.run(
        "deploy", user.write("web.yaml", json.dumps({"services": {"web": sleeper(replicas=3)}})), "--wait"
    )
    assert "no controller could answer" in user.error("models", "pin", status=1)

    def has_learnt_alone():
        rounds = [info["last_round"] for info in user.ask("models")["learners"]]
        return all(last and last["alone"] and last["nodes"] == 3 for last in rounds)

    eventually(has_learnt_alone, "a round of the zone alone", every_s=1)


def test_on_postgresql_one_controller_takes_a_round_over_from_the_other(make_site, postgres):
    site, database = make_site(), postgres.new_database()
    is_ready = threading.Event()
    site.proxy.on_call = lambda exchange: exchange.call == "Attend" and is_ready.wait(60)
    for name in ("cloud-1", "cloud-2"):
        site.start_controller(name, "--database", database)
    eventually(lambda: "listening" in (site.cluster.folder / "cloud-2.log").read_text(), "both controllers")
    killed = site.kill_at_first("Report", victim=lambda exchange: exchange.callee)
    is_ready.set()
    assert site.await_round(1)["outcome"].startswith("version 1")
    assert {*killed, site.user.ask("models")["releases"]["controller"]} == {"cloud-1", "cloud-2"}
