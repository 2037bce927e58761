"""The published traces of what machines asked for and used, and models that have not seen them."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fogorch.errors import InputError
from fogorch.spec.resources import Resources
from sim.replay.traces import read_traces
from sim.replay.training import train

HOST = Resources(16_000, 64 * 2**30, 2**50, 125_000_000, 125_000_000)
FOLDERS = {"bitbrains": "bitbrains/rnd-2013-8-14d", "materna": "materna", "borg": "borg2019"}


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=os.environ.get("FOGORCH_TEST_DATA", "../shared/data"))
    return parser


def load(data, name):
    try:
        traces, _ = read_traces(data / "traces" / FOLDERS[name])
    except InputError as error:
        sys.exit(f"{error}; name the place of the traces with --data")
    # Borg's one unchanged extract is there twice.
    return [trace for trace in traces if "_" not in trace.name]


def cross_validated(sets):
    """Splits the machines into halves, and gives for each machine a model that was trained on the other."""
    halves = [[trace for traces in sets for trace in traces[half::2]] for half in (0, 1)]
    with ProcessPoolExecutor() as pool:
        trained = list(pool.map(train, halves))
    unseen = {id(trace): trained[1 - half] for half in (0, 1) for trace in halves[half]}
    return lambda trace: unseen[id(trace)]
