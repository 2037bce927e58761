from textwrap import dedent

import pytest

from sim.run.runner import run_plan
from sim.scenario.plan import draw_plan
from sim.scenario.reader import read_scenario

SMALL = """\
duration: 1m
topology: tree/1x2
nodes:
  box: {count: 6, cpus: 4, memory: 2G}
workloads:
  web:
    count: 8
    until: 10s
    compose:
      services:
        app: {image: "web:1", deploy: {resources: {reservations: {cpus: 1}}}}
"""


@pytest.fixture
def write(tmp_path):
    """A small scenario of 11 lines, and then `more`."""

    def write(more="", base=SMALL):
        (tmp_path / "small.yaml").write_text(dedent(base) + dedent(more))
        return tmp_path / "small.yaml"

    return write


@pytest.fixture
def plan(write):
    """In a change's key, `__` stands for a dot."""

    def plan(more="", **changes):
        return draw_plan(
            read_scenario(write(more), {k.replace("__", "."): str(v) for k, v in changes.items()})
        )

    return plan


@pytest.fixture
def run(plan):
    """The outcomes by scheduler."""

    def run(more="", plugin=None, **changes):
        return {
            outcome.figures.scheduler: outcome for outcome in run_plan(plan(more, **changes), plugin).outcomes
        }

    return run
