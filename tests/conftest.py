import contextlib
import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import postgres as postgresql
from tests.support.files import compose_file
from tests.support.stories import story_zone

LIVE = ("tests/test_real_", "tests/fogorch/cli/", "tests/node_agent/execute/", "tests/controller/test_")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("FOGORCH_TEST_DATA")
    if not folder:
        pytest.skip("FOGORCH_TEST_DATA does not name the folder of outside test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def postgres():
    if reason := postgresql.missing():
        pytest.skip(reason)
    with postgresql.server() as server:
        yield server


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
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(LIVE):
            item.add_marker("live")
    items.sort(key=lambda item: not item.nodeid.startswith(LIVE[0]))  # The longest go first.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With FOGORCH_TEST_NO_SKIPS set, as in CI, a test that lacks something fails instead of skipping."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("FOGORCH_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"may not be skipped here: {report.longrepr[2]}"
    return report
