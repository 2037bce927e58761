"""Measured through a real controller: the four scenarios of the MUSKETEER hackathon, with the default rule.

Ten participants train a small CNN for 20 rounds of one epoch. Nobody but them has any data. The test images
only judge the last round's result, and choose nothing.
"""

import argparse
import gzip
import json
import statistics
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks._platform import Platform, platform
from fogorch.client import Round, TorchParticipant

SCENARIOS = {
    "clean": [],
    "noisy": ["noisy"] * 2,
    "noisy_and_flipping": ["noisy"] * 2 + ["flipping"] * 2,
    "maximising": ["maximising"] * 4,
}
PARTICIPANTS, BATCH, HELD_OUT, NOISE, UNEVENNESS = 10, 32, 200, 0.05, 0.5


def read(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=at)
        for name, at in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images.reshape(-1, 1, 28, 28)) / 255, torch.tensor(labels).long()


def network() -> nn.Module:
    features = (nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2, 2), nn.ReLU(), nn.Flatten())
    return nn.Sequential(*features, nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))


def optimizer(parameters) -> torch.optim.Optimizer:
    """Clipped, so that one who climbs the loss sends finite numbers, and is not refused outright."""
    parameters = list(parameters)
    sgd = torch.optim.SGD(parameters, lr=0.05, momentum=0.9, foreach=True)
    sgd.register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(parameters, 1, foreach=True), None)[1])
    return sgd


class Shuffled:
    def __init__(self, images: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator) -> None:
        self._images, self._labels, self._rng = images, labels, rng

    def __iter__(self):
        order = torch.tensor(self._rng.permutation(len(self._labels)))
        return ((self._images[rows], self._labels[rows]) for rows in order.split(BATCH))


class Site(TorchParticipant):
    def __init__(self, kind: str, images: torch.Tensor, labels: torch.Tensor, seed: int) -> None:
        self._kind, self._rng = kind, np.random.default_rng(seed)
        labels, sign = 9 - labels if kind == "flipping" else labels, -1 if kind == "maximising" else 1
        super().__init__(
            network(),
            lambda outputs, targets: sign * nn.functional.cross_entropy(outputs, targets),
            Shuffled(images[HELD_OUT:], labels[HELD_OUT:], self._rng),
            [(images[:HELD_OUT], labels[:HELD_OUT])],
            optimizer=optimizer,
        )

    def fit(self, weights, current):
        trained, samples = super().fit(weights, current)
        if self._kind == "noisy":
            trained = {name: a + self._rng.normal(0, NOISE, a.shape) for name, a in trained.items()}
        return trained, samples


def shares(labels: torch.Tensor, split: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Uneven ones divide each digit by a draw from a Dirichlet distribution."""
    if split == "even":
        return np.array_split(rng.permutation(len(labels)), PARTICIPANTS)
    chances = rng.dirichlet([UNEVENNESS] * PARTICIPANTS, 10).cumsum(axis=1)
    owners = (rng.random((len(labels), 1)) > chances[labels.numpy()]).sum(axis=1)
    return [rng.permutation(np.flatnonzero(owners == owner)) for owner in range(PARTICIPANTS)]


def play(place: Platform, train, test, split: str, scenario: str, options) -> dict:
    torch.manual_seed(options.seed)
    rng, name = np.random.default_rng(options.seed), f"{split}-{scenario}"
    kinds = [*SCENARIOS[scenario], *["honest"] * PARTICIPANTS][:PARTICIPANTS]
    sites = {
        f"site{n}": Site(kinds[n], *(part[rows] for part in train), seed=options.seed * PARTICIPANTS + n)
        for n, rows in enumerate(shares(train[1], split, rng))
    }
    judge = TorchParticipant(network(), nn.functional.cross_entropy, test=[test])
    rounds = place.train(name, judge.weights(), sites, rounds=options.rounds, quorum=PARTICIPANTS)
    results = (place.owner.registry.weights(f"{name}:{report.version}") for report in rounds[-5:])
    accuracies = [judge.evaluate(weights, Round())[1]["accuracy"] for weights in results]
    members = place.owner.federations.show(name).members
    honest = [member for member, kind in zip(members, kinds, strict=True) if kind == "honest"]
    saboteurs = [member for member in members if member not in honest]
    found = {
        "accuracy": accuracies[-1],
        "mean_of_last_five": round(statistics.mean(accuracies), 4),
        "lowest_honest_score": round(min(member.score for member in honest), 3),
        "highest_saboteur_score": max((round(member.score, 3) for member in saboteurs), default=None),
        "honest_updates_left_out": sum(member.left_out for member in honest),
        "saboteurs_updates_let_in": sum(member.updates - member.left_out for member in saboteurs),
    }
    print(name, found, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/learning/mnist"))
    parser.add_argument("--splits", nargs="+", choices=["even", "uneven"], default=["even", "uneven"])
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, figures = parser.parse_args(), {"simulated": False}
    torch.set_num_threads(1)
    train, test = read(options.data, "train"), read(options.data, "t10k")
    with platform() as place:
        for split in options.splits:
            table = figures if split == "even" else figures.setdefault(split, {})
            for scenario in options.scenarios:
                for figure, value in play(place, train, test, split, scenario, options).items():
                    table.setdefault(figure, {})[scenario] = value
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
