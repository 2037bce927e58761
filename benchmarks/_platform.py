"""A real signer and a real controller on loopback, with users who each have their own key."""

import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from fogorch.cli.demo.cluster import LocalCluster
from fogorch.client import Client, RoundReport


class Platform:
    def __init__(self, cluster: LocalCluster, owner: Client) -> None:
        self.cluster, self.owner = cluster, owner
        self.controller = psutil.Process(cluster._agents["cloud"].pid)

    def key_of(self, user: str) -> Path:
        if not (path := self.cluster.folder / f"{user}.toml").exists():
            self.owner.add_user(user, "participant", path)
        return path

    def train(self, name, first, participants: Mapping, aggregator=None, **terms) -> list[RoundReport]:
        """Each participant gets a thread and a connection. One with an `attach` method is handed that."""
        self.owner.federations.create(name, invited=tuple(participants), **terms)
        with ExitStack() as clients, ThreadPoolExecutor(len(participants) + 1) as threads:
            running = []
            for user, participant in participants.items():
                client = clients.enter_context(self.cluster.connect(self.key_of(user)))
                if hasattr(participant, "attach"):
                    participant.attach(client._connection)
                client.federations.join(name)
                running.append(threads.submit(client.federations.participate, name, participant))
            if aggregator:
                client = clients.enter_context(
                    self.cluster.connect(self.cluster.folder / "signer/admin.toml")
                )
                running.append(threads.submit(client.federations.aggregate, name, aggregator))
            try:
                self.owner.federations.start(name, first)
                rounds = list(self.owner.federations.watch(name))
            finally:
                self.owner.federations.cancel(name)
        for each in running:
            each.result()
        return rounds


@contextmanager
def platform() -> Iterator[Platform]:
    cluster = LocalCluster(Path(tempfile.mkdtemp(prefix="fogorch-bench-")))
    try:
        with cluster.found("signer", "--detector", "off") as owner:
            cluster.start_controller("cloud", "--join", owner.token(controller=True))
            cluster.await_that("the controller", lambda: owner.estimator().releases is not None)
            yield Platform(cluster, owner)
    finally:
        cluster.remove()
