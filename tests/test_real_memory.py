"""Two hosts whose containers have 256 MiB between them, and a real kernel that kills."""

import contextlib
import json
import re
import signal
import time
from pathlib import Path

import pytest

from node_agent.monitor.memory import kills_on_machine
from tests.support.fleet import containers_of, eventually, fleet, holding

pytestmark = [pytest.mark.engines, pytest.mark.kills]

LIGHT = {"x-fogorch": {"radar": {"memory": 0}}}


@contextlib.contextmanager
def two_small_hosts(*flags):
    """New work goes to the first."""
    with fleet(
        2, "--memory", "256M", "--taint-at", "100", "--full-at", "cpu=100,disk=100", *flags
    ) as cluster:
        for host in cluster.hosts:
            host.limit_memory(256 * 2**20)
        cluster.run("taint", "h2", "later:avoid")
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


@contextlib.contextmanager
def beside_a_database(timing):
    """It uses more than anything else will, within its reservation."""
    with two_small_hosts("--timing", timing) as cluster:
        deploy(cluster, "db", holding(150, reserved_mib=160))
        eventually(lambda: used_mib(cluster, "db") > 149, "the database to fill its memory")
        before = pid_of(cluster.hosts[0], "db")
        yield cluster
        assert pid_of(cluster.hosts[0], "db") == before


def deploy(cluster, stack, service):
    cluster.deploy(stack, json.dumps({"services": {stack: service | LIGHT}}))


def messages(cluster, kind):
    return {event["message"] for event in cluster.ask("events") if event["kind"] == kind}


def pid_of(host, stack):
    (container,) = containers_of(host, stack)
    return host.docker.api.inspect_container(container["Id"])["State"]["Pid"]


def used_mib(cluster, stack):
    return max((row["used"].get("memory", 0) for row in cluster.ask("top", stack)), default=0) / 2**20


def await_move(cluster, stack):
    eventually(lambda: [t["node"] for t in cluster.ask("ps", stack)] == ["h2"], "the move", patience_s=120)
    eventually(lambda: used_mib(cluster, stack) > 129, "it to get all its memory")
    assert messages(cluster, "shedding") == {
        f"{stack}/default/0 is offered to other nodes: h1 has run out of memory"
    }


@pytest.mark.parametrize("timing", ["lan", "wan"])
def test_a_reservation_holds_and_a_loop_of_kills_ends_on_a_node_with_room(timing):
    with beside_a_database(timing) as cluster:
        deploy(cluster, "hog", holding(130))
        await_move(cluster, "hog")
        assert messages(cluster, "exited") == {"hog/hog/0: ran out of memory"}


def test_a_container_moves_for_a_worker_that_the_host_has_killed_but_not_for_its_own_limit():
    with beside_a_database("lan") as cluster:
        deploy(cluster, "capped", holding(40, mem_limit="16M", memswap_limit="16M", restart="on-failure:3"))
        eventually(lambda: [t["state"] for t in cluster.ask("ps", "capped")] == ["failed"], "four kills")
        assert not messages(cluster, "tainted") - {"h2 has the taint later:avoid: an operator set it"}
        deploy(cluster, "pool", holding(130, 1))
        await_move(cluster, "pool")
        assert messages(cluster, "exited") == {"capped/capped/0: ran out of memory"}


def test_a_nightly_peak_kills_on_its_first_night_alone():
    """At a step of 0.1 s, the agents' day lasts 144 s. A peak lasts an hour of it, and two do not fit."""
    day_s, peak_s = 144, 6
    with two_small_hosts("--sample-every", "100ms", "--step", "100ms", "--detector", "off") as cluster:
        first_night = int(time.time()) + 20
        script = (
            "rm -f /tmp/pipe; mkfifo /tmp/pipe; sleep 99999 <>/tmp/pipe & "
            f"while sleep $$(({day_s} - ($$(date +%s) + {day_s} - {first_night}) % {day_s})); do "
            f"timeout {peak_s} dd if=/dev/zero of=/tmp/pipe count=1 bs=140M; echo night ended with $$?; done"
        )
        for stack in ("export", "backup"):
            deploy(cluster, stack, holding(0) | {"command": ["sh", "-c", script, stack]})
        eventually(lambda: nodes_of(cluster) == ["h1", "h1"], "both to run on the first host")
        before = kills_on_machine(Path("/"))

        time.sleep(first_night + day_s / 2 - time.time())
        after_first_night = kills_on_machine(Path("/"))
        assert (after_first_night > before, nodes_of(cluster)) == (True, ["h1", "h2"])
        # By day both hosts are empty. Work that would not fit beside a peak waits all the same.
        deploy(cluster, "late", holding(130, reserved_mib=135))
        eventually(lambda: "2 nodes short of memory" in cluster.run("why", "late").stdout, "both to refuse")

        time.sleep(first_night + day_s + 2 * peak_s - time.time())
        assert kills_on_machine(Path("/")) == after_first_night
        for stack in ("export", "backup"):
            *_, last = re.findall(r"night ended with (\d+)", cluster.run("logs", stack).stdout)
            assert int(last) == 128 + signal.SIGTERM  # It held its memory until its time was up.


def nodes_of(cluster):
    return sorted(task["node"] for task in cluster.ask("ps") if task["state"] == "running")
