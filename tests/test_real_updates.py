"""Holds and going back, on two hosts with Docker engines. `benchmarks/updates.py` has the longer stories."""

import pytest

from tests.support import fleet as fleets
from tests.support import hosts
from tests.support.fleet import eventually
from tests.support.tills import COMPLAINT, HOLD, in_till, shop, tills, versions

pytestmark = pytest.mark.engines

PACE = {"monitor": "1s"}


@pytest.fixture(scope="module")
def fleet():
    if reason := hosts.missing():
        pytest.skip(reason)
    with fleets.fleet(2, "--taint-at", "100", "--full-at", "100") as fleet:
        yield fleet
        assert "Traceback" not in fleet.logs(), fleet.logs()


@pytest.fixture
def deploy(fleet):
    def deploy(version, *flags, check=True, **more):
        return fleet.deploy("shop", shop(version, pace=PACE, **more), "--no-pin", *flags, check=check)

    deploy(1, "--wait")
    yield deploy
    fleet.run("rm", "shop", "--wait")


def await_status(fleet, phrase):
    eventually(lambda: phrase in fleet.run("status", "shop", check=False).stdout, f"status to say {phrase!r}")


def restart_agent(fleet, host):
    fleet.kill_agent(host)
    fleet.start_agent(host)
    fleet.await_everyone()


def test_a_hold_keeps_its_own_node_waiting_across_a_restart_of_the_agent(fleet, deploy):
    busy = fleet.hosts[1]
    in_till(busy, "touch", HOLD)
    (holder,) = tills(busy)
    deploy(2)
    eventually(lambda: versions(fleet.hosts) == [2, 1], "the other node to change")
    restart_agent(fleet, busy)
    await_status(fleet, "waits for the hold of till")
    assert [each["Id"] for each in tills(busy)] == [holder["Id"]]
    in_till(busy, "rm", HOLD)
    deploy(2, "--wait")
    assert versions(fleet.hosts) == [2, 2]


def test_a_node_that_comes_late_goes_back_by_itself_and_keeps_the_last_lines(fleet, deploy):
    late = fleet.hosts[1]
    fleet.kill_agent(late)
    deploy(2, broken_on=[late])
    eventually(lambda: not fleet.ask("status", "shop")["updates"], "the update to end without it")
    fleet.start_agent(late)
    await_status(fleet, "failed here, and was undone")
    eventually(lambda: versions(fleet.hosts) == [2, 1], "the old version to be back")
    assert COMPLAINT in fleet.run("logs", "shop", "--failed").stdout
    assert "failed: till/0 on h2" in fleet.ask("history", "shop")[-1]["outcome"]
