"""Real agents on real hosts, used as an operator would: through the `fogorch` command on the workstation."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter

from node_agent.docker import containers as labels
from tests.support import hosts

FOGORCH = (sys.executable, "-m", "fogorch")
IDLE = """[sh, -c, "trap 'exit 0' TERM; sleep 100000 & wait"]"""
PATIENCE_S = 90


def eventually(condition, what, every_s=0.1, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while True:
        asked_at = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"waited {patience_s} s for {what}"
        took_s = time.monotonic() - asked_at
        # A condition that runs a command would otherwise keep a whole core from the tests beside it.
        time.sleep(min(2, 2 * took_s) if took_s > 0.3 and every_s >= 0.1 else every_s)


def replicated(replicas):
    return f"""
services:
  app:
    image: {hosts.IMAGE}
    command: {IDLE}
    deploy: {{replicas: {replicas}}}
"""


class Fleet:
    def __init__(self, site, flags):
        self.site = site
        self.flags = flags
        self.hosts = site.hosts
        self.agents = {}
        self.config = self.hosts[0].home / "agent" / "admin.toml"
        own = dict.fromkeys(("XDG_STATE_HOME", "DOCKER_CONFIG"), str(site.home))
        self.env = {**os.environ, "FOGORCH_CONFIG": str(self.config), **own}

    def start_agent(self, host, *flags):
        argv = [*FOGORCH, "agent", "--data-dir", host.home / "agent", "--listen", f"{host.ip}:7400"]
        argv += [*self.flags, *flags]
        with (host.home / "agent.log").open("ab") as log:
            self.agents[host.name] = host.popen(argv, stdout=log, stderr=log)

    def start_controller(self):
        token, listen = self.run("token", "--controller").stdout.strip(), f"{self.site.ip}:7500"
        self.popen("controller", "--data-dir", self.site.home / "cloud", "--listen", listen, "--join", token)
        eventually(lambda: not self.run("models", "list", check=False).returncode, "the controller")

    def kill_agent(self, host):
        agent = self.agents.pop(host.name)
        agent.kill()
        agent.wait()

    def run(self, *words, check=True):
        done = self.site.run(
            [*FOGORCH, *words], env=self.env, capture_output=True, text=True, timeout=2 * PATIENCE_S
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def popen(self, *words, **options):
        return self.site.popen([*FOGORCH, *words], env=self.env, **options)

    def ask(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def deploy(self, stack, text, *flags, check=True):
        file = self.site.home / f"{stack}.yaml"
        file.write_text(text)
        return self.run("deploy", file, "--name", stack, *flags, check=check)

    def await_everyone(self):
        def all_alive(host):
            done = self.run("nodes", "--json", "--via", f"{host.ip}:7400", check=False)
            states = [] if done.returncode else [node["state"] for node in json.loads(done.stdout)]
            return states == ["alive"] * len(self.hosts)

        eventually(lambda: all(map(all_alive, self.hosts)), "every agent to see every other")

    def running(self, stack, among=None):
        """Asks the engines themselves. Counts (service, replica)."""
        found = (c["Labels"] for host in among or self.hosts for c in containers_of(host, stack))
        return Counter((label[labels.SERVICE], int(label[labels.REPLICA])) for label in found)

    def await_exactly(self, stack, replicas, among=None):
        wanted = Counter(("app", replica) for replica in range(replicas))
        eventually(lambda: self.running(stack, among) == wanted, f"{replicas} of {stack}, once each")

    def logs(self):
        return "".join((host.home / "agent.log").read_text() for host in self.hosts)


def containers_of(host, stack):
    return host.docker.api.containers(filters={"label": f"{labels.STACK}={stack}", "status": "running"})


@contextlib.contextmanager
def fleet(count, *flags, disk_bytes=0):
    """Every agent gets `flags`."""
    with hosts.lan(count, disk_bytes) as site:
        fleet = Fleet(site, flags)
        first, *others = site.hosts
        fleet.start_agent(first, "--init")
        token = eventually(lambda: fleet.run("token", check=False).stdout.strip(), "the first agent")
        for host in others:
            fleet.start_agent(host, "--join", token)
        fleet.await_everyone()
        try:
            yield fleet
        finally:
            for agent in fleet.agents.values():
                with contextlib.suppress(subprocess.SubprocessError):
                    agent.kill()
                    agent.wait(PATIENCE_S)


def holding(*mib, reserved_mib=0, **fields):
    """A Compose service with a process of each size. The last is its main one."""
    hold = "dd if=/dev/zero of=/tmp/pipe count=1 bs={}M"
    *workers, main = map(hold.format, mib)
    script = " & ".join(
        ["rm -f /tmp/pipe; mkfifo /tmp/pipe; sleep 99999 <>/tmp/pipe", *workers, f"exec {main}"]
    )
    reservation = {"mem_reservation": f"{reserved_mib}M"} if reserved_mib else {}
    return {"image": hosts.IMAGE, "init": True, "command": ["sh", "-c", script], **reservation, **fields}
