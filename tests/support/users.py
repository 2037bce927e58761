"""Someone with a home folder, who types `fogorch` commands."""

import json
import os
import subprocess

from tests.support.fleet import FOGORCH


class User:
    def __init__(self, home, config=None):
        self.home = home
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("FOGORCH_")}
        self.env |= {"XDG_STATE_HOME": str(home), "XDG_CONFIG_HOME": str(home), "TMPDIR": str(home)}
        if config:
            self.env["FOGORCH_CONFIG"] = str(config)

    def run(self, *words, status=0):
        done = subprocess.run(
            [*FOGORCH, *words], env=self.env, cwd=self.home, capture_output=True, text=True, timeout=200
        )
        assert status in (None, done.returncode), done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def ask(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def error(self, *words, status):
        (line,) = self.run(*words, status=status).stderr.splitlines()
        return line

    def write(self, name, text):
        (self.home / name).write_text(text)
        return name

    def states(self):
        return {node["name"]: node["state"] for node in self.ask("nodes")}
