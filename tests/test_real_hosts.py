"""The whole product on three hosts, each with a Docker engine, over a real network."""

import pytest

from tests.support import hosts, registry
from tests.support.fleet import IDLE, containers_of, eventually, fleet, replicated

pytestmark = pytest.mark.engines

REPLICAS = 12


@pytest.fixture(scope="module")
def cluster():
    if reason := registry.missing():
        pytest.skip(reason)
    with fleet(3, "--taint-at", "100") as cluster:
        cluster.deploy("many", replicated(REPLICAS), "--wait")
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


def host_of(cluster, stack):
    (name,) = {task["node"] for task in cluster.ask("ps", stack)}
    return next(host for host in cluster.hosts if host.name == name)


def fetch(cluster, host, port):
    argv = ["busybox", "timeout", "5", "busybox", "wget", "-Y", "off", "-qO-", f"http://{host.ip}:{port}"]
    return cluster.site.run(argv, capture_output=True, text=True).stdout.strip()


def lives(cluster):
    """Each running container of any host, and when it was started."""
    return {
        container.id: container.attrs["State"]["StartedAt"]
        for host in cluster.hosts
        for container in host.docker.containers.list(ignore_removed=True)
    }


SHOP = f"""
services:
  web:
    image: {hosts.IMAGE}
    init: true
    command: >
      sh -c "trap exit TERM; until wget -O /tmp/index.html http://api; do sleep 0.2; done;
      httpd -h /tmp; sleep 9999 & wait"
    ports: ["8080:80"]
    depends_on: [api]
  api:
    image: {hosts.IMAGE}
    environment: {{GREETING: "${{GREETING}}"}}
    command: [sh, -c, "trap exit TERM; echo $$GREETING > /tmp/index.html; httpd -h /tmp; sleep 9999 & wait"]
"""


def test_replicas_run_once_each_and_are_spread(cluster):
    assert cluster.running("many") == {("app", replica): 1 for replica in range(REPLICAS)}
    assert [len(containers_of(host, "many")) for host in cluster.hosts] == [REPLICAS // 3] * 3


def test_a_web_service_answers_with_what_it_fetched_from_its_neighbour_by_name(cluster):
    (cluster.site.home / ".env").write_text("GREETING=hello\n")
    cluster.deploy("shop", SHOP, "--wait")
    host = host_of(cluster, "shop")
    assert eventually(lambda: fetch(cluster, host, 8080), "the web service") == "hello"

    before = lives(cluster)
    cluster.deploy("shop", SHOP.replace("8080:80", "8081:80"), "--wait")
    assert eventually(lambda: fetch(cluster, host, 8081), "the new port") == "hello"
    assert len(before.keys() - lives(cluster).keys()) == 1
    cluster.run("rm", "shop", "--wait")
    assert not cluster.running("shop")


def test_killing_every_agent_restarts_no_container_and_forgets_nothing(cluster):
    bystander = cluster.hosts[0].docker.containers.run(hosts.IMAGE, ["sleep", "600"], detach=True)
    before, tasks = lives(cluster), cluster.ask("ps")
    for host in cluster.hosts:
        cluster.kill_agent(host)
    for host in cluster.hosts:
        cluster.start_agent(host)
    cluster.await_everyone()
    cluster.deploy("many", replicated(REPLICAS), "--wait")
    assert (lives(cluster), cluster.ask("ps")) == (before, tasks)
    bystander.remove(force=True)


@pytest.mark.parametrize(("number", "fault"), [(0, "power"), (1, "link")])
def test_the_others_take_over_from_any_host_and_the_count_is_exact_again_after(cluster, number, fault):
    host = cluster.hosts[number]
    others = [other for other in cluster.hosts if other is not host]
    cluster.deploy("few", replicated(9), "--wait")
    assert containers_of(host, "few")
    host.power_off() if fault == "power" else host.cut_off()
    try:
        cluster.await_exactly("many", REPLICAS, among=others)
        cluster.await_exactly("few", 9, among=others)
        cluster.deploy("meanwhile", replicated(2), "--wait")
    finally:
        host.power_on()
        if fault == "power":
            cluster.start_agent(host)
    cluster.await_everyone()
    for stack, replicas in (("many", REPLICAS), ("few", 9), ("meanwhile", 2)):
        cluster.await_exactly(stack, replicas)
    for stack in ("few", "meanwhile"):
        cluster.run("rm", stack, "--wait")


def test_the_others_take_over_from_a_host_whose_engine_is_frozen(cluster):
    host, *others = sorted(cluster.hosts, key=lambda host: -len(containers_of(host, "many")))
    with host.frozen_engine():
        cluster.await_exactly("many", REPLICAS, among=others)
    cluster.await_exactly("many", REPLICAS)


def test_data_stays_put_through_an_outage_a_removal_and_a_restart_of_docker(cluster):
    text = f"""
    services:
      db:
        image: {hosts.IMAGE}
        command: [sh, -c, "trap exit TERM; echo started >> /data/log; sleep 9999 & wait"]
        volumes: ["data:/data"]
    volumes: {{data: }}
    """
    cluster.run("scale", "many", "app=0", "--wait")
    cluster.deploy("db", text, "--wait")
    home = host_of(cluster, "db")
    before = lives(cluster)
    home.cut_off()
    eventually(lambda: cluster.ask("ps", "db")[0]["state"] == "unknown", "the host to be given up")
    home.reconnect()
    cluster.await_everyone()
    assert lives(cluster) == before

    home.stop_engine()
    home.start_engine()
    eventually(lambda: lives(cluster).keys() == before.keys(), "the same container to run again")
    cluster.run("rm", "db", "--wait")
    cluster.deploy("db", text, "--wait")
    (container,) = home.docker.containers.list()
    assert container.exec_run(["cat", "/data/log"]).output.split() == [b"started"] * 3

    other = next(host for host in cluster.hosts if host is not home)
    assert "without volume db_data" in cluster.run("move", "db", "db", "--to", other.name, check=False).stderr
    cluster.run("move", "db", "db", "--to", other.name, "--allow-empty", "--wait")
    assert (containers_of(home, "db"), len(containers_of(other, "db"))) == ([], 1)
    cluster.run("rm", "db", "--wait")
    cluster.deploy("many", replicated(REPLICAS), "--wait")


def test_an_image_is_pulled_and_a_failed_pull_reaches_the_user(cluster):
    with registry.registry(cluster.site) as store:
        image = store.publish(cluster.hosts[0], "pulled")
        cluster.deploy("pulled", f"services: {{app: {{image: '{image}', command: {IDLE}}}}}", "--wait")
        (container,) = containers_of(host_of(cluster, "pulled"), "pulled")
        assert container["Image"].startswith(f"{image}@sha256:")

        cluster.deploy("absent", f"services: {{app: {{image: '{store.address}/absent:1'}}}}")
        eventually(lambda: "manifest unknown" in cluster.run("ps", "absent").stdout, "the pull's error")
    for stack in ("pulled", "absent"):
        cluster.run("rm", stack, "--wait")
