"""Real Open vSwitch bridges in a network namespace, and machines behind them in namespaces of their own.

`fogorch sdn` runs beside the switches, which dial it on loopback. That namespace can be a host too.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.hosts import _Machine

_CABLE = (sys.executable, "-I", "-S", Path(__file__).with_name("cable.py"))
_OVS_PROGRAMS = ("ovs-vswitchd", "ovsdb-server", "ovsdb-tool", "ovs-vsctl", "ovs-ofctl")
_PROGRAMS = (*_OVS_PROGRAMS, "ip", "nsenter", "busybox")


@cache
def missing():
    """Why real switches cannot run here, if that is so."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "real switches need root on Linux"
    if absent := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"real switches need {', '.join(absent)} (Debian: openvswitch-switch iproute2 busybox-static)"
    if not Path("/dev/net/tun").exists():
        return "real switches need /dev/net/tun"
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        return "real switches need the right to make namespaces"
    return None


class Rack(_Machine):
    def __init__(self, home, cleanup):
        super().__init__("rack", 254, home)
        cleanup.callback(self._dismantle)
        self.cables = {}
        self._cleanup = cleanup
        self._env = os.environ | dict.fromkeys(("OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR"), str(home))

    def start(self):
        # The kernel here must not answer for its own address on the switches' ports.
        quiet = "cd /proc/sys/net; echo 1 > ipv4/conf/all/arp_ignore; echo 1 > ipv4/conf/all/rp_filter"
        self.run(["sh", "-ec", quiet], check=True)
        self._ip("link set lo up")
        self.ovs("ovsdb-tool", "create")
        self._daemon("ovsdb-server", f"--remote=punix:{self.home}/db.sock")
        self.ovs("ovs-vsctl", "--retry", "--timeout=60", "--no-wait", "init")
        self._daemon("ovs-vswitchd", "--disable-system")

    def ovs(self, *argv):
        done = self.run(argv, env=self._env, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def add_switch(self, name):
        settings = "datapath_type=netdev fail_mode=secure protocols=OpenFlow13"
        self.ovs("ovs-vsctl", *f"add-br {name} -- set bridge {name} {settings}".split())

    def dial(self, *names):
        """Best done once the application listens: a switch that finds nobody waits up to 8 s to try again."""
        self.ovs("ovs-vsctl", *" ".join(f"-- set-controller {n} tcp:127.0.0.1:6653" for n in names).split())

    def add_cable(self, one, other, delay_ms):
        """Its ends are named like s1-s2 and s2-s1."""
        ends = {one: f"{one}-{other}", other: f"{other}-{one}"}
        cable = self.popen(
            [*_CABLE, *ends.values(), str(delay_ms)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._cleanup.callback(cable.stdin.close)
        with cable.stdout:
            assert cable.stdout.readline(), "the cable has no ends"
        self.cables[one, other] = cable
        for switch, port in ends.items():
            self._plug(switch, port)

    def add_machine(self, name, number, switch):
        machine = _Machine(name, number, self.home / name)
        self._cleanup.callback(machine._dismantle)
        self.attach(machine, switch)
        return machine

    def attach(self, machine, switch):
        self._ip(f"link add name {machine.name} type veth peer name eth0 netns {machine._anchor.pid}")
        machine.run([*_CABLE, "eth0"], check=True)
        machine._join([])
        self._plug(switch, machine.name)

    def set_port(self, port, state):
        self._ip(f"link set dev {port} {state}")

    def flows(self, switch):
        listed = self.ovs("ovs-ofctl", "-O", "OpenFlow13", "dump-flows", switch, "--no-stats", "--names")
        return sorted(map(str.strip, listed.splitlines()))

    def _plug(self, switch, port):
        self.set_port(port, "up")
        self.ovs("ovs-vsctl", "add-port", switch, port)

    def _daemon(self, *argv):
        with (self.home / f"{argv[0]}.log").open("ab") as log:
            self.popen(argv, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


@contextlib.contextmanager
def rack():
    with contextlib.ExitStack() as cleanup:
        # Not under TMPDIR: the path of a socket may be only 107 bytes long.
        made = Rack(
            Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ovs", dir="/tmp"))), cleanup
        )
        made.start()
        yield made
