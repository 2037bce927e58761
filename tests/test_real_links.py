"""Two zones of real hosts: h1 alone, and h2 as the gateway of h3 and h4."""

import pytest

from tests.support import hosts
from tests.support.fleet import IDLE, Fleet, containers_of, eventually

pytestmark = pytest.mark.engines

SHOP = f"""
services:
  client:
    image: {hosts.IMAGE}
    command: {IDLE}
    deploy: {{placement: {{constraints: [node.name == h1]}}}}
  web:
    image: {hosts.IMAGE}
    init: true
    command: [httpd, -f, -p, "8080", -h, /tmp]
    deploy: {{placement: {{constraints: [node.name == h3]}}}}
"""
SPREAD = f"""
services:
  app:
    image: {hosts.IMAGE}
    command: {IDLE}
    deploy: {{replicas: 3, placement: {{constraints: [node.zone == far]}}}}
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := hosts.missing():
        pytest.skip(reason)
    with hosts.lan(4) as site:
        cluster = Fleet(site, ("--taint-at", "100"))
        first, gateway, *others = site.hosts
        cluster.start_agent(first, "--init", "--zone", "near")
        token = eventually(lambda: cluster.run("token", check=False).stdout.strip(), "the first agent")
        cluster.start_agent(gateway, "--join", token, "--zone", "far", "--label", "gateway=true")
        eventually(lambda: len(cluster.ask("nodes")) == 2, "the second zone")
        for host in others:
            cluster.start_agent(host, "--join", token, "--zone", "far")
        cluster.await_everyone()
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


def test_a_large_transfer_and_a_command_cross_a_gateway_whole(cluster):
    cluster.deploy("shop", SHOP, "--zone", "near", "--wait")
    make = "head -c 20000000 /dev/urandom > /tmp/big; md5sum < /tmp/big"
    digest = cluster.run(
        "exec", "shop", "web", "--via", f"{cluster.hosts[0].ip}:7400", "--", "sh", "-c", make
    ).stdout
    fetch = "wget -qO- http://web:8080/big | md5sum"
    assert cluster.run("exec", "shop", "client", "--", "sh", "-c", fetch).stdout == digest


def test_a_host_whose_cable_keeps_failing_loses_its_work_for_good(cluster):
    *steady, loose = cluster.hosts[1:]

    def taints():
        return next(node["taints"] for node in cluster.ask("nodes") if node["name"] == loose.name)

    def cuts_seen():
        return (loose.home / "agent.log").read_text().count("is lost")

    cluster.deploy("spread", SPREAD, "--wait")
    for keeps_its_work in (True, False):
        assert containers_of(loose, "spread")
        seen = cuts_seen()
        loose.cut_off()
        try:
            cluster.await_exactly("spread", 3, among=steady)
            eventually(lambda seen=seen: cuts_seen() > seen, "it to miss the others too")
        finally:
            loose.reconnect()
        cluster.await_everyone()
        cluster.await_exactly("spread", 3)
        assert bool(containers_of(loose, "spread")) == keeps_its_work
    assert "flapping" in str(taints())
