"""`fogorch sim`."""

import logging
from typing import Annotated

import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, say
from fogorch.errors import FogorchError
from fogorch.text import counted
from sim.checks.violations import ViolationError
from sim.faults.runs import Outcome, run_faults
from sim.run import command as scenarios
from sim.world import World

app = typer.Typer(name="sim", add_completion=False, no_args_is_help=True)
app.add_typer(scenarios.app)


@app.callback()
def sim() -> None:
    """Run the real agent on virtual time."""


@app.command(epilog="Example: fogorch sim faults --seed 7 --verbose")
def faults(
    *,
    seed: Annotated[int, typer.Option(min=0, help="The first seed. One seed always gives the same run.")] = 0,
    runs: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 1,
    zones: Annotated[int, typer.Option(min=1, max=8, help="How many zones the nodes are in.")] = 1,
    fence: Annotated[bool, typer.Option("--fence", help="Aim the faults at one fenced service.")] = False,
    amnesia: Annotated[bool, typer.Option("--amnesia", help="One node also loses its state.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print each fault, and what each node does.")
    ] = False,
    json: Json = False,
) -> None:
    """Check safety and recovery under random crashes, pauses, loss, delay, duplicates and partitions."""
    logging.basicConfig(level=logging.INFO if verbose else logging.CRITICAL)
    outcomes, breaches = [], []
    for number in range(seed, seed + runs):
        try:
            outcome = run_faults(number, zones, watch=_log_in_virtual_time, fence=fence, amnesia=amnesia)
        except ViolationError as violation:
            if verbose:
                raise
            breaches.append(str(violation))
            continue
        outcomes.append(outcome)
        if not json:
            _describe(outcome)
    if json:
        print_json(outcomes)
    elif runs > 1:
        say(f"clean: {len(outcomes)} of {runs}")
    if breaches:
        raise FogorchError("\n".join(breaches))


def _describe(outcome: Outcome) -> None:
    load = f"{counted(outcome.faults, 'fault')} and {counted(outcome.acknowledged, 'change')}"
    recovery = f"recovered in {outcome.recovery_s:g} s"
    say(f"seed {outcome.seed}: safe through {load} on {outcome.nodes} nodes; {recovery}")


def _log_in_virtual_time(world: World) -> None:
    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"{world.now:9.3f}  {getattr(record, 'node', '--'):4} {record.getMessage()}"

    for handler in logging.root.handlers:
        handler.setFormatter(Formatter())
