"""A whole federation on this machine: six sites learn to tell three spirals apart, and one of them cheats."""

import contextlib
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fogorch.cli.demo.cluster import LocalCluster
from fogorch.cli.federation import views
from fogorch.cli.output import say
from fogorch.client import FogorchError, Round, SklearnParticipant
from fogorch.client.federated.roles import Fitted
from fogorch.learning.arrays import Arrays, Floats

_SITES = ("ada", "ben", "cy", "dee", "eli", "mallory")
_ROUNDS = 12
_PATIENCE_S = 30


class _Cheat(SklearnParticipant):
    def fit(self, weights: Arrays, current: Round) -> Fitted:
        trained, samples, *_ = super().fit(weights, current)
        return {name: array - 3 * (trained[name] - array) for name, array in weights.items()}, samples


def run() -> None:
    """Run a small federation on this machine, with made-up data, real TLS and one saboteur."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = LocalCluster(Path(tempfile.mkdtemp(prefix="fogorch-demo-")))
    with ThreadPoolExecutor(len(_SITES)) as threads, contextlib.ExitStack() as cleanup:
        cleanup.callback(cluster.remove)
        say("1. Starting a node, which signs certificates, and a controller.")
        owner = cleanup.enter_context(cluster.found("signer", "--detector", "off"))
        cluster.start_controller("cloud", "--join", owner.token(controller=True))
        cluster.await_that("the controller to join", lambda: owner.estimator().releases is not None)

        say(f"2. {', '.join(_SITES)} join, each with its own key and data. The last inverts its updates.")
        say()
        owner.federations.create(
            "spirals", invited=_SITES, rounds=_ROUNDS, quorum=len(_SITES), deadline_s=_PATIENCE_S
        )
        for seed, site in enumerate(_SITES):
            owner.add_user(site, "participant", cluster.folder / f"{site}.toml")
            client = cleanup.enter_context(cluster.connect(cluster.folder / f"{site}.toml"))
            participant = _participant(_Cheat if site == _SITES[-1] else SklearnParticipant, seed)
            threads.submit(client.federations.participate, "spirals", participant, patience_s=0)
        owner.federations.start("spirals")
        for report in owner.federations.watch("spirals"):
            views.print_round(report)

        say()
        say("3. What each has contributed. Only the owner sees this.")
        say()
        members = owner.federations.show("spirals").members
        views.print_members(members)
        best = owner.registry.show("spirals").version()
        accuracy, worst = best.metadata["accuracy"], min(members, key=lambda member: member.score)
        if worst.name != _SITES[-1] or accuracy < 0.9:
            raise FogorchError("the federation has not learned the spirals, or not found out the saboteur")
        say()
        say(f"spirals:{best.number} is in use, and gets {accuracy:.0%} right. All is stopped and removed.")


def _participant(kind: type[SklearnParticipant], seed: int) -> SklearnParticipant:
    from sklearn.neural_network import MLPClassifier

    rng = np.random.default_rng(seed)
    network = MLPClassifier((64, 32), learning_rate_init=0.01, batch_size=32, random_state=seed)
    return kind(network, _spirals(rng, 300), _spirals(rng, 200), classes=(0, 1, 2), epochs=4)


def _spirals(rng: np.random.Generator, count: int) -> tuple[Floats, Any]:
    arms, radii = rng.integers(3, size=count), rng.uniform(0.3, 2, count)
    angles = 2.5 * radii + 2 * np.pi * arms / 3 + rng.normal(0, 0.25, count)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]), arms
