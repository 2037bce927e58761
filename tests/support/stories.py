"""A simulated zone that tests can tell short stories about. Safety is checked throughout."""

import contextlib
from dataclasses import replace

from node_agent.settings import LAN
from sim import recovery
from sim.safety import Safety
from sim.stacks import MIB, compose_of, group_of_one
from sim.zone import SMALL_BOX, Zone


class StoryZone(Zone):
    def deploy(self, stack, *groups, via="", **shape):
        """Without groups, the stack has one service, `app`, of the given shape."""
        return self.client(via).deploy(compose_of(stack, *groups or [group_of_one("app", **shape)]))

    def settle(self):
        return recovery.settle(self)

    def running(self, stack):
        """(replica, node) for each running container, according to the engines."""
        return sorted(
            (key.replica, name)
            for name, machine in self.machines.items()
            for key, container in machine.engine.containers.items()
            if key.stack == stack and container.running
        )

    def launches(self, service):
        """Those of the running containers, by replica."""
        found = ((m.engine, key) for m in self.machines.values() for key in m.engine.containers)
        running = (
            e.launches[key] for e, key in found if key.service == service and e.containers[key].running
        )
        return sorted(running, key=lambda launch: launch.key)

    def nodes_of(self, service):
        engines = ((name, machine.engine) for name, machine in self.machines.items())
        return [
            n for n, e in engines for key, c in e.containers.items() if key.service == service and c.running
        ]

    def running_slots(self, stack):
        return [replica for replica, _ in self.running(stack)]

    def host_of(self, stack):
        ((_, node),) = self.running(stack)
        return node

    def other_than(self, *nodes):
        return [name for name in self.machines if name not in nodes]

    def starts(self):
        return sum(machine.engine.starts.total() for machine in self.machines.values())

    def waiting(self, stack):
        return [task.detail for task in self.client().tasks(stack) if task.state == "waiting"]

    def taints(self, node):
        return next(
            [str(taint) for taint in info.taints] for info in self.client().nodes() if info.name == node
        )

    def events(self, kind):
        return [event for event in self.client().events().events if event.kind == kind]

    def event_kinds(self):
        return [event.kind for event in self.client().events().events]


@contextlib.contextmanager
def story_zone(names="abcde", *, memory_mib=4096, labels=None, timing=LAN, seed=0, checked=True, **settings):
    with contextlib.closing(StoryZone(seed, timing, encoded=True)) as zone:
        for name in names:
            machine = zone.add(
                name, replace(SMALL_BOX, memory_bytes=memory_mib * MIB), (labels or {}).get(name)
            )
            machine.settings = replace(machine.settings, **settings)
        if checked:
            Safety(zone)
        zone.start()
        zone.settle()
        zone.run_for(2)
        yield zone
