import contextlib
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import postgres as postgresql
from tests.support import skips
from tests.support.files import compose_file
from tests.support.stories import story_zone

LIVE = (
    "tests/test_real_",
    "tests/fogorch/cli/",
    "tests/node_agent/runtime/",
    "tests/controller/test_",
    "tests/node_agent/handlers/test_webhooks",
    "tests/node_agent/monitor/test_accelerators",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# A shell's background jobs ignore SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("FOGORCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FOGORCH_TEST_DATA does not name the folder of outside test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def postgres():
    if reason := postgresql.missing():
        pytest.skip(reason)
    with postgresql.server() as server:
        yield server


@pytest.fixture(scope="session")
def namespaces():
    """Root in a container often may not make any."""
    probe = ["unshare", "--mount", "--net", "--pid", "--fork", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this needs root, and the right to make namespaces")


@pytest.fixture
def make_zone():
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(story_zone(*args, **options))


@pytest.fixture
def zone(make_zone):
    """Five simulated nodes, a to e, that know each other. The first founded the cluster."""
    return make_zone()


@pytest.fixture
def written(tmp_path):
    """Makes a stack `shop` of a Compose file's text, and of the `files` beside it."""
    return functools.partial(compose_file, tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr") != "systemd":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("systemd")])
        items[:] = [item for item in items if not item.get_closest_marker("systemd")]
    for item in items:
        if item.nodeid.startswith(LIVE):
            item.add_marker("live")
    items.sort(key=lambda item: not item.nodeid.startswith(LIVE[0]))  # The longest go first.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skips.forbidden_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skips.forbidden_in_ci((yield))


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "workerinput"):  # xdist's controller has the reports of all its workers.
        return
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    if line := skips.note(reasons):
        terminalreporter.write_line(line)
