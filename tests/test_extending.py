"""The three changes that the manual shows apply to the source, stay small, and do what it says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/how-it-works/extending.md").read_text()

STORY = """
from node_agent.settings import Responses
from node_agent.monitor.samples import HOST
from fogorch.spec.usage import Anomaly, Handler, Reaction
from tests.support.stories import story_zone

def anomaly_on(zone, node):
    anomaly = Anomaly(node, "", "", "", 0, "cpu", 1.0, {"cpu": 1.0}, {"cpu": 9.0})
    zone.loop.call_soon(zone.machines[node].agent.anomalies.detected.emit, HOST, anomaly)
    zone.run_for(20)
"""
CHANGES = {
    "A new reason to refuse work": (
        "node_agent/scheduler",
        """
with story_zone("a", labels={"a": {"battery": "true"}}) as zone:
    zone.deploy("web")
    zone.run_for(5)
    assert zone.waiting("web") == ["1 node on battery"], zone.waiting("web")
    zone.deploy("probe", everywhere=True)
    zone.run_for(5)
    assert zone.waiting("probe") == ["constraints or taints rule out every node"], zone.waiting("probe")
""",
    ),
    "A new kind of record": (
        "node_agent/detect",
        """
with story_zone("ab") as zone:
    anomaly_on(zone, "a")
    anomaly_on(zone, "a")
    assert zone.machines["b"].agent.records.entries["anomalies/a"].record.count == 2
""",
    ),
    "A new handler for anomalies": (
        "node_agent/handlers",
        """
with story_zone("ab", responses=Responses((Reaction("cpu", (Handler("shed"),)),))) as zone:
    zone.deploy("web")
    zone.run_for(10)
    before = zone.host_of("web")
    anomaly_on(zone, before)
    assert zone.host_of("web") != before
""",
    ),
}


def apply(diff, path):
    """A part with no line to find is added at the end."""
    text = path.read_text() if path.exists() else ""
    for part in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in part.splitlines(True) if line[0] != skip) for skip in "+-")
        assert not old or text.count(old) == 1, f"extending.md expects these lines once in {path}:\n{old}"
        text = text.replace(old, new) if old else text + new
    path.write_text(text)


@pytest.mark.parametrize("title", CHANGES)
def test_a_change_touches_one_folder_and_at_most_two_other_files_and_works(title, tmp_path):
    folder, story = CHANGES[title]
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    diffs = dict(re.findall(r'```diff title="(.+?)"\n(.*?)```', section, flags=re.DOTALL))
    outside = [path for path in diffs if not path.startswith(f"{folder}/")]
    assert len(outside) <= min(2, len(diffs) - 1)

    for package in ("fogorch", "node_agent", "protos"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for path, diff in diffs.items():
        apply(diff, tmp_path / path)
    sources = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("protos/fogorch/v1/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", "protos", "-o", "fogorch/codec/wire.binpb"]
    subprocess.run([*protoc, *sources], cwd=tmp_path, check=True)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    subprocess.run([sys.executable, "-c", STORY + story], cwd=tmp_path, env=environment, check=True)
