"""The stack `shop`, deployed from a few keys, and what a user would do to it on a node."""

import json

from node_agent.runtime.interface import ContainerKey

HEALTHY = {"healthcheck": {"test": ["CMD", "true"]}}


def file_of(volumes=None, networks=None, **services):
    """JSON is YAML too. A service's image is named after it, unless it says otherwise."""
    services = {name: {"image": f"{name}:1", **keys} for name, keys in services.items()}
    return json.dumps(
        {
            "services": services,
            "volumes": volumes or {"data": None, "other": None},
            "networks": networks or {},
        }
    )


def on(node):
    return {"deploy": {"placement": {"constraints": [f"node.name == {node}"]}}}


def key(service, replica=0):
    return ContainerKey("shop", service, replica)


class Shop:
    def __init__(self, zone, written):
        self.zone, self._written = zone, written

    def file(self, files=None, **services):
        return self._written(file_of(**services), files=files)

    def submit(self, options=None, **services):
        return self.zone.client().deploy(self.file(**services), **options or {})

    def deploy(self, options=None, **services):
        receipt = self.submit(options, **services)
        self.wait(receipt)
        return receipt

    def wait(self, receipt):
        return self.zone.client().wait(receipt, timeout_s=90)

    def engine(self, service):
        """That of its one container."""
        (engine,) = (m.engine for m in self.zone.machines.values() if key(service) in m.engine.containers)
        return engine

    def node(self, service):
        (node,) = self.zone.nodes_of(service)
        return node

    def states(self):
        return {task.service: str(task.state) for task in self.zone.client().tasks("shop")}

    def details(self):
        return " | ".join(task.detail for task in self.zone.client().tasks("shop"))

    def starts(self, service):
        engines = (machine.engine for machine in self.zone.machines.values())
        return sum(count for e in engines for each, count in e.starts.items() if each.service == service)

    def declare(self, image, *paths):
        for machine in self.zone.machines.values():
            machine.engine.declared = {**machine.engine.declared, image: paths}

    def deploy_unseen(self, options=None, **services):
        """No node learns of db's volume before it has pulled the image, as in a stack of release 0.1.0."""
        self.declare("db:1", "/var/db")
        self.set_registry(False)
        receipt = self.deploy(options, **services)
        self.zone.run_for(20)
        self.set_registry(True)
        return receipt

    def set_registry(self, answers):
        for machine in self.zone.machines.values():
            machine.engine.has_registry = answers

    def watch(self):
        """Returns a list that grows by "+service" at each start and "-service" at each end, on any node."""
        running, changes = set(), []

        def look():
            machines = self.zone.machines.items()
            now = {(n, k) for n, m in machines for k, c in m.engine.containers.items() if c.running}
            changes.extend(f"-{each.service}" for _, each in sorted(running - now))
            changes.extend(f"+{each.service}" for _, each in sorted(now - running))
            running.clear()
            running.update(now)

        look()
        changes.clear()
        for machine in self.zone.machines.values():
            machine.engine.on_change.append(look)
        return changes
