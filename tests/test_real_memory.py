"""Two hosts whose containers have 256 MiB between them, and a real kernel that kills."""

import contextlib
import json

import pytest

from tests.support.fleet import containers_of, eventually, fleet, holding

pytestmark = pytest.mark.engines

LIGHT = {"x-fogorch": {"radar": {"memory": 0}}}


@contextlib.contextmanager
def beside_a_database(timing):
    """It uses more than anything else will, within its reservation. New work goes to its host first."""
    only_memory = ("--taint-at", "100", "--full-at", "cpu=100,disk=100")
    with fleet(2, "--memory", "256M", "--timing", timing, *only_memory) as cluster:
        for host in cluster.hosts:
            host.limit_memory(256 * 2**20)
        cluster.run("taint", "h2", "later:avoid")
        deploy(cluster, "db", holding(150, reserved_mib=160))
        eventually(lambda: used_mib(cluster, "db") > 149, "the database to fill its memory")
        before = pid_of(cluster.hosts[0], "db")
        yield cluster
        assert pid_of(cluster.hosts[0], "db") == before
        assert "Traceback" not in cluster.logs(), cluster.logs()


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
