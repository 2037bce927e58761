"""A quick subset of the fault runs."""

import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sim import command
from sim.burst import run_burst
from sim.checks.violations import ViolationError
from sim.faults.runs import Outcome, run_faults

SEEDS = 10


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_zone_stays_safe_and_recovers(seed):
    assert run_faults(seed).acknowledged > 0


@pytest.mark.parametrize("seed", range(3))
def test_three_zones_stay_safe_and_recover(seed):
    assert run_faults(seed, zones=3).acknowledged > 0


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_fenced_service_never_runs_twice(seed):
    assert run_faults(seed, fence=True).faults > 0


def test_a_burst_of_requests_takes_few_calls_and_overcommits_no_node():
    outcome = run_burst(nodes=60, requests=150)
    assert outcome.placed == 150
    assert outcome.bid_calls + outcome.award_calls <= 40 * outcome.placed


def test_a_seed_gives_the_same_history_in_any_process():
    def history(hash_seed):
        argv = [sys.executable, "-m", "fogorch", "sim", "faults", "--seed", "3", "--json"]
        return subprocess.check_output(argv, env={**os.environ, "PYTHONHASHSEED": hash_seed}, text=True)

    first = history("1")
    assert first == history("2")
    assert run_faults(3).history_digest in first


def test_the_count_leaves_out_runs_with_a_breach(monkeypatch):
    def run(seed, *_, **__):
        if seed == 1:
            raise ViolationError("seed 1 broke")
        return Outcome(seed, 3, 1, 1, 0, 9, 1, "")

    monkeypatch.setattr(command, "run_faults", run)
    result = CliRunner().invoke(command.app, ["faults", "--runs", "4"])
    assert (str(result.exception), result.output.splitlines()[-1]) == ("seed 1 broke", "clean: 3 of 4")
