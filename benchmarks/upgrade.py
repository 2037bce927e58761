"""Measured on real Docker engines: a fleet of release 0.1.0 upgrades one node at a time.

The old release is installed from this repository's history. Two zones of two hosts run stacks with secrets,
files, data and a lease, beside a controller with a model. Afterwards the old release's backup is restored on
a new host. It exits with 1 if any check fails.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from tests.support import hosts
from tests.support.fleet import FOGORCH, IDLE, Fleet, containers_of, eventually
from tests.support.serving import scaler

RELEASE = "bb0d751"
ROOT = Path(__file__).parents[1]
ZONES = ("north", "north", "south", "south")
SERVICE = f"image: {hosts.IMAGE}, command: {IDLE}"
STACKS = {
    "shop": f"""
services:
  web: {{{SERVICE}, secrets: [key], environment: {{MODE: open}}, volumes: ["./site:/site:ro"],
        deploy: {{replicas: 2}}}}
  db: {{{SERVICE}, volumes: ["data:/data"], deploy: {{replicas: 1}}}}
volumes: {{data: {{}}}}
secrets: {{key: {{file: ./key.txt}}}}
""",
    "sensors": f"services: {{app: {{{SERVICE}, secrets: [key], deploy: {{mode: global}}}}}}\n"
    "secrets: {key: {file: ./key.txt}}",
    "valve": f"services: {{app: {{{SERVICE}, x-fogorch: {{on_loss: fence}}}}}}",
}
NEEDS_THIS_RELEASE = f"services: {{app: {{{SERVICE}, restart: unless-stopped, deploy: {{mode: global}}}}}}"
SHOWN = "cat /run/secrets/key /site/index.html; echo $MODE"
EXPECTED = "correct horse\nhello\nopen\n"


def install(commit: str, folder: Path) -> tuple[str, ...]:
    """Returns the command. Only the libraries are shared with this environment."""
    (source := folder / "source").mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    venv.create(folder / "env", symlinks=True)
    python = str(folder / "env/bin/python")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", source]
    subprocess.run(pip, check=True, env=without_checkout(os.environ))
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return (python, "-P", "-m", "fogorch")


def without_checkout(env) -> dict[str, str]:
    return {name: value for name, value in env.items() if name != "PYTHONPATH"}


class MixedFleet(Fleet):
    def __init__(self, site: hosts.Lan, old: tuple[str, ...]) -> None:
        super().__init__(site, ("--taint-at", "100"))
        self.old, self.client = old, old
        self.env |= {"FOGORCH_PASSPHRASE": "a long passphrase"}

    def launch(self, machine, name: str, program: tuple[str, ...], *words) -> None:
        """Stops the daemon of that name first, as `systemctl restart` would."""
        if running := self.agents.get(name):
            running.terminate()
            running.wait()
        with (self.site.home / f"{name}.log").open("ab") as log:
            self.agents[name] = machine.popen([*program, *words], stdout=log, stderr=log, **self._as(program))

    def agent(self, host: hosts.Host, program: tuple[str, ...], *flags) -> None:
        own = ("--data-dir", host.home / "agent", "--listen", f"{host.ip}:7400", *self.flags)
        self.launch(host, host.name, program, "agent", *own, *flags)

    def controller(self, program: tuple[str, ...], *flags) -> None:
        own = ("--data-dir", self.site.home / "cloud", "--listen", f"{self.site.ip}:7500")
        self.launch(self.site, "controller", program, "controller", *own, *flags)
        eventually(lambda: not self.run("models", "list", check=False).returncode, "the controller")

    def run(self, *words, check=True):
        options = {"capture_output": True, "text": True, "timeout": 180, **self._as(self.client)}
        done = self.site.run([*self.client, *words], **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def containers(self) -> set[tuple[str, str]]:
        found = (each for host in self.hosts for each in host.docker.containers.list(ignore_removed=True))
        return {(each.id, each.attrs["State"]["StartedAt"]) for each in found}

    def shown(self) -> set[str]:
        """What each copy of the web service reads of its secret, its file and its environment."""
        found = (
            (host, c) for host in self.hosts for c in containers_of(host, "shop") if "web" in c["Names"][0]
        )
        return {
            h.docker.containers.get(c["Id"]).exec_run(["sh", "-c", SHOWN]).output.decode() for h, c in found
        }

    def tracebacks(self) -> int:
        return sum(log.read_text().count("Traceback") for log in self.site.home.glob("*.log"))

    def _as(self, program: tuple[str, ...]) -> dict:
        return {"cwd": self.site.home, "env": without_checkout(self.env) if program == self.old else self.env}


def fill(fleet: MixedFleet) -> None:
    (first, *others), home = fleet.hosts, fleet.site.home
    fleet.agent(first, fleet.old, "--init", "--zone", ZONES[0])
    token = eventually(lambda: fleet.run("token", check=False).stdout.strip(), "the first agent")
    for host, zone in zip(others, ZONES[1:], strict=True):
        fleet.agent(host, fleet.old, "--join", token, "--zone", zone)
        eventually(lambda: host.name in fleet.run("nodes").stdout, host.name)  # noqa: B023
    fleet.await_everyone()
    fleet.controller(fleet.old, "--join", fleet.run("token", "--controller").stdout.strip())
    (home / "site").mkdir()
    (home / "site/index.html").write_text("hello\n")
    (home / "key.txt").write_text("correct horse\n")
    (home / "scaler.onnx").write_bytes(scaler())
    for stack, text in STACKS.items():
        fleet.deploy(stack, text, "--no-pin", "--zone", ZONES[0], "--wait")
    eventually(lambda: fleet.running("sensors").total() == len(ZONES), "the global service")
    fleet.run("user", "add", "acme", "--role", "provider")
    fleet.run("models", "push", "scaler", "scaler.onnx")
    fleet.run("backup", "fleet.backup")


def upgrade(fleet: MixedFleet, settle_s: float) -> dict[str, object]:
    before, refusals = fleet.containers(), []
    fleet.client = FOGORCH
    for number, host in enumerate(fleet.hosts, 1):
        fleet.agent(host, FOGORCH)
        fleet.await_everyone()
        time.sleep(settle_s)
        if left := [other.name for other in fleet.hosts[number:]]:
            via = ("--via", f"{fleet.hosts[0].ip}:7400", "--zone", ZONES[0], "--no-pin")
            error = fleet.deploy("later", NEEDS_THIS_RELEASE, *via, check=False).stderr
            refusals.append(all(name in error for name in left))
    fleet.controller(FOGORCH)
    fleet.run("models", "pull", "scaler", "pulled.onnx")
    tasks = fleet.ask("ps")
    return {
        "containers": len(before),
        "containers_restarted": len(before ^ fleet.containers()),
        "all_shown_running": [task["state"] for task in tasks] == ["running"] * len(before),
        "refusals_name_old_nodes": all(refusals),
        "model_kept": (fleet.site.home / "pulled.onnx").read_bytes() == scaler(),
        "users_kept": {user["name"] for user in fleet.ask("users")} == {"admin", "acme"},
    }


def use(fleet: MixedFleet) -> dict[str, object]:
    """Old stacks heal, new ones deploy, and an old node that joins late runs none of those."""
    for host in fleet.hosts:
        for each in (each for each in containers_of(host, "shop") if "web" in each["Names"][0]):
            host.docker.api.remove_container(each["Id"], force=True)
    eventually(lambda: fleet.running("shop").total() == 3, "the web service to return")
    heals = fleet.shown() == {EXPECTED}
    *others, last = fleet.hosts
    fleet.run("node", "rm", last.name, "--force")
    fleet.agents.pop(last.name).wait(120)
    fleet.deploy("later", NEEDS_THIS_RELEASE, "--no-pin", "--zone", ZONES[0], "--wait")
    eventually(lambda: fleet.running("later").total() == len(others), "the new stack")
    late = (
        "--data-dir",
        last.home / "late",
        "--listen",
        f"{last.ip}:7400",
        "--name",
        "late",
        "--zone",
        ZONES[-1],
    )
    fleet.launch(last, "late", fleet.old, "agent", *late, "--join", fleet.run("token").stdout.strip())
    eventually(lambda: "late needs a later release" in fleet.run("events").stdout, "the old node to be named")
    time.sleep(10)
    return {"old_secrets_open": heals, "late_old_node_runs_nothing_new": not containers_of(last, "later")}


def restore(old: tuple[str, ...], backup: bytes) -> dict[str, object]:
    with hosts.lan(1) as site:
        fleet, file = MixedFleet(site, old), site.home / "fleet.backup"
        fleet.client = FOGORCH
        file.write_bytes(backup)
        fleet.agent(site.hosts[0], FOGORCH, "--restore", file, "--zone", ZONES[0], "--name", "rescue")
        eventually(lambda: not fleet.run("nodes", check=False).returncode, "the new first node")
        for name in (node["name"] for node in fleet.ask("nodes") if node["name"] != "rescue"):
            fleet.run("node", "rm", name, "--force")
        fleet.run("restore", file, check=False)  # The other zone is gone, which it reports.
        eventually(lambda: fleet.running("shop")["web", 1], "the restored stack")
        return {"backup_restores": fleet.shown() == {EXPECTED}, "tracebacks_in_restore": fleet.tracebacks()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="commit", default=RELEASE)
    parser.add_argument("--settle", type=float, default=10, help="seconds to wait after each node")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as scratch:
        old = install(options.commit, Path(scratch))
        with hosts.lan(len(ZONES)) as site:
            fleet = MixedFleet(site, old)
            try:
                fill(fleet)
                print(figures := upgrade(fleet, options.settle), file=sys.stderr)
                figures |= use(fleet) | {"tracebacks": fleet.tracebacks()}
            except AssertionError:
                for log in sorted(site.home.glob("*.log")):
                    print(log.name, *log.read_text().splitlines()[-15:], sep="\n", file=sys.stderr)
                raise
            backup = (site.home / "fleet.backup").read_bytes()
        figures |= restore(old, backup)
    print(json.dumps({"simulated": False, "from": options.commit, **figures}))
    counts = [figures[name] for name in figures if "restarted" in name or "tracebacks" in name]
    sys.exit(any(counts) or any(value is False for value in figures.values()))


if __name__ == "__main__":
    main()
