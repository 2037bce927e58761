"""Measured on real Docker engines, with `tc`: what files cost on slow, broken and metered links.

Times run from the start of `fogorch deploy` until the container runs. Bytes are whole frames on one host's
link, in both directions, and include the fleet's probes and gossip.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import psutil

from benchmarks._figures import peak_mb
from tests.support import hosts
from tests.support.fleet import IDLE, Fleet, containers_of, eventually

MIB = 2**20
SLOW_BYTES_PER_S, SMALL_BYTES, CUT_S = 30_000, 5 * MIB, 15
STACK = f"""
services:
  web:
    image: {hosts.IMAGE}
    command: {IDLE}
    volumes: ["./site:/site:ro"]
    deploy: {{mode: global, placement: {{constraints: [%s]}}}}
"""
TILL = f"""
services:
  till:
    image: {hosts.IMAGE}
    command: {IDLE}
    x-fogorch: {{on_loss: fence}}
    deploy: {{placement: {{constraints: [node.name == h3]}}}}
"""

Figures = dict[str, object]


@contextmanager
def zones(*names: str) -> Iterator[Fleet]:
    """A host in each of these zones. The first is the home of every stack, and the user talks to it."""
    with hosts.lan(len(names)) as site:
        fleet, way_in = Fleet(site, ("--taint-at", "100", "--full-at", "100")), ["--init"]
        for host, zone in zip(site.hosts, names, strict=True):
            fleet.start_agent(host, *way_in, "--zone", zone)
            way_in = ["--join", eventually(lambda: fleet.run("token", check=False).stdout.strip(), "a token")]
        fleet.await_everyone()
        fleet.env["FOGORCH_VIA"] = f"{site.hosts[0].ip}:7400"
        (site.home / "site").mkdir()
        yield fleet


def slow_down(fleet: Fleet, host: hosts.Host) -> None:
    """Its queue holds ten seconds, as that of a cheap router does."""
    shaper = ["root", "tbf", "rate", f"{8 * SLOW_BYTES_PER_S}bit", "burst", "3000", "latency", "10s"]
    fleet.site.run(["tc", "qdisc", "add", "dev", host.name, *shaper], check=True)
    host.run(["tc", "qdisc", "add", "dev", "eth0", *shaper], check=True)


def carried_bytes(host: hosts.Host) -> int:
    shown = host.run(["ip", "-json", "-stats", "link", "show", "eth0"], capture_output=True, check=True)
    counts = json.loads(shown.stdout)[0]["stats64"]
    return int(counts["rx"]["bytes"] + counts["tx"]["bytes"])


def fill(fleet: Fleet, size_bytes: int) -> str:
    """Writes one file of random bytes, and returns its digest."""
    digest = hashlib.sha256()
    with (fleet.site.home / "site/data").open("wb") as file:
        for _ in range(size_bytes // MIB):
            digest.update(block := os.urandom(MIB))
            file.write(block)
    return digest.hexdigest()


def deploy(fleet: Fleet, where: str, *flags: str) -> subprocess.Popen[bytes]:
    (file := fleet.site.home / "shop.yaml").write_text(STACK % where)
    deploying: subprocess.Popen[bytes] = fleet.popen(
        "deploy", file, "--name", "shop", "--no-pin", *flags, stdout=sys.stderr
    )
    return deploying


def await_running(host: hosts.Host, besides: str = "") -> str:
    def new() -> str:
        return next((c["Id"] for c in containers_of(host, "shop") if c["Id"] != besides), "")

    return str(eventually(new, f"the files to reach {host.name}", 0.2, patience_s=900))


def check_content(host: hosts.Host, digest: str) -> None:
    output = host.docker.containers.get(await_running(host)).exec_run("sha256sum /site/data").output
    assert output.split()[0].decode() == digest, output


def against_the_link(took_s: float, size_bytes: int) -> Figures:
    return {
        "seconds": round(took_s, 1),
        "times_the_links_time": round(took_s * SLOW_BYTES_PER_S / SMALL_BYTES, 3),
        "times_the_size": round(size_bytes / SMALL_BYTES, 3),
    }


def slow() -> Figures:
    """Inside a zone with `lan` timing, to a node that holds a lease."""
    with zones("shop", "shop", "shop") as fleet:
        far, digest = fleet.hosts[2], fill(fleet, SMALL_BYTES)
        fleet.deploy("till", TILL, "--wait", "--no-pin")
        (till,) = containers_of(far, "till")
        slow_down(fleet, far)
        before = carried_bytes(far)
        time.sleep(15)
        idle_bytes_per_s, before = (carried_bytes(far) - before) / 15, carried_bytes(far)
        began_at, deploying = time.monotonic(), deploy(fleet, "node.name == h3")
        await_running(far)
        took_s, size_bytes = time.monotonic() - began_at, carried_bytes(far) - before
        assert deploying.wait() == 0
        check_content(far, digest)
        return against_the_link(took_s, size_bytes) | {
            "times_the_size_without_idle_traffic": round(
                (size_bytes - idle_bytes_per_s * took_s) / SMALL_BYTES, 3
            ),
            "nodes_lost": sum(event["kind"] == "node-lost" for event in fleet.ask("events")),
            "lease_held": [each["Id"] for each in containers_of(far, "till")] == [till["Id"]],
        }


def _through_gaps(*flags: str) -> Figures:
    with zones("cloud", "shop") as fleet:
        far, digest, gaps_s = fleet.hosts[1], fill(fleet, SMALL_BYTES), 0.0
        slow_down(fleet, far)
        before, began_at, deploying = (
            carried_bytes(far),
            time.monotonic(),
            deploy(fleet, "node.zone == shop", *flags),
        )
        for _ in range(3):
            time.sleep(30)
            far.cut_off()
            time.sleep(CUT_S)
            far.reconnect()
            gaps_s += CUT_S
        time.sleep(30)
        killed_at = time.monotonic()
        fleet.kill_agent(far)
        fleet.start_agent(far)
        listens = ["busybox", "nc", "-w", "1", far.ip, "7400", "-e", "true"]
        eventually(lambda: not far.run(listens, capture_output=True).returncode, "the agent")
        gaps_s += time.monotonic() - killed_at
        await_running(far)
        figures = against_the_link(time.monotonic() - began_at - gaps_s, carried_bytes(far) - before)
        assert deploying.wait() == 0
        check_content(far, digest)
        return figures | {"gaps_s": round(gaps_s, 1)}


def cuts() -> Figures:
    """From zone to zone, with the link cut three times and the agent killed once."""
    return _through_gaps("--zone", "cloud")


def upload() -> Figures:
    """The same, but from the user straight to the zone behind the link."""
    return _through_gaps("--zone", "shop", "--via", "10.77.0.2:7400")


def rate() -> Figures:
    with zones("cloud", "shop") as fleet:
        far = fleet.hosts[1]
        fill(fleet, 8 * MIB)
        fleet.run("zone", "set", "shop", "--rate", "200kB/s")
        before, deploying = carried_bytes(far), deploy(fleet, "node.zone == shop", "--zone", "cloud")
        eventually(lambda: carried_bytes(far) > before + MIB // 2, "the transfer")
        before, began_at = carried_bytes(far), time.monotonic()
        time.sleep(30)
        bytes_per_s = (carried_bytes(far) - before) / (time.monotonic() - began_at)
        await_running(far)
        assert deploying.wait() == 0
        return {"limit_kb_per_s": 200, "kb_per_s": round(bytes_per_s / 1000, 1)}


def edit() -> Figures:
    """One line of a folder of 100 MB, in a thousand text files."""
    with zones("cloud", "shop") as fleet:
        rng, (near, far), container, moved = Random(1), fleet.hosts, "", []
        for number in range(1000):
            (fleet.site.home / f"site/{number}.txt").write_text(rng.randbytes(50_000).hex("\n", 40))
        for number in range(4):
            before = carried_bytes(near), carried_bytes(far)
            assert deploy(fleet, "node.zone == shop", "--zone", "cloud").wait() == 0
            container = await_running(far, besides=container)
            moved.append(
                [round((carried_bytes(h) - old) / 1000) for h, old in zip((near, far), before, strict=True)]
            )
            lines = (path := fleet.site.home / f"site/{300 * number}.txt").read_text().split("\n")
            path.write_text("\n".join([*lines[:600], "a changed line", *lines[601:]]))
            time.sleep(8)
        return {
            "first_kb_to_the_shop": moved[0][1],
            "edits_kb_to_the_shop": [to_shop for _, to_shop in moved[1:]],
            "edits_kb_from_the_user": [both - to_shop for both, to_shop in moved[1:]],
        }


def once() -> Figures:
    """A zone of five nodes, which all run the service."""
    with zones("cloud", *["shop"] * 5) as fleet:
        cloud, *shop = fleet.hosts
        digest = fill(fleet, size_bytes := 50 * MIB)
        before = carried_bytes(cloud)
        assert deploy(fleet, "node.zone == shop", "--zone", "cloud").wait() == 0
        for host in shop:
            check_content(host, digest)
        return {"times_the_size_over_the_uplink": round((carried_bytes(cloud) - before) / size_bytes - 1, 3)}


def memory() -> Figures:
    """1 GiB goes from the user to one agent, and from there to another zone, where it is unpacked."""
    with zones("cloud", "shop") as fleet:
        digest, agents = (
            fill(fleet, 1024 * MIB),
            [psutil.Process(agent.pid) for agent in fleet.agents.values()],
        )
        time.sleep(15)
        for agent in agents:
            Path(f"/proc/{agent.pid}/clear_refs").write_text("5")  # That resets the peak.
        before, began_at = list(map(peak_mb, agents)), time.monotonic()
        deploying = deploy(fleet, "node.zone == shop", "--zone", "cloud")
        _, status, usage = os.wait4(deploying.pid, 0)
        uploaded_s = time.monotonic() - began_at
        assert status == 0
        await_running(fleet.hosts[1])
        took_s = time.monotonic() - began_at
        check_content(fleet.hosts[1], digest)
        sender, receiver = (peak_mb(agent) - old for agent, old in zip(agents, before, strict=True))
        return {
            "added_mb": {"sender": sender, "receiver": receiver},
            "clients_peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
            "upload_s": round(uploaded_s),
            "seconds": round(took_s),
        }


def main() -> None:
    cases = {case.__name__: case for case in (slow, cuts, upload, rate, edit, once, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"By default all of {', '.join(cases)}.")
    names = parser.parse_args().cases or list(cases)
    if why := hosts.missing() or next(
        (f"there is no case {name}" for name in names if name not in cases), ""
    ):
        sys.exit(why)
    for name in names:
        print(json.dumps({name: cases[name]()}), flush=True)


if __name__ == "__main__":
    main()
