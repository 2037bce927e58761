"""A simulated zone that tests can tell short stories about. Safety is checked throughout."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from fogorch.rpc import calls
from fogorch.rpc.messages import JoinRequest
from fogorch.security.config import Config
from fogorch.security.identity import to_point
from fogorch.security.tokens import Token
from node_agent.membership.enrolment import Enrolment
from node_agent.settings import LAN
from node_agent.transport.interface import Peer
from sim import recovery
from sim.keys import seeded_key
from sim.machine import Machine
from sim.safety import Safety
from sim.stacks import MIB, compose_of, group_of_one
from sim.world import SMALL_BOX, World


class Unchecked(Safety):
    """For a story that waives a promise. It still knows what `settle` is to wait for."""

    def report(self, violation):
        pass


class StoryZone(World):
    def deploy(self, stack, *groups, via="", **shape):
        """Without groups, the stack has one service, `app`, of the given shape."""
        return self.client(via).deploy(compose_of(stack, *groups or [group_of_one("app", **shape)]))

    def add_user(self, name, role="provider", **terms):
        """Returns its credentials, for `client(user=...)`."""
        with tempfile.TemporaryDirectory() as folder:
            self.client().add_user(name, role, Path(folder, "key.toml"), **terms)
            self.run_for(1)
            return Config.read(Path(folder, "key.toml")).credentials

    def join(self, name, token, join_endpoint="a", labels=None):
        """Enrols a machine as `fogorch agent --join` would, and starts it."""
        key, secret = seeded_key(self.rng), Token.from_text(token).secret
        request = JoinRequest(secret, to_point(key.public_key()), name, False, "", labels or {})
        reply = self.loop.run(
            self.network.call(None, Peer(join_endpoint, f"{join_endpoint}:7400"), calls.JOIN, request, 9)
        )
        credentials = self.trust.credentials_for(key, reply.certificate)
        enrolment = Enrolment(credentials, reply.first_contacts, join_endpoints=reply.join_endpoints)
        settings = replace(self.settings, address=f"{name}:7400")
        self.machines[name] = Machine(settings, enrolment, SMALL_BOX, self.trust, self.network, self.rng)
        self.start(name)

    def as_node(self, node, target, call, argument):
        """As a thief with that node's key."""
        return self.loop.run(self.machines[node].agent.peers.call(target, call, argument))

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
        (Safety if checked else Unchecked)(zone)
        zone.start()
        zone.settle()
        zone.run_for(2)
        yield zone
