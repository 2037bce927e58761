"""Measured through a real controller: 18 PurpleAir sites learn one calibration, by each method.

Each site trains on its first 70% of days, and the last round's result is tested on the rest. A device's time
is the CPU time of its training, and its bytes are all its messages in both directions, without TLS.
"""

import argparse
import csv
import json
import statistics
import threading
import time
from collections import OrderedDict, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks._platform import Platform, platform
from fogorch.client import Round, TorchParticipant
from fogorch.codec import wire

METHODS = {
    "fedavg": {},
    "fedsgd": {"method": "fedsgd"},
    "split": {"method": "split"},
    "split_forward_only": {"method": "split", "settings": {"forward_only": True}},
}
INPUTS = {"A_B_Avg": (10, 10), "humidity_a": (50, 20), "temp_Celsius": (20, 10)}
"""A fixed middle and spread by which each is scaled, so that no site has to reveal its own."""
OUTPUT_SCALE, WIDTH, BATCH = 10, 16, 32
ONE_AT_A_TIME = threading.Lock()
"""Without it, each thread's time would include its contention for the interpreter."""


def read(path: Path) -> dict[str, np.ndarray]:
    """For each site, its days in order: the inputs, and then the reference."""
    sites = defaultdict(list)
    with path.open() as file:
        for row in sorted(csv.DictReader(file), key=lambda row: row["DAILY"]):
            sites[f"site{row['sensor_index']}"].append([row[name] for name in (*INPUTS, "conc")])
    return {name: np.array(rows, float) for name, rows in sites.items()}


def tensors(days: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    middles, spreads = np.array(list(INPUTS.values())).T
    inputs, targets = (days[:, :-1] - middles) / spreads, days[:, -1:] / OUTPUT_SCALE
    return torch.tensor(inputs).float(), torch.tensor(targets).float()


def network(depth: int) -> nn.Module:
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    device = nn.Sequential(nn.Linear(len(INPUTS), WIDTH), nn.ReLU())
    return nn.Sequential(OrderedDict(device=device, server=nn.Sequential(*hidden, nn.Linear(WIDTH, 1))))


class Device(TorchParticipant):
    def __init__(self, days: np.ndarray, depth: int, rate: float) -> None:
        self.spent_s = self.moved_bytes = 0
        order = np.random.default_rng(0).permutation(len(days))
        batches = [tensors(days[rows]) for rows in np.array_split(order, len(days) // BATCH + 1)]
        sgd = lambda parameters: torch.optim.SGD(parameters, lr=rate)  # noqa: E731
        super().__init__(network(depth), nn.functional.mse_loss, batches, optimizer=sgd)

    def fit(self, weights, current):
        def consult(batch):
            self.spent_s += time.thread_time()
            try:
                return current.consult(batch)
            finally:
                self.spent_s -= time.thread_time()

        with ONE_AT_A_TIME:
            self.spent_s -= time.thread_time()
            fitted = super().fit(weights, replace(current, consult=consult))
            self.spent_s += time.thread_time()
        return fitted

    def attach(self, connection) -> None:
        def call_at(address, name, call, argument, timeout_s, plain=connection.call_at):
            reply = plain(address, name, call, argument, timeout_s)
            self.moved_bytes += len(wire.encode(argument)) + len(wire.encode(reply))
            return reply

        connection.call_at = call_at


def rmse(found: np.ndarray, days: np.ndarray) -> float:
    return round(float(np.sqrt(np.mean((found - days[:, -1]) ** 2))), 3)


def play(place: Platform, method: str, train: dict, test: np.ndarray, options) -> dict:
    torch.manual_seed(options.seed)
    module = network(options.depth)
    first = TorchParticipant(module, nn.functional.mse_loss).weights()
    # An average of 18 steps goes as far as one step, while 18 turns go 18 times as far.
    rate = options.rate / (1 if method == "fedavg" else len(train) ** 0.5)
    devices = {name: Device(days, options.depth, rate) for name, days in train.items()}
    server = Device(test[:0], options.depth, rate) if "split" in method else None
    terms = {"rounds": options.rounds, "quorum": len(devices), "validate_every": 0, **METHODS[method]}
    place.train(method, first, devices, server, **terms)
    module.load_state_dict(
        {n: torch.tensor(a) for n, a in place.owner.registry.weights(f"{method}:latest").items()}
    )
    found = {
        "rmse": rmse(OUTPUT_SCALE * module(tensors(test)[0]).detach().numpy()[:, 0], test),
        "device_ms_per_round": round(
            1000 * statistics.mean([d.spent_s for d in devices.values()]) / options.rounds, 1
        ),
        "device_kb_per_round": round(
            statistics.mean([d.moved_bytes for d in devices.values()]) / options.rounds / 1000, 1
        ),
    }
    print(method, found, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data/learning/air/purpleair_aqs_daily.csv")
    )
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--depth", type=int, default=2, help="hidden layers")
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    sites = read(options.data)
    train = {name: days[: int(0.7 * len(days))] for name, days in sites.items()}
    test = np.vstack([days[len(train[n]) :] for n, days in sites.items()])
    pooled = np.vstack([*train.values()])
    line = np.linalg.lstsq(np.c_[pooled[:, :-1], np.ones(len(pooled))], pooled[:, -1])[0]
    figures = {
        "raw_rmse": rmse(test[:, 0], test),
        "pooled_linear_rmse": rmse(test[:, :-1] @ line[:-1] + line[-1], test),
    }
    (warm_up := Device(pooled, 1, 0)).fit(warm_up.weights(), Round())
    with platform() as place:
        figures |= {method: play(place, method, train, test, options) for method in options.methods}
    print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
