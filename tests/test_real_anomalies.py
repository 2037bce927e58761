"""Monitoring on real Docker engines, at a pace of two rows a second. Each agent offers one core and 1 GiB."""

import json
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import hosts
from tests.support.fleet import eventually, fleet, replicated

pytestmark = pytest.mark.engines

MIB = 2**20
FAST = ("--sample-every", "0.25s", "--step", "0.5s", "--learn-for", "15s")
SHARE = ("--cpus", "1", "--memory", "1G", "--taint-at", "disk=100", "--metrics", "0.0.0.0:9400")
LISTENER = """
import http.server, socket, sys, threading

class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(204)
        self.end_headers()

def swallow(server):
    while True:
        with server.accept()[0] as flood:
            while flood.recv(1 << 20):
                pass

hangs = socket.create_server(("", 9002))
threading.Thread(target=swallow, args=[socket.create_server(("", 9001))], daemon=True).start()
http.server.HTTPServer(("", 9000), Hook).serve_forever()
"""


def service(name, misdeed, extension, node="h1"):
    """It idles until it finds /tmp/go."""
    idle = "until rm /tmp/go; do sleep 0.3; done 2>/dev/null"
    script = f"trap 'exit 0' TERM; {idle}; ({misdeed}) & sleep 9999 & wait"
    placement = {"constraints": [f"node.name == {node}"]}
    spec = {"image": hosts.IMAGE, "command": ["sh", "-c", script], "deploy": {"placement": placement}}
    return {name: spec | {"x-fogorch": extension}}


def deploy(cluster, stack, services):
    cluster.deploy(stack, json.dumps({"services": services}), "--wait")


def container(cluster, name):
    return next(
        c for host in cluster.hosts for c in host.docker.containers.list(filters={"name": f".{name}."})
    )


def go(cluster, name):
    """Not with `docker exec`, whose own work would be charged to the container."""
    Path(f"/proc/{container(cluster, name).attrs['State']['Pid']}/root/tmp/go").touch()


def all_normal(cluster):
    return [row["detector"] for row in cluster.ask("top", "shop")] == ["normal"] * 4


@pytest.fixture(scope="module")
def cluster():
    if reason := hosts.missing():
        pytest.skip(reason)
    with fleet(2, *FAST, *SHARE) as cluster:
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


def test_a_leak_a_spin_and_a_flood_are_each_named_and_handled_once_and_the_neighbour_is_left_alone(cluster):
    told = cluster.site.home / "webhooks"
    with told.open("w") as log:
        cluster.site.popen([sys.executable, "-c", LISTENER], stdout=log)
    here = cluster.site.ip
    hook, hanging = ({"webhook": f"http://{here}:{port}/"} for port in (9000, 9002))
    leak = "for n in $$(seq 20); do dd if=/dev/zero bs=8M count=1 | sleep 999 & sleep 0.3; done"
    flood = f"for n in $$(seq 100); do head -c 1000000 /dev/zero; sleep 0.1; done | nc {here} 9001"
    deploy(
        cluster,
        "shop",
        service("leaks", leak, hanging | {"on_anomaly": {"memory": ["webhook", "restart"]}})
        | service("spins", "timeout 6 sh -c 'while :; do :; done'", hook | {"on_anomaly": "webhook"})
        | service("floods", flood, hook | {"on_anomaly": {"net_out": "webhook"}})
        | service("quiet", "true", {"on_anomaly": "restart"}),
    )
    eventually(lambda: all_normal(cluster), "the models", 1, patience_s=300)  # The worker may be throttled.
    for name in ("leaks", "spins", "floods"):
        go(cluster, name)

    def anomalies():
        found = (event["anomaly"] for event in cluster.ask("events", "shop") if event["anomaly"])
        return {anomaly["service"]: anomaly for anomaly in reversed(list(found))}

    eventually(lambda: len(anomalies()) == 3, "three anomalies")
    eventually(lambda: all_normal(cluster), "calm")
    kinds = {name: anomaly["kind"] for name, anomaly in anomalies().items()}
    assert kinds == {"leaks": "memory", "spins": "cpu", "floods": "net_out"}
    assert anomalies()["spins"]["container"] == container(cluster, "spins").name
    posted = sorted(json.loads(line)["anomaly"]["service"] for line in told.read_text().splitlines())
    assert posted == ["floods", "spins"]
    restarts = {task["service"]: task["restarts"] for task in cluster.ask("ps", "shop")}
    assert restarts == {"leaks": 1, "spins": 0, "floods": 0, "quiet": 0}
    cluster.run("rm", "shop", "--wait")


