import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fogorch.rpc.reports import UsageInfo, UsageReport
from fogorch.spec.resources import Resources
from node_agent.doctor import machine, measuring
from node_agent.doctor.agent_process import AgentProcess

UNDER_THE_UNIT = Path(__file__).parents[1] / "monitor/cgroups/systemd"


@pytest.fixture
def agent(tmp_path):
    proc = shutil.copytree(UNDER_THE_UNIT / "proc/self", tmp_path / "agent")
    shutil.copytree(UNDER_THE_UNIT / "sys", proc / "root/sys")
    return AgentProcess(proc, {})


def v1(*controllers):
    return "".join(f"1 1 0:2 / /cg/{name} rw - cgroup cgroup rw,{name}\n" for name in controllers)


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        ("root/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory", "v2, with cpu and memory"),
        ("root/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io", "the memory controller is off"),
        ("mountinfo", v1("cpu,cpuacct", "memory"), "v1, with cpu and memory"),
        ("mountinfo", v1("cpu,cpuacct"), "the memory controller is off"),
        ("mountinfo", "", "the agent sees no cgroups"),
    ],
)
def test_cgroups_are_judged_as_the_agent_sees_them(agent, path, content, text):
    (agent.proc / path).write_text(content)
    (finding,) = measuring.check_cgroups(agent)
    assert finding.text.startswith(text)
    assert bool(finding.remedy) != text.startswith("v")


@pytest.mark.parametrize(
    ("path", "content"), [("status", "CapEff:\t000000000008342b\n"), ("uid_map", "0 100000 65536\n")]
)
def test_an_agent_that_cannot_protect_its_watchdogs_is_warned_of(agent, path, content):
    assert not list(machine.check_watchdogs(agent))
    (agent.proc / path).write_text(content)
    assert [finding.level for finding in machine.check_watchdogs(agent)] == ["warning"]


@pytest.mark.parametrize(
    ("usages", "levels"),
    [([], []), ([{"memory": 1}], ["ok"]), ([{"memory": 1}, {"disk": 1}], ["warning"]), ([{}], ["fault"])],
)
def test_containers_that_the_agent_does_not_measure_are_a_fault(usages, levels):
    rows = [
        UsageInfo("a", stack, "db", 0, used, {}, Resources(), Resources(), "", 0)
        for stack, used in [("", {"memory": 1}), *(("shop", used) for used in usages)]
    ]
    assert [finding.level for finding in measuring.judge_usage(UsageReport(tuple(rows), ()))] == levels


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_doctor_takes_the_engine_of_the_agent_that_has_the_folder(tmp_path):
    holds = "import fcntl, os; fcntl.flock(os.open('.', 0), fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"DOCKER_HOST": "unix:///its/own.sock"}
    with subprocess.Popen([sys.executable, "-c", holds], cwd=tmp_path, env=env, **pipes) as running:
        running.stdout.readline()
        found = AgentProcess.using(tmp_path)
        running.communicate(b"\n")
    assert (found.proc.name, found.engine().host) == (str(running.pid), env["DOCKER_HOST"])
    assert AgentProcess.using(tmp_path).proc.name == "self"


def test_an_engine_whose_processes_are_hidden_is_a_fault(tmp_path, namespaces):
    check = """
from node_agent.doctor import agent_process, measuring
print(*(finding.level for finding in measuring.check_engine_is_visible(agent_process.AgentProcess())))
"""
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(tmp_path / "s"))
        engine.listen()
        env = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/s"}
        said = [
            subprocess.check_output([*apart, sys.executable, "-c", check], env=env, text=True).strip()
            for apart in ([], ["unshare", "--pid", "--fork"])
        ]
    assert said == ["", "fault"]


def test_a_box_that_booted_in_1970_is_told_to_set_its_clock():
    assert [finding.level for now in (60, 2e9) for finding in machine.check_clock(now)] == ["warning", "ok"]


@pytest.mark.parametrize(("free_gib", "level"), [(8, "ok"), (1, "warning"), (0.1, "fault")])
def test_a_filling_disk_is_a_warning_and_then_a_fault(tmp_path, monkeypatch, free_gib, level):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (16 * 2**30, 0, int(free_gib * 2**30)))
    assert [finding.level for finding in machine.check_disk(tmp_path / "not/yet")] == [level]


def test_an_engine_that_does_not_answer_is_a_fault_with_a_remedy(tmp_path):
    (finding,) = machine.check_docker(AgentProcess(environment={"DOCKER_HOST": f"unix://{tmp_path}/none"}))
    assert (finding.level, "systemctl enable" in finding.remedy) == ("fault", True)
