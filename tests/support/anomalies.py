"""Containers that misbehave. A row is a second here, and a detector learns from 60."""

from collections import defaultdict
from dataclasses import replace
from random import Random

from fogorch.spec.usage import METRICS, Handler, Reaction
from node_agent.settings import Monitoring, Responses
from sim.stacks import MIB, group_of_one

FAST = Monitoring(sample_s=1, step_s=1, learn_rows=60)
USUAL = dict(zip(METRICS, (0.1, 40 * MIB, 5 * MIB, 0, 20_000, 30_000, 60_000), strict=True))
HOOK = "https://alerts.example/secret"


class Services:
    """Each wobbles around `USUAL`. `trouble[service]` adds to that until its container is started anew."""

    def __init__(self, zone):
        self.zone = zone
        self.trouble = defaultdict(dict)
        self.load = defaultdict(dict)
        self._rng = Random(0)
        for machine in zone.machines.values():
            machine.meter.behaviour = lambda subject, machine=machine: self._usage(machine, subject)

    def upset(self, service, **extra):
        """Each extra is a function of the seconds since now. None makes the metric unknown."""
        for machine in self.zone.machines.values():
            for key, starts in machine.engine.starts.items():
                if key.service == service and key in machine.engine.containers:
                    self.trouble[machine.name, key, starts] |= {
                        m: (self.zone.now, f) for m, f in extra.items()
                    }

    def burden(self, service, **extra):
        """As `upset`, but it follows the service through restarts and moves."""
        self.load[service] |= {metric: (self.zone.now, function) for metric, function in extra.items()}

    def _usage(self, machine, subject):
        usage = {metric: usual * self._rng.gauss(1, 0.02) for metric, usual in USUAL.items()}
        trouble = self.trouble[machine.name, subject[:3], machine.engine.starts[subject[:3]]]
        for metric, (since, extra) in (self.load[subject.service] | trouble).items():
            if extra:
                usage[metric] += extra(self.zone.now - since)
            else:
                del usage[metric]
        return usage


def service(name, webhook="", has_data=False, **on_anomaly):
    group = group_of_one(name, has_data=has_data)
    reactions = tuple(
        Reaction(kind, tuple(map(Handler, words.split()))) for kind, words in on_anomaly.items()
    )
    return replace(group, services=(replace(group.services[0], on_anomaly=reactions, webhook=webhook),))


def learn(make_zone, *groups, nodes="a", monitoring=FAST, for_s=90, **responses):
    zone = make_zone(nodes, monitoring=monitoring, responses=Responses(**responses))
    services = Services(zone)
    zone.deploy("shop", *groups, service("quiet", any="restart"))
    zone.run_for(for_s)
    return zone, services


def anomalies(zone):
    return [(e.anomaly.service, e.anomaly.kind) for e in zone.events("anomaly") if e.anomaly.service]


def detectors(zone):
    return {row.service: row.detector for row in zone.client().usage().rows}


def restarts(zone):
    return {task.service: task.restarts for task in zone.client().tasks("shop")}
