"""The subject: a real agent, used through the Python client."""

import contextlib
import json
import multiprocessing
import os
import shutil
from collections.abc import Iterator
from multiprocessing.managers import BaseManager
from pathlib import Path

from benchmarks import differential_files as files
from benchmarks.differential_hosts import POLL_S, Facts, Slot, Stack
from benchmarks.differential_steps import Docker, Down, Prune, Reboot, Restart, Scale, Step, Up
from fogorch.client import Client, Receipt, UnreachableError
from tests.support import hosts
from tests.support.fleet import PATIENCE_S, Fleet, eventually, fleet

# Other work on the machine must not keep the agent from taking its own.
_FLAGS = ("--taint-at", "100", "--full-at", "100", "--train-below", "0")
_SHOWN = {"running": "running", "unhealthy": "running", "checking": "checking", "stopped": "stopped"}


class _Workstation(BaseManager):
    """The client gets a process of its own, since gRPC's threads stay on the network where they began."""


_Workstation.register("connect", Client.connect, exposed=[name for name in dir(Client) if name[0] != "_"])


def _log_in(network: Path, environment: dict[str, str]) -> None:
    hosts.join(network)
    os.environ.update(environment)


@contextlib.contextmanager
def agent() -> Iterator[tuple[Fleet, Client]]:
    with fleet(1, *_FLAGS) as cluster:
        workstation = _Workstation(ctx=multiprocessing.get_context("spawn"))
        workstation.start(_log_in, (cluster.site.network, cluster.env))
        with workstation:
            yield cluster, workstation.connect()


class FogorchStack(Stack):
    def __init__(self, cluster: Fleet, client: Client, name: str) -> None:
        super().__init__(cluster.site, name)
        self._cluster = cluster
        self._client = client

    def slot_of(self, labels: dict[str, str]) -> Slot:
        return Slot(labels["fogorch.service"], int(labels["fogorch.replica"]))

    def apply(self, step: Step, patience_s: float) -> None:
        match step:
            case Up():
                receipt = self._deploy(step)
                if not step.file.has_unhealthy_service:
                    self._client.wait(receipt, timeout_s=patience_s)
            case Down(volumes):
                self._client.wait(self._client.remove(self.name, volumes=volumes), timeout_s=patience_s)
            case Scale(service, replicas):
                self._client.scale(self.name, {service: replicas})
            case Restart(services):
                self._client.restart(self.name, services)
            case Reboot(only_engine=False):
                process = self._cluster.agents[self.host.name]
                process.terminate()
                process.wait(PATIENCE_S)
                self.disturb(step)
                self._cluster.start_agent(self.host)
                eventually(self._answers, "the agent", POLL_S)
            case Reboot() | Docker() | Prune():
                self.disturb(step)

    def facts(self, since: float) -> Facts:
        facts: Facts = {}
        for task in self._client.tasks():
            slot = Slot(task.service, task.replica)
            if not task.current or task.state in ("stopping", "unknown"):
                facts[slot, "leftover task"] = f"{task.state}: {task.detail}"
            elif task.state in _SHOWN:
                facts[slot, "ps"] = _SHOWN[task.state]
        if outcome := self._client.history(self.name)[-1].outcome:
            facts["stack", "update"] = outcome
        return facts | super().facts(since)

    def report(self) -> list[str]:
        return [f"{t.service}/{t.replica} {t.state} {t.detail}" for t in self._client.tasks()]

    def start_afresh(self, step: Up, patience_s: float) -> bool:
        """Deploys, and accepts each loss of data that `ps` reports. Returns whether there was any."""
        accepted: set[tuple[str, int]] = set()

        def has_started() -> bool:
            tasks = self._client.tasks()
            for task in tasks:
                if " is missing on " in task.detail and (task.group, task.replica) not in accepted:
                    accepted.add((task.group, task.replica))
                    self._client.move(
                        self.name, task.service, replica=task.replica, to=task.node, allow_empty=True
                    )
            return bool(tasks) and all(
                t.current and t.state in ("running", "unhealthy", "done") for t in tasks
            )

        self._deploy(step)
        eventually(has_started, "the stack to start afresh", POLL_S, patience_s)
        return bool(accepted)

    def _deploy(self, step: Up) -> Receipt:
        file, document = step.file, step.file.document(self.name, self.root)
        pace = {
            "monitor": "100ms",
            "failure_action": "continue" if file.has_unhealthy_service else "rollback",
        }
        for entry in document["services"].values():
            entry.setdefault("deploy", {})["update_config"] = pace
        (self.project / "compose.yaml").write_text(json.dumps(document))
        self.build(file)
        for source in (files.RELATIVE, files.READ_ONLY):
            shutil.rmtree(self.project / source, ignore_errors=True)
            self.check_out(source, file.checkout)
        return self._client.deploy(self.project, allow_empty=step.allow_empty)

    def _answers(self) -> bool:
        with contextlib.suppress(UnreachableError):
            return bool(self._client.nodes())
        return False
