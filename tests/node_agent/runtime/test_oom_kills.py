"""The kernel below does to its files what Linux 6.12 does, and its engine misses every kill."""

import shutil
from types import SimpleNamespace

import pytest

from node_agent.monitor.cgroups import read_table
from node_agent.monitor.memory import LostProcesses
from node_agent.runtime.interface import OomCause
from node_agent.runtime.oom_kills import OomKills


class Kernel:
    def __init__(self, root, version):
        self._root, self._parent, self._is_v2 = root, root / "cg/docker", version == "v2"
        self._counter = "memory.events" if self._is_v2 else "memory.oom_control"
        self._runs = {}
        (root / "proc/self").mkdir(parents=True)
        self._parent.mkdir(parents=True)
        kind = "cgroup2 cgroup2 rw" if self._is_v2 else "cgroup cgroup rw,memory"
        (root / "proc/self/mountinfo").write_text(f"1 1 0:1 / /cg rw - {kind}\n")
        for path in (root / "proc/vmstat", self._parent / self._counter):
            path.write_text("oom_kill 3\noom 2\n" if self._is_v2 else "oom_kill 3\n")
        (root / "proc/meminfo").write_text("MemAvailable: 9000 kB\n")
        self._kills, self._lost = OomKills(root), LostProcesses(root)

    def start(self, *names):
        for name in names:
            run = self._runs[name] = SimpleNamespace(id=name, pid=ord(name), exit_code=None, oom_killed=False)
            (self._root / f"proc/{run.pid}").mkdir()
            hierarchy = "0:" if self._is_v2 else "4:memory"
            (self._root / f"proc/{run.pid}/cgroup").write_text(f"{hierarchy}:/docker/{name}\n")
            (self._parent / name).mkdir()
            (self._parent / name / self._counter).write_text("oom_kill 0\n" + "oom 0\n" * self._is_v2)

    def kill_in(self, name, cause=OomCause.HOST):
        parents = [self._parent / self._counter] if self._is_v2 else []
        for path in (self._root / "proc/vmstat", self._parent / name / self._counter, *parents):
            counts = read_table(path.read_text())
            rising = ("oom_kill", "oom") if cause is OomCause.LIMIT else ("oom_kill",)
            path.write_text("".join(f"{key} {count + (key in rising)}\n" for key, count in counts.items()))
        if not self._is_v2 and cause is OomCause.LIMIT:
            (self._parent / name / "memory.failcnt").write_text("35\n")
        elif not self._is_v2:
            (self._root / "proc/meminfo").write_text("MemAvailable: 700 kB\n")

    def vanish(self, name):
        shutil.rmtree(self._parent / name)
        shutil.rmtree(self._root / f"proc/{ord(name)}")

    def report(self, name, code=137, *, oom_killed=False):
        self._runs[name] = SimpleNamespace(id=name, pid=0, exit_code=code, oom_killed=oom_killed)

    def end(self, name, code=137, *, oom_killed=False):
        self.vanish(name)
        self.report(name, code, oom_killed=oom_killed)

    def survey(self):
        return set(self.causes())

    def causes(self):
        """Every container but b has a limit of 1 MiB."""
        return self._kills.review(self._runs, {name: 2**20 for name in self._runs if name != "b"})

    def find_lost_processes(self):
        running = {name: run for name, run in self._runs.items() if run.exit_code is None}
        return self._lost.find(running)


@pytest.fixture(params=["v1", "v2"])
def kernel(request, tmp_path):
    kernel = Kernel(tmp_path, request.param)
    kernel.start("a", "b")
    assert kernel.survey() == set()
    return kernel


def test_a_kill_is_found_after_its_cgroup_has_vanished_and_the_verdict_stays(kernel):
    kernel.kill_in("a")
    kernel.end("a")
    assert kernel.survey() == {"a"}
    kernel.end("b")
    assert kernel.survey() == kernel.survey() == {"a"}


def test_a_kill_is_found_while_its_cgroup_lingers(kernel):
    kernel.kill_in("a")
    kernel.report("a")
    kernel.report("b")
    assert kernel.survey() == {"a"}


def test_a_kill_is_found_though_surveys_show_the_container_running_as_it_dies(kernel):
    kernel.kill_in("a")
    kernel.survey()
    kernel.vanish("a")
    kernel.survey()
    kernel.report("a")
    assert kernel.survey() == {"a"}


def test_a_kill_is_found_in_a_container_that_no_survey_saw_running(kernel):
    kernel.start("c")
    kernel.kill_in("c")
    kernel.end("c")
    assert kernel.survey() == {"c"}


def test_docker_kill_is_not_blamed_on_a_neighbour_that_has_lost_a_child(kernel):
    kernel.kill_in("b")
    kernel.end("a")
    assert kernel.survey() == set()


def test_a_kill_that_the_engine_knows_of_is_not_blamed_on_another_too(kernel):
    kernel.kill_in("b")
    kernel.end("b", oom_killed=True)
    kernel.end("a")
    assert kernel.survey() == {"b"}


def test_a_container_that_outlives_a_childs_kill_and_exits_by_itself_was_not_killed(kernel):
    kernel.kill_in("a")
    kernel.end("a", 0)
    assert kernel.survey() == set()


@pytest.mark.parametrize("lingers", [False, True])
@pytest.mark.parametrize("cause", OomCause)
def test_a_containers_own_limit_is_told_apart_from_the_hosts_shortage(kernel, cause, lingers):
    kernel.kill_in("a", cause)
    (kernel.report if lingers else kernel.end)("a")
    assert kernel.causes() == {"a": cause}


def test_a_container_without_a_limit_is_killed_only_for_the_host(kernel):
    kernel.kill_in("a", OomCause.LIMIT)
    kernel.kill_in("b")
    kernel.end("a")
    kernel.end("b")
    assert kernel.causes()["b"] is OomCause.HOST


def test_a_worker_that_the_host_has_killed_is_noticed_once_but_not_one_that_a_limit_has(kernel):
    kernel.kill_in("b")
    assert kernel.find_lost_processes() == ()  # It was before the agent started.
    kernel.kill_in("a", OomCause.LIMIT)
    assert kernel.find_lost_processes() == ()
    kernel.kill_in("b")
    assert [kernel.find_lost_processes() for _ in range(2)] == [("b",), ()]