def test_a_loaded_host_is_tainted_loses_the_next_auction_and_recovers(cluster):
    def taints():
        return {node["name"]: [taint["name"] for taint in node["taints"]] for node in cluster.ask("nodes")}

    def winners(stack):
        cluster.deploy(stack, replicated(4), "--wait")
        found = {task["node"] for task in cluster.ask("ps", stack)}
        cluster.run("rm", stack, "--wait")
        return found

    deploy(cluster, "load", service("hog", "dd if=/dev/zero bs=700M count=1 | sleep 999", {}))
    go(cluster, "hog")
    eventually(lambda: taints() == {"h1": ["memory"], "h2": []}, "the taint")
    assert "memory:avoid" in cluster.run("nodes").stdout
    assert winners("while-loaded") == {"h2"}
    cluster.run("rm", "load", "--wait")
    eventually(lambda: taints() == {"h1": [], "h2": []}, "the taint to clear")
    assert winners("afterwards") == {"h1", "h2"}


def test_files_count_as_disk_and_not_as_memory_in_top_and_for_prometheus(cluster):
    work = "dd if=/dev/zero of=/file bs=1M count=200; for n in 1 2 3; do cat /file >/dev/null; done"
    deploy(
        cluster, "files", service("reader", f"{work}; dd if=/dev/zero bs=30M count=1 | sleep 999", {}, "h2")
    )
    go(cluster, "reader")

    def settled():
        used = next((row["used"] for row in cluster.ask("top", "files")), {})
        return used if used.get("disk", 0) >= 200 * MIB and used["memory"] >= 30 * MIB else None

    assert eventually(settled, "the disk to be scanned")["memory"] < 40 * MIB
    assert cluster.ask("top", "files", "--over", "1h")[0]["peak"]["memory"] < 40 * MIB

    argv = ["busybox", "wget", "-Y", "off", "-qO-", f"http://{cluster.hosts[1].ip}:9400/metrics"]
    text = cluster.site.run(argv, capture_output=True, text=True, check=True).stdout
    samples = {
        sample.name: sample for family in text_string_to_metric_families(text) for sample in family.samples
    }
    memory = samples["fogorch_container_memory_used_bytes"]
    assert memory.labels == {"node": "h2", "stack": "files", "service": "reader", "replica": "0"}
    assert 30 * MIB < memory.value < 40 * MIB
    assert samples["fogorch_host_memory_limit_bytes"].value == 2**30


def test_a_kill_for_want_of_memory_and_throttling_raise_estimates_and_cached_files_do_not(cluster):
    def limited(name, work, **limits):
        spec = service(name, work, {"radar": {"cpu": 0, "memory": 0}}, "h2")
        spec[name]["deploy"]["resources"] = {"limits": limits}
        return spec

    reads = "dd if=/dev/zero of=/file bs=1M count=100 conv=fsync; cat /file >/dev/null"
    deploy(
        cluster,
        "tight",
        limited("greedy", "dd if=/dev/zero of=/dev/null bs=400M count=1; kill $$$$", memory="150M")
        | limited("spins", "while :; do :; done", cpus="0.2")
        | limited("reader", reads, memory="200M"),
    )
    for name in ("reader", "greedy", "spins"):
        go(cluster, name)

    def advice():
        return {row["service"]: row for row in cluster.ask("advise", "tight")}

    def raised():
        return [e["message"] for e in cluster.ask("events", "tight") if e["kind"] == "estimate-raised"]

    eventually(lambda: len(raised()) == 2, "two estimates to be raised")
    eventually(lambda: advice()["reader"]["measured_s"], "the reader to be measured")
    found = advice()
    assert found["greedy"]["reserved"]["memory"] >= 0.99 * 150 * MIB / 4
    assert found["spins"]["reserved"]["cpu"] == pytest.approx(0.2, rel=0.05)
    assert found["reader"]["reserved"]["memory"] < 30 * MIB
    assert "raise its memory limit" in cluster.run("advise", "tight").stdout
    cluster.run("rm", "tight", "--wait")
