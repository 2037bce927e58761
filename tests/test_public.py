"""What users' programs rely on stays."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

from tests.support import surface


def test_nothing_public_goes_away_and_all_that_is_public_is_on_record():
    promised, present = set(surface.PROMISED.read_text().splitlines()), surface.lines()
    assert not sorted(promised - present), "programs that use these would break"
    assert not sorted(present - promised), "if these are to be public for good, run `make surface`"


def test_each_commands_help_has_an_example():
    lacking = [
        " ".join(words)
        for words, command in surface.commands()
        if (not hasattr(command, "list_commands") or command.invoke_without_command)
        and not re.search(f"Example: .*{' '.join(words)}", command.epilog or "")
    ]
    assert not lacking


def test_it_runs_on_the_systems_own_python():
    """That is older than most developers', and dataclasses have changed since."""
    own = shutil.which("python{}.{}".format(*sys.version_info), path="/usr/bin") or sys.executable
    argv = [own, "-m", "fogorch", "sim", "run", "outage", "--duration", "5s", "--json"]
    path = os.pathsep.join([str(surface.PROMISED.parents[1]), sysconfig.get_path("purelib")])
    done = subprocess.run(argv, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:1]) == (0, "{"), done.stderr
