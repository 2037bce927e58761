"""Scores for the OOM killer, on a host of 1000 MiB whose files the tests write."""

import os
import subprocess

import pytest

from fogorch.spec.resources import Resources
from fogorch.spec.stack import Service
from node_agent.monitor.samples import RunningContainer
from node_agent.tasks.memory_protection import Kernel
from sim.stacks import MIB


class Host:
    def __init__(self, root):
        self.root, self.slice, self.running = root, root / "cg/system.slice", []
        (root / "proc/self").mkdir(parents=True)
        self.slice.mkdir(parents=True)
        (root / "proc/self/mountinfo").write_text("1 1 0:1 / /cg rw - cgroup2 cgroup2 rw\n")
        (root / "proc/meminfo").write_text("MemTotal: 1024000 kB\nSwapTotal: 0 kB\n")

    def start(self, reserved_mib, processes_mib, used_mib=None, score=0, **options):
        """Returns the files with its processes' scores."""
        name, first = f"c{len(self.running)}", 100 * len(self.running) + 100
        cgroup, pids = self.slice / f"docker-{name}.scope", range(first, first + len(processes_mib))
        cgroup.mkdir()
        (cgroup / "cgroup.procs").write_text("\n".join(map(str, pids)))
        (cgroup / "memory.stat").write_text(f"anon {(used_mib or sum(processes_mib)) * MIB}\n")
        for pid, mib in zip(pids, processes_mib, strict=True):
            (process := self.root / f"proc/{pid}").mkdir()
            (process / "cgroup").write_text(f"0::/system.slice/{cgroup.name}\n")
            (process / "statm").write_text(f"0 {mib * MIB // os.sysconf('SC_PAGE_SIZE')} 0 0 0 0 0\n")
            (process / "oom_score_adj").write_text(f"{score}\n")
        service = Service(name, reservations=Resources(memory_bytes=reserved_mib * MIB), options=options)
        self.running.append((service, RunningContainer(name, first, name)))
        return [self.root / f"proc/{pid}/oom_score_adj" for pid in pids]

    def protect(self, may_lower=True):
        Kernel(may_lower=may_lower, root=self.root).protect(self.running)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize("may_lower", [True, False])
@pytest.mark.parametrize(
    ("reserved", "processes", "used"),
    [(0, [300], 300), (500, [450], 450), (300, [100] * 4, 400), (300, [10], 600), (300, [700], 200)],
    ids=["unreserved", "within", "many workers", "files in tmpfs", "mapped files"],
)
def test_the_largest_process_is_as_bad_as_its_container_is_beyond_its_reservation(
    host, reserved, processes, used, may_lower
):
    files = host.start(reserved, processes, used, score=7)
    host.protect(may_lower)
    (score,) = {int(file.read_text()) for file in files}
    wanted = used - reserved - max(processes)
    assert score == (wanted if may_lower else min(1000, 1000 + wanted))


def test_a_limit_on_all_containers_together_stands_for_the_hosts_memory(host):
    (host.slice / "memory.max").write_text(f"{200 * MIB}\n")
    (file,) = host.start(100, [50])
    host.protect()
    assert file.read_text() == "-500"


def test_a_stated_score_and_an_exempt_process_are_left_alone(host):
    files = [*host.start(500, [50], score=300, oom_score_adj="300"), *host.start(500, [50], score=-1000)]
    host.protect()
    assert [int(file.read_text()) for file in files] == [300, -1000]


@pytest.mark.parametrize(("low", "is_raised"), [("0", True), (str(900 * MIB), False), ("max", False)])
def test_the_slice_is_given_enough_memory_low_for_its_containers(host, monkeypatch, low, is_raised):
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda argv, **_: commands.append(argv[-2:]))
    (host.slice / "memory.low").write_text(f"{low}\n")
    host.start(200, [50])
    host.start(100, [50])
    host.protect()
    assert commands == ([["system.slice", f"MemoryLow={300 * MIB}"]] if is_raised else [])


@pytest.mark.parametrize("may_lower", [True, False])
def test_many_small_processes_without_a_reservation_go_before_a_database_just_over_its_own(host, may_lower):
    (worker, *_), (database,) = host.start(0, [20] * 35), host.start(200, [250])
    host.protect(may_lower)
    assert (20 + int(worker.read_text())) - (250 + int(database.read_text())) == 700 - 50
