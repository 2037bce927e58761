"""What the suite does about tests that cannot run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_passes(): pass
def test_lacks_data(test_data): pass
def test_lacks_a_program(): pytest.skip("no mosquitto")

@pytest.mark.xfail(strict=True)
def test_is_known_to_fail(): assert False

@pytest.mark.systemd
def test_boots_a_machine(): assert False
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FOGORCH_", "PYTEST_"))}
    env["PYTHONPATH"] = str(Path(__file__).parents[1])
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "--continue-on-collection-errors"]
    return lambda *flags, **more: subprocess.run(
        [*argv, "-o", "markers=systemd", *flags], cwd=tmp_path, env=env | more, capture_output=True, text=True
    )


def test_skips_are_summed_up_in_one_line_with_the_command_that_installs_the_rest(run):
    done = run()
    (line,) = (line for line in done.stdout.splitlines() if "make test-deps" in line)
    assert line.startswith("Tests skipped: 3, 1 of them for want of outside data")
    assert (done.returncode, "1 passed, 3 skipped, 1 deselected, 1 xfailed" in done.stdout) == (0, True)


def test_several_runs_with_workers_are_counted_together_and_once(run, tmp_path):
    for flags in (["-n1"], []):
        assert "make test-deps" not in run("test_some.py", *flags, FOGORCH_TEST_SKIPS="skips").stdout
    assert len((tmp_path / "skips").read_text().splitlines()) == 4


def test_in_ci_each_skip_fails_and_an_expected_failure_does_not(run):
    assert "1 failed, 1 passed, 1 deselected, 1 xfailed, 2 errors" in run(FOGORCH_TEST_NO_SKIPS="1").stdout
