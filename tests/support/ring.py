"""Three real switches in a ring, with a cluster on them.

The camera is at s1, the machine `near` at s2, and the node `far` and a printer at s3. The camera answers ARP
and nothing else, so only the graph can tell how far away it is.
"""

import json
import subprocess

from sdn.folder import DataFolder
from tests.support.fleet import FOGORCH, Fleet, eventually

DELAYS_MS = {("s1", "s2"): 12, ("s1", "s3"): 30, ("s2", "s3"): 31}
SWITCHES = ("s1", "s2", "s3")


class Ring(Fleet):
    """`far` is the rack itself, so `fogorch sdn` and the user reach it even while nothing forwards."""

    def __init__(self, rack):
        for name in SWITCHES:
            rack.add_switch(name)
        for ends, delay_ms in DELAYS_MS.items():
            rack.add_cable(*ends, delay_ms)
        rack.attach(rack, "s3")
        self.rack, self.sdn, self._spent = rack, None, 0
        self.camera = rack.add_machine("camera", 7, "s1")
        self.camera.run(["ip", "route", "flush", "dev", "eth0"], check=True)
        self.near = rack.add_machine("near", 2, "s2")
        self.printer = rack.add_machine("printer", 9, "s3")
        rack.hosts = [rack, self.near]
        super().__init__(rack, ("--runtime", "process", "--cpus", "2", "--memory", "1G", "--taint-at", "100"))
        self.start_agent(rack, "--init", "--name", "far")
        self.token = eventually(lambda: self.run("token", "--sdn", check=False).stdout.strip(), "an agent")

    def start_sdn(self, *flags):
        folder = DataFolder(self.rack.home / "sdn")
        self._spent = folder.read().spent if folder.is_enrolled else 0
        argv = [*FOGORCH, "sdn", "--data-dir", folder.path, "--join", self.token, *flags]
        is_first, log = not folder.is_enrolled, self.rack.home / "sdn.log"
        with log.open("ab") as output:
            self.sdn = self.rack.popen([*argv, "--scan", "10.77.0.0/28"], stdout=output, stderr=output)
        if is_first:
            eventually(lambda: "switches that dial" in log.read_text(), "the application to listen")
            self.rack.dial(*SWITCHES)

    def stop_sdn(self, how):
        sdn, self.sdn = self.sdn, None
        sdn.send_signal(how)
        return sdn.wait(60)

    def await_graph(self, cables):
        """One from this run of the application, with just these cables and every machine.

        It asks the node that hears last.
        """
        node = self.near if self.near.name in self.agents else self.rack

        def found():
            for graph in self.ask("topology", "--via", f"{node.ip}:7400")["graphs"]:
                is_whole = set(delays(graph)) == set(cables) and len(graph["hosts"]) == 4
                if is_whole and graph["number"] > self._spent:
                    return graph
            return None

        return eventually(found, f"a graph with {list(cables)}")

    def place(self, stack, near):
        service = {"command": "sleep 600", "x-fogorch": {"near": near.ip}}
        self.deploy(stack, json.dumps({"services": {"app": service}}), "--wait")
        (task,) = self.ask("ps", stack)
        return task["node"]

    def flows(self):
        return {switch: self.rack.flows(switch) for switch in SWITCHES}


def delays(graph):
    by_ends = {tuple(sorted((link["one"], link["other"]))): link["delay_ms"] for link in graph["links"]}
    return {ends: ms for ends, ms in by_ends.items() if set(ends) <= set(SWITCHES)}


def reaches(one, other):
    argv = ["busybox", "ping", "-c", "1", "-W", "1", other.ip]
    return one.run(argv, stdout=subprocess.DEVNULL).returncode == 0
