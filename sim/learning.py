"""Gives simulated nodes a past to learn from, and makes some of them lie."""

from collections.abc import Callable

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.summaries import WEEK
from fogorch.learning.estimator.training import LEAN, train_locally
from fogorch.records.tasks import Slot
from fogorch.spec.resources import AXES
from fogorch.spec.stack import Group
from fogorch.spec.usage import METRICS
from node_agent.estimate.recent_usage import ROWS_PER_SAMPLE
from node_agent.monitor.archive import ROW, Archive
from node_agent.monitor.samples import Subject
from node_agent.runtime.launches import launches_of
from sim.machine import Machine

LIES: dict[str, Callable[[Floats, np.random.Generator], Floats]] = {
    "garbage": lambda step, rng: rng.normal(size=step.shape).astype(step.dtype),
    "flipped": lambda step, _: -step,
    "huge": lambda step, _: 1000 * step,
    "nan": lambda step, _: np.nan * step,
}
"""Each turns the step that a node's training took into the one that it reports."""


def add_history(archive: Archive, node: str, slot: Slot, group: Group, series: Floats) -> None:
    """Writes history as if the slot's first service had used `series`. Call it before the agent starts."""
    launch, series = launches_of(node, slot, group)[0], series[-WEEK:]
    rows = np.full((ROWS_PER_SAMPLE * len(series), *ROW), np.nan)
    rows[..., list(map(METRICS.index, AXES))] = series.repeat(ROWS_PER_SAMPLE, axis=0)[:, None]
    # Not on the hour, since that would be rolled up.
    archive.append(ROWS_PER_SAMPLE * (WEEK + 1), {Subject(*launch.key, launch.revision).key: rows})


def make_liar(machine: Machine, lie: str, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)

    def tamper(training_input: Arrays, result: Arrays) -> Arrays:
        # Its lean follows what it sent. Left in, that would make each lie cruder than the last.
        result = train_locally(
            {name: array for name, array in training_input.items() if not name.startswith(LEAN)}
        )
        return result | {
            name: training_input[name] + LIES[lie](result[name] - training_input[name], rng)
            for name in result
            if name in training_input
        }

    machine.worker.tamper = tamper
