import shutil

import pytest

from node_agent.doctor import machine


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        ("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory", "v2, with cpu and memory"),
        ("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io", "the memory controller is off"),
        ("proc/cgroups", "#name\ncpu\t2\t9\t1\nmemory\t3\t9\t1\n", "v1, with cpu and memory"),
        ("proc/cgroups", "#name\ncpu\t2\t9\t1\nmemory\t0\t9\t0\n", "the memory controller is off"),
    ],
)
def test_a_cgroup_controller_that_is_off_is_named(tmp_path, path, content, text):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(content)
    (finding,) = machine.check_cgroups(tmp_path)
    assert finding.text.startswith(text)
    assert bool(finding.remedy) == ("off" in text)


def test_a_box_that_booted_in_1970_is_told_to_set_its_clock():
    assert [finding.level for now in (60, 2e9) for finding in machine.check_clock(now)] == ["warning", "ok"]


@pytest.mark.parametrize(("free_gib", "level"), [(8, "ok"), (1, "warning"), (0.1, "fault")])
def test_a_filling_disk_is_a_warning_and_then_a_fault(tmp_path, monkeypatch, free_gib, level):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (16 * 2**30, 0, int(free_gib * 2**30)))
    assert [finding.level for finding in machine.check_disk(tmp_path / "not/yet")] == [level]


def test_an_engine_that_does_not_answer_is_a_fault_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    (finding,) = machine.check_docker()
    assert (finding.level, "systemctl enable" in finding.remedy) == ("fault", True)
