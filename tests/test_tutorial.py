"""The tutorial's commands, typed into one shell, print what the tutorial shows."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fogorch.cli.demo.cluster import free_port
from tests.support.fleet import PATIENCE_S

pytestmark = pytest.mark.live

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
ONLY_LOOKS = re.compile(r"fogorch (nodes|ps|logs|why)\b")
"""A reader repeats these until the cluster has caught up, and so does the test."""
UNSTABLE = {
    r"(?m)^ +[\d.]+ s  .*": "",  # Progress.
    r"(?m)^bash: .* Killed .*": "",  # The shell says this at whichever command follows the kill.
    r"stored on \d nodes?": "stored",  # A slow node gets its copy later.
    r"\d\.\d{3}\b": "SCORE",
    r"(\?|[\d.]+( \w*B)?) / ([\d.]+( \w*B)? / )": r"USED / \3",
}


def stable(output):
    for pattern, mask in UNSTABLE.items():
        output = re.sub(pattern, mask, output)
    return [line.split() for line in output.splitlines() if line.strip()]


def steps(text):
    """Each command with the output that is shown for it. A block of YAML is a step that saves it."""
    for kind, block in re.findall(r"```(console|yaml)\n(.*?)```", text, flags=re.DOTALL):
        if kind == "yaml":
            yield f"cat >compose.yaml <<'EOF'\n{block}EOF", ""
        else:
            yield from (step.split("\n", 1) for step in re.split(r"(?m)^\$ ", block)[1:])


def started_in(folder):
    """Services leave the shell's family of processes, but not its folder."""
    found = psutil.process_iter(["cwd"])
    return [process for process in found if (process.info["cwd"] or "").startswith(f"{folder}/")]


@pytest.fixture
def shell(tmp_path):
    """Gives a function that types a command, and returns its exit status and its output."""
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FOGORCH_", "XDG_"))}
    env |= {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash"], cwd=home, env=env, text=True, **pipes) as bash:

        def type_in(command):
            output = tmp_path / "output"
            print(f"{{ {command}\n}} </dev/null >'{output}' 2>&1; echo $?", file=bash.stdin, flush=True)
            return int(bash.stdout.readline()), output.read_text()

        try:
            yield type_in
        finally:
            while processes := started_in(tmp_path):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def test_the_tutorial_prints_what_it_shows_and_leaves_nothing_running(shell, tmp_path):
    text = PAGE.read_text()
    for address in set(re.findall(r"127\.0\.0\.1:\d+", text)):
        text = text.replace(address, f"127.0.0.1:{free_port()}")
    for command, shown in steps(text):
        deadline = time.monotonic() + (PATIENCE_S if ONLY_LOOKS.match(command) else 0)
        status, output = shell(command)
        while (status or stable(output) != stable(shown)) and time.monotonic() < deadline:
            time.sleep(1)
            status, output = shell(command)
        print(f"$ {command}\n{output}", end="")
        assert (status, stable(output)) == (0, stable(shown)), command
    assert [process.name() for process in started_in(tmp_path)] == ["bash"]
