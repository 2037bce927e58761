"""One whole run: fogorch, and then each baseline on the same plan."""

import gc
import logging
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path

from fogorch.errors import InputError
from fogorch.learning.plugins import load_plugin
from sim.run.baselines import Baseline
from sim.run.fleet import Fleet, Progress
from sim.run.outcome import Result
from sim.run.vpa import VpaBaseline
from sim.scenario.model import Scheduler
from sim.scenario.plan import Plan

_SHORTCUTS = "all nodes share one copy of each signed record, and its signature is checked once"


class _PluginError(Exception):
    """Unlike a `FogorchError`, it is not taken for a peer's refusal, and so it ends the run."""


def run_plan(plan: Plan, plugin_file: Path | None = None, progress: Progress = lambda *_: None) -> Result:
    started_at = time.monotonic()
    try:
        with redirect_stdout(sys.stderr):  # What a plug-in prints must not spoil `--json`.
            fleet = Fleet(plan, load_plugin(plugin_file, _give_up), progress)
            with _without_logs_or_gc(), closing(fleet.world):
                outcomes = [fleet.run()]
    except _PluginError as error:
        raise InputError(str(error)) from None
    for done, scheduler in enumerate(plan.scenario.baselines):
        progress("running the baselines", done / len(plan.scenario.baselines))
        outcomes.append((VpaBaseline if scheduler is Scheduler.VPA else Baseline)(plan, scheduler).run())
    return Result(
        tuple(outcomes),
        fleet.world.history_digest,
        dict(fleet.world.network.calls.most_common()),
        fleet.warm_up_s,
        time.monotonic() - started_at,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        tuple(_notes(plan, plugin_file)),
    )


def _notes(plan: Plan, plugin_file: Path | None) -> Iterator[str]:
    yield from (*plan.notes, _SHORTCUTS)
    if plugin_file:
        yield f"agents use the plug-in {plugin_file}"
    losses = (*plan.scenario.network.losses.values(), *(incident.loss for incident in plan.incidents))
    if plan.scenario.baselines and any(losses):
        yield "only fogorch loses messages; the baselines do not"


def _give_up(message: str) -> None:
    raise _PluginError(message)


@contextmanager
def _without_logs_or_gc() -> Iterator[None]:
    """Silences agents' logs, and spares the collector its walks through millions of live objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 1000)
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        gc.set_threshold(*thresholds)
