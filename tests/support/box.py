"""A virtual machine with systemd, and its operator's workstation, in a network namespace of their own.

The script that FOGORCH_TEST_BOX names runs the machine. It is emulated, so its clock may run slow.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.fleet import FOGORCH, eventually

SCRIPT = Path(os.environ.get("FOGORCH_TEST_BOX") or Path(__file__).parents[3] / "shared/testbox")
IP = "10.0.2.15"


class Box:
    def __init__(self, home, anchor_pid):
        self.home = home
        self.env = os.environ | {"FOGORCH_CONFIG": str(home / "admin.toml"), "XDG_STATE_HOME": str(home)}
        self._folder = home / "box"
        self._enter = ("nsenter", f"--target={anchor_pid}", "--net", "--")

    def boot(self, how):
        """`up`, `reboot`, or `reset`, which cuts the power."""
        try:
            self._call(SCRIPT, how, self._folder)
        except AssertionError as error:
            # The script can start QEMU while the one that it has killed still holds its lock.
            if how != "reset" or "Cannot lock pid file" not in str(error):
                raise
            time.sleep(2)
            self._call(SCRIPT, how, self._folder)
        forward = ("-O", "forward", "-L", f"{IP}:7400:{IP}:7400")
        self._call("ssh", "-F", "none", "-S", self._folder / "ssh", *forward, "root@127.0.0.1")

    def down(self):
        self._call(SCRIPT, "down", self._folder, check=False)

    def put(self, source, target):
        self._call(SCRIPT, "put", self._folder, source, target)

    def sh(self, script, check=True):
        """Runs it on the box as root, and returns its output."""
        return self._call(SCRIPT, "run", self._folder, f"set -e; {script}", check=check).strip()

    def fogorch(self, *words, check=True):
        """On the workstation."""
        return self._call(*FOGORCH, *words, check=check)

    def ask(self, *words):
        return json.loads(self.fogorch(*words, "--json"))

    def wait_for(self, condition, what, patience_s=240):
        """The patience is by the box's clock."""

        def is_done():
            found = condition()
            assert found or self._uptime_s() < deadline, f"waited {patience_s} s for {what}"
            return found

        deadline = self._uptime_s() + patience_s
        return eventually(is_done, what, every_s=2, patience_s=float("inf"))

    def _uptime_s(self):
        return float(self.sh("cat /proc/uptime").split()[0])

    def _call(self, *argv, check=True):
        # Into files, since ssh leaves a process behind that would hold a pipe open.
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
            status = subprocess.run([*self._enter, *argv], env=self.env, **streams).returncode
            output.seek(0)
            errors.seek(0)
            assert not (check and status), f"{argv[-1]}\n{output.read()[-2000:]}{errors.read()}"
            return output.read()


@contextlib.contextmanager
def booted():
    assert SCRIPT.exists(), f"there is no {SCRIPT}; name the script in FOGORCH_TEST_BOX"
    network = f"ip link set lo up; ip address add {IP}/32 dev lo; echo; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(prefix="box", dir="/tmp") as home,  # Short enough for a socket.
        subprocess.Popen(["unshare", "--net", "sh", "-ec", network], **pipes) as anchor,
    ):
        assert anchor.stdout.readline(), "the box needs root, and the right to make namespaces"
        box = Box(Path(home), anchor.pid)
        try:
            box.boot("up")
            yield box
        finally:
            box.down()
