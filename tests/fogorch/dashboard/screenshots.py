"""Takes a picture of each view, on a simulated fleet: `python -m tests.fogorch.dashboard.screenshots DIR`."""

import contextlib
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

from controller.estimator.rounds import Policy
from fogorch.spec.resources import Resources
from node_agent.settings import Monitoring
from sim.stacks import MIB
from sim.world import SMALL_BOX, World
from tests.fogorch.dashboard.browser import chromium, meanwhile, serving
from tests.support.files import compose_file

GIB = 2**30
ZONES = {  # Tier, nodes and cores.
    "harbour": ("edge", 10, 4),
    "market": ("edge", 8, 4),
    "airport": ("edge", 12, 4),
    "warehouse": ("edge", 6, 2),
    "north": ("fog", 4, 8),
    "south": ("fog", 3, 8),
    "region": ("cloud", 4, 16),
}
SERVICES = {  # Stack, zone, replicas, radar, and the cores and MiB that it really uses.
    "detector": (
        "cameras",
        "harbour",
        12,
        "cpu: 3.5, memory: 3, disk: 3, net_in: 4.5, net_out: 3.5",
        0.55,
        420,
    ),
    "tracker": ("cameras", "harbour", 6, "cpu: 2, memory: 2", 0.2, 160),
    "till": ("checkout", "market", 11, "cpu: 3, memory: 2.5", 0.6, 380),
    "boards": ("flights", "airport", 20, "cpu: 3, memory: 2", 0.5, 260),
    "scanner": ("freight", "warehouse", 7, "cpu: 2.5, memory: 2", 0.3, 150),
    "broker": ("telemetry", "north", 6, "cpu: 3.5, memory: 3", 1.4, 900),
    "tiles": ("maps", "south", 5, "cpu: 3.5, memory: 3", 1.1, 1100),
    "reports": ("analytics", "region", 6, "cpu: 4, memory: 4", 2.2, 3000),
}
PASTED = """name: gates
services:
  reader:
    image: registry.example/plate-reader:2.1
    deploy: {replicas: 3}
    environment:
      CAMERA: rtsp://10.1.2.7/gate
    x-fogorch:
      radar: {cpu: 3, memory: 2.5, net_in: 4}
  barrier:
    image: registry.example/barrier:1.0
    ports: ["8080:80"]
"""


class City(World):
    def __init__(self, folder):
        super().__init__(seed=3)
        self.settings = replace(self.settings, monitoring=Monitoring(sample_s=5, step_s=5, learn_rows=60))
        self.leaks_since = math.inf
        self._noise = Random(0)
        self._folder = folder
        for zone, (tier, count, cores) in ZONES.items():
            box = replace(SMALL_BOX, cpu_millis=1000 * cores, memory_bytes=cores * GIB)
            for number in range(1, count + 1):
                machine = self.add(f"{zone}-{number}", box, {"tier": tier, "rack": f"r{number % 3}"}, zone)
                machine.meter.load = Resources(int(self._noise.uniform(10, 260) * cores), 200 * MIB, 5 * GIB)
                machine.meter.behaviour = self._usage

    def live(self):
        """Rounds go by, a container leaks, a node runs hot, one is cordoned and one dies."""
        self.start()
        self.run_for(20)
        for stack in dict.fromkeys(stack for stack, *_ in SERVICES.values()):
            self.client().wait(self.client().deploy(self._compose(stack)))
        self.run_for(640)
        self.add_controller("control", Policy(every_s=50, deadline_s=20))
        self.run_for(160)
        self.leaks_since = self.now
        self.machines["market-3"].meter.load = Resources(2100, 200 * MIB, 5 * GIB)
        self.machines["airport-9"].meter.load = Resources(400, 3300 * MIB, 5 * GIB)
        self.client().cordon("warehouse-5")
        self.run_for(100)
        self.machines["airport-4"].power_off()
        self.run_for(20)

    def _compose(self, stack):
        text = "services:" + "".join(
            f"""
  {name}:
    image: registry.example/{name}:1.4
    deploy: {{replicas: {replicas}, placement: {{constraints: [node.zone == {zone}]}}}}
    x-fogorch: {{radar: {{{radar}}}}}"""
            for name, (owner, zone, replicas, radar, *_) in SERVICES.items()
            if owner == stack
        )
        return compose_file(self._folder, text, stack)

    def _usage(self, subject):
        *_, cores, mib = SERVICES[subject.service]
        usual = {"cpu": cores, "memory": mib * MIB, "disk": 300 * MIB, "net_in": 6e5, "net_out": 9e4}
        usage = {metric: each * self._noise.gauss(1, 0.03) for metric, each in usual.items()}
        usage["net_in"] *= self._noise.lognormvariate(0, 0.4)
        if subject[1:3] == ("detector", 3):
            usage["memory"] += 6 * MIB * max(0, self.now - self.leaks_since)
        return usage


def take_pictures(dashboard, browser, folder):
    page = browser.new_page(viewport={"width": 1440, "height": 1040}, color_scheme="dark", locale="en-GB")
    page.goto(dashboard.url)
    leak = next(e for e in meanwhile(dashboard, lambda c: c.events("cameras")).events if e.anomaly)
    views = {
        "fleet": "fleet",
        "node": "fleet?node=market-3",
        "stacks": "stacks?stack=cameras&group=tracker&replica=4",
        "anomalies": f"anomalies?node={leak.node}&number={leak.number}",
        "learning": "learning",
        "deploy": "deploy",
    }
    for name, place in views.items():
        page.goto(f"{dashboard.origin}/#{place}")
        if name == "deploy":
            page.get_by_label("Compose text").fill(PASTED)
            page.get_by_role("button", name="reader").click()
            page.get_by_role("slider", name="Net out").press("PageUp")
            page.get_by_role("button", name="Preview").click()
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            page.locator(f"[data-theme={theme}]").wait_for()
            page.locator("main:not(:has-text('Asking the cluster'))").wait_for()
            page.screenshot(path=folder / f"{name}-{theme}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(City(Path(scratch))) as city:
        city.live()
        with serving(city.client) as served, chromium() as opened:
            take_pictures(served, opened, Path(sys.argv[1]))
