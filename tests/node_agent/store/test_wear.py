"""Hours on virtual time, with real files. The kernel counts the bytes."""

import asyncio
import sys
from contextlib import closing
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import psutil
import pytest

from fogorch.learning.estimator.summaries import DAY
from fogorch.records.tasks import Slot
from node_agent.monitor.archive import Archive
from node_agent.settings import WAN, Monitoring
from node_agent.store.tables import SqliteStore
from sim.learning import add_history
from sim.stacks import MIB, group_of_one
from tests.support.learners import wavy
from tests.support.stories import StoryZone

BUDGET_BYTES = 50_000_000
CONTAINERS = 10


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes")
def test_an_idle_agent_with_ten_containers_writes_less_than_its_budget_in_a_day(tmp_path):
    group, rng, commits = group_of_one("app", replicas=CONTAINERS), Random(0), []

    def idle(duration_s):
        """SQLite's thread does not keep virtual time, so the store's commits are made afterwards."""
        before, jobs = psutil.Process().io_counters().write_chars, machine.worker.jobs
        commits.clear()
        zone.run_for(duration_s)
        for changes in commits:
            asyncio.run(store.write(changes))
        size_bytes = psutil.Process().io_counters().write_chars - before
        return SimpleNamespace(size_bytes=size_bytes, jobs=machine.worker.jobs - jobs, commits=len(commits))

    with closing(StoryZone(0, WAN)) as zone, closing(SqliteStore(tmp_path / "state")) as store:
        machine = zone.add("a")
        # One sample makes the same row as twelve do.
        machine.settings = replace(machine.settings, monitoring=Monitoring(sample_s=60))
        machine.meter.behaviour = lambda _: {"cpu": rng.gauss(0.05, 0.002), "memory": rng.gauss(50, 1) * MIB}
        machine.archive = Archive(tmp_path / "samples", Monitoring().samples_bytes)
        for replica in range(CONTAINERS):
            add_history(machine.archive, "a", Slot("web", "app", replica), group, wavy(replica, DAY))
        machine.store.on_written.append(commits.append)
        zone.start()
        zone.deploy("web", group)
        first, later = idle(1800), idle(3600)
        assert len(zone.running("web")) == CONTAINERS
    # The detectors are fitted once a day, and here at the start. Every hour has a round of learning.
    assert (first.jobs, later.jobs, later.commits > 0) == (CONTAINERS, 1, True)
    assert 0 < first.size_bytes + 24 * later.size_bytes < BUDGET_BYTES
