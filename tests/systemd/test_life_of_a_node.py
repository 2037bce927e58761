"""One node from the installation guide to `agent uninstall`, on Debian 13. The tests run in order."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.box import IP, booted
from tests.support.fleet import holding

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
MIB = 2**20
SERVICES = ["db", "valve", "web", "worker"]
FAST = "--sample-every 1s --step 2s --learn-for 1m"
ON_CUE = "until rm /tmp/go 2>/dev/null; do sleep 1; done"
TRACES = """
    iptables-save | grep -i fogorch || true
    ip route show table all | grep -E '^local 2[45][0-9].* dev lo ' || true
    systemctl list-units --all --no-legend 'fogorch*'
    find /etc/systemd /run/systemd /sys/fs/cgroup -name 'fogorch-agent*' -not -path '*/propagate/*'
    pgrep -af '[/]opt/fogorch' | grep -v pgrep || true
"""


@pytest.fixture(scope="module")
def box():
    with booted() as box:
        wheels = box.home / "dist"
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", wheels, ROOT], check=True
        )
        box.put(wheels, "/root")
        # It cannot download, so fogorch's dependencies stay.
        box.sh("/opt/fogorch/bin/pip uninstall -qy fogorch; rm /usr/local/bin/fogorch")
        section = (ROOT / "docs/guides/install.md").read_text().partition("## Run a cluster")[2]
        install, found, *_ = re.findall(r"```sh\n(.*?)```", section, flags=re.DOTALL)
        assert "fogorch-agent.service runs" in box.sh(install + found.replace("10.0.0.5", IP))
        (box.home / "admin.toml").write_text(box.sh("cd /var/lib/fogorch; cat admin.toml; rm admin.toml"))
        box.sh(f"fogorch agent install {FAST}")
        box.env["PASSWORD"] = "sesame"
        box.fogorch("deploy", Path(__file__).with_name("shop"), "--wait")
        yield box


def container(service):
    return f"$(docker ps -qf label=fogorch.service={service})"


def cgroup_file(service, name):
    return f"/sys/fs/cgroup/system.slice/docker-{container(service)}*.scope/{name}"


def figures(box, service, name):
    words = box.sh(f"cat {cgroup_file(service, name)}").split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def running(box):
    return sorted(box.sh("""docker ps --format '{{.Label "fogorch.service"}}'""").split())


def deploy(box, name, script, **limits):
    service = {"image": "busybox:local", "init": True, "command": ["sh", "-c", script]}
    (file := box.home / f"{name}.yaml").write_text(
        json.dumps({"services": {name: service | {"deploy": {"resources": {"limits": limits}}}}})
    )
    box.fogorch("deploy", file, "--name", name, "--wait")


def cue(box, service):
    """Not with `docker exec`, whose own work would be charged to the container."""
    box.sh(f"touch /proc/$(docker inspect -f '{{{{.State.Pid}}}}' {container(service)})/root/tmp/go")


def row(box, command, stack, service, *flags):
    return next((row for row in box.ask(command, stack, *flags) if row["service"] == service), {})


def boots(box):
    """What the database has stored: a line for each start, with its secret. Nothing while it is down."""
    return box.sh(f"docker exec {container('db')} cat /data/boots", check=False)


def warnings(box):
    return box.sh("journalctl -u fogorch-agent -p warning -o cat")


def test_the_estimate_of_cpu_comes_down_and_that_of_memory_waits_for_a_day(box):
    """By its chart alone, the idle database gets 0.03 cores and all of its limit of 512 MiB."""

    def reserved():
        return row(box, "advise", "shop", "db")["reserved"]

    box.wait_for(lambda: reserved()["cpu"] < 0.01, "the estimate")
    assert reserved()["memory"] == 512 * MIB


def test_top_is_within_a_tenth_of_the_cgroups_own_figures(box):
    memory, shown = figures(box, "db", "memory.stat"), row(box, "top", "shop", "db")["used"]["memory"]
    print(f"memory: top {shown / MIB:.2f} MiB, cgroup {(memory['anon'] + memory['shmem']) / MIB:.2f} MiB")
    assert 40 * MIB < shown == pytest.approx(memory["anon"] + memory["shmem"], rel=0.1)

    deploy(box, "spins", "while :; do :; done", cpus="0.1")
    reading = f"cut -d' ' -f1 /proc/uptime; head -1 {cgroup_file('spins', 'cpu.stat')} | cut -d' ' -f2"
    began_s, before_us, ended_s, after_us = map(
        float, box.sh(f"sleep 8; {reading}; sleep 20; {reading}").split()
    )
    cores = (after_us - before_us) / 1e6 / (ended_s - began_s)
    shown = row(box, "top", "spins", "spins", "--over", "20s")["used"]["cpu"]
    box.fogorch("rm", "spins", "--wait")
    print(f"cpu: top {shown:.4f}, cgroup {cores:.4f}")
    assert shown == pytest.approx(cores, rel=0.1)


def test_the_doctor_finds_nothing_wrong_and_sees_what_the_agent_measures(box):
    box.wait_for(lambda: running(box) == SERVICES and len(box.ask("top", "shop")) == 4, "a sample")
    findings = json.loads(box.sh("DOCKER_HOST=unix:///of/this/shell fogorch doctor --json"))
    assert {finding["level"] for finding in findings} == {"ok"}
    assert "the agent measures 4 of its 4 containers" in [finding["text"] for finding in findings]
    assert not re.search("setup|unmeasured|Traceback", warnings(box))


def test_the_watchdog_is_exempt_from_the_oom_killer(box):
    assert box.sh("cat /proc/$(pgrep -f '[w]atchdog.py')/oom_score_adj") == "-1000"


def test_the_unit_lets_the_agent_make_devices_and_write_wherever_docker_may_keep_its_files(box):
    trial = "mknod /dev/trial c 1 3; touch /home/trial /usr/local/trial; test -d /lib/modules/%v -a -d $HOME"
    unit = box.sh("grep -vE '^(Exec|Type|Restart|Watchdog)' /etc/systemd/system/fogorch-agent.service")
    (file := box.home / "trial.service").write_text(
        f"{unit}\n[Service]\nType=oneshot\nExecStart=sh -euc '{trial}'\n"
    )
    box.put(file, "/run/systemd/system/trial.service")
    assert box.sh("systemctl start trial && echo allowed") == "allowed"


def test_reserving_cpu_is_never_worse(box):
    reserved, unreserved = (
        int(box.sh(f"cat {cgroup_file(name, 'cpu.weight')}")) for name in ("worker", "db")
    )
    assert reserved >= unreserved


def test_a_service_on_an_internal_network_gets_a_bundled_file_from_another_group(box):
    assert box.sh(f"docker exec {container('worker')} timeout 30 wget -qO- http://web") == "hello"


def test_a_planted_leak_is_found(box):
    leak = "for n in $$(seq 10); do dd if=/dev/zero bs=16M count=1 | sleep 9999 & sleep 1; done; wait"
    deploy(box, "leaks", f"{ON_CUE}; {leak}")
    box.wait_for(lambda: row(box, "top", "leaks", "leaks").get("detector") == "normal", "its detector", 900)
    cue(box, "leaks")
    found = box.wait_for(
        lambda: [e["anomaly"] for e in box.ask("events", "leaks") if e["anomaly"]], "an alarm"
    )
    box.fogorch("rm", "leaks", "--wait")
    assert "memory" in [anomaly["kind"] for anomaly in found]
    assert "anomaly: " in warnings(box)


def test_every_kill_for_want_of_memory_is_named(box):
    """Docker alone misses about half of them."""

    def exits():
        return [event["message"] for event in box.ask("events", "greedy") if event["kind"] == "exited"]

    deploy(box, "greedy", f"{ON_CUE}; exec dd if=/dev/zero of=/dev/null bs=100M count=1", memory="20M")
    for count in range(8):
        box.wait_for(lambda: "greedy" in running(box), "it to start again")
        cue(box, "greedy")
        box.wait_for(lambda count=count: len(exits()) > count, "it to be killed")
    said, kinds = exits(), {event["kind"] for event in box.ask("events", "greedy")}
    box.fogorch("rm", "greedy", "--wait")
    assert said == ["greedy/greedy/0: ran out of memory"] * 8
    assert "ran out of memory" in warnings(box)
    assert "shedding" not in kinds


def test_a_reservation_holds_when_the_whole_machine_runs_out_of_memory(box):
    """The service that has it is the largest by far, so the kernel would otherwise choose it first."""

    def start(name, service):
        light = {"x-fogorch": {"radar": {"memory": 0}}}
        (file := box.home / f"{name}.yaml").write_text(json.dumps({"services": {name: service | light}}))
        box.fogorch("deploy", file, "--name", name)

    def kills():
        return int(box.sh("grep oom_kill /proc/vmstat").split()[1])

    def offered():
        return [event["stack"] for event in box.ask("events") if event["kind"] == "shedding"]

    start("cache", holding(700, reserved_mib=750))
    box.wait_for(lambda: "cache" in running(box), "it to start")
    box.wait_for(lambda: figures(box, "cache", "memory.stat")["anon"] > 699 * MIB, "it to fill its memory")
    pids = box.sh(f"cat {cgroup_file('cache', 'cgroup.procs')}").split()
    assert int(box.sh(f"cat /proc/{pids[0]}/oom_score_adj")) < -300
    assert int(box.sh(f"cat {cgroup_file('cache', 'memory.low')}")) == 750 * MIB
    low = "cat /sys/fs/cgroup/system.slice/memory.low"
    box.wait_for(lambda: int(box.sh(low)) >= 750 * MIB, "its slice to cover that")

    before, agent = kills(), box.sh("systemctl show -P MainPID fogorch-agent")
    start("hog", holding(350, 350, 350, 350, 1))
    box.wait_for(lambda: kills() > before and offered(), "a kill, and an offer", 600)
    left, first = box.sh(f"cat {cgroup_file('cache', 'cgroup.procs')}").split(), offered()[0]
    print(box.sh("dmesg | grep 'Killed process'"), box.fogorch("events", "hog"), sep="\n")
    box.fogorch("rm", "hog", "--wait")
    box.fogorch("rm", "cache", "--wait")
    assert (left, first) == (pids, "hog")
    assert box.sh("systemctl show -P MainPID fogorch-agent") == agent


@pytest.mark.parametrize("how", ["reboot", "reset"], ids=["reboot", "power cut"])
def test_it_all_runs_again_with_its_data(box, how):
    before = box.wait_for(lambda: boots(box), "its first line")
    if how == "reset":  # A power cut often leaves this in a file that was growing.
        box.sh(f"head -c 512 /dev/zero >>$(docker inspect -f '{{{{.LogPath}}}}' {container('db')}); sync")
    box.boot(how)
    now = box.sh("cat /proc/sys/kernel/random/boot_id")
    box.wait_for(lambda: boots(box) == f"{before}\n{now} sesame", "its data and its secret")
    box.wait_for(lambda: running(box) == SERVICES, "every service", 120)


def test_logs_go_on_after_a_power_cut(box):
    assert box.sh("cat /proc/sys/kernel/random/boot_id") in box.fogorch("logs", "shop", "db")


def test_uninstall_leaves_only_the_data_and_what_runs(box):
    assert re.search(r"FOGORCH.*^local 2", box.sh(TRACES), flags=re.DOTALL | re.MULTILINE)
    before, data = running(box), boots(box)
    assert "stops as its lease ends: shop/valve/0." in box.sh("fogorch agent uninstall")
    box.wait_for(lambda: not box.sh(TRACES), "systemd to forget the unit", 10)
    assert running(box) == [service for service in before if service != "valve"]
    (secrets,) = box.sh("find /dev/shm -mindepth 1 -maxdepth 1").split()
    assert secrets in box.sh(f"docker inspect {container('db')}")
    assert boots(box) == data != ""


def test_a_purge_leaves_nothing(box):
    box.sh("fogorch agent uninstall --purge")
    rest = """
        docker ps -aq; docker volume ls -q; docker network ls -qf type=custom
        find /dev/shm /etc /var /run -ipath '*fogorch*' -not -path '*/propagate/*'
    """
    assert box.sh(TRACES + rest) == ""
