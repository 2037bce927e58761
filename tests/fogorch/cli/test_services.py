"""The daemons as systemd services. systemd does not run here, so its tools and its socket stand in for it."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tomllib

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from fogorch.cli.demo.cluster import free_port
from fogorch.rpc import channels
from fogorch.security.config import Config
from fogorch.security.identity import ANY_NODE
from tests.support.fleet import FOGORCH, PATIENCE_S
from tests.support.users import User

GRAPH = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns"><graph><node id="a"/></graph></graphml>'


@pytest.fixture
def as_root(tmp_path, namespaces):
    """Runs a command that sees a folder of the test's in place of the machine's units."""
    if not shutil.which("systemd-analyze"):
        pytest.skip("units are checked with systemd's tools (Debian: systemd)")
    (tmp_path / "units").mkdir()
    private = 'mount --bind units /etc/systemd/system; mount -t tmpfs run /run; exec "$@"'

    def run(*argv):
        done = subprocess.run(
            ["unshare", "--mount", "sh", "-ec", private, "sh", *argv],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("daemon", ["agent", "controller", "sdn"])
def test_install_joins_and_enables_a_sound_unit_and_uninstall_undoes_it(as_root, user, tmp_path, daemon):
    joining = ["--init"] if daemon == "agent" else ["--join", user.run("token", f"--{daemon}").stdout.strip()]
    flags, unit = ("--settings", "100% $odd.toml"), f"fogorch-{daemon}.service"
    assert "will start" in as_root(*FOGORCH, daemon, "install", *flags, "--data-dir", "my state", *joining)
    as_root(*FOGORCH, daemon, "install", *flags, "--name", "box")
    assert tomllib.loads((tmp_path / flags[1]).read_text()) == {
        "format": 1,
        daemon: {"data_dir": str(tmp_path / "my state"), "name": "box"},
    }
    assert as_root("systemd-analyze", "verify", unit) == ""
    assert as_root("systemctl", "is-enabled", unit) == "enabled\n"
    as_root("systemd-analyze", "security", "--offline=true", "--threshold=50", unit)
    as_root("unshare", "--net", *FOGORCH, daemon, "uninstall", *flags)
    assert not [path for path in (tmp_path / "units").rglob("*") if not path.is_dir()]
    assert list((tmp_path / "my state").glob("*.toml"))


def test_the_agents_unit_allows_what_it_does_and_keeps_its_engine(as_root, tmp_path):
    install = (*FOGORCH, "agent", "install", "--settings", "s.toml", "--data-dir", "state")
    engine = {"DOCKER_HOST": f'unix://{tmp_path}/100% "odd".sock', "DOCKER_CONFIG": str(tmp_path)}
    as_root("env", *(f"{name}={value}" for name, value in engine.items()), *install, "--init")
    first = (tmp_path / "units/fogorch-agent.service").read_text()
    as_root("env", "-u", "DOCKER_HOST", "-u", "DOCKER_CONFIG", *install)
    assert (tmp_path / "units/fogorch-agent.service").read_text() == first
    words = set(first.replace("CapabilityBoundingSet=", "").split())
    assert {"CAP_MKNOD", "CAP_SYS_RESOURCE", "User=root"} <= words
    assert not [word for word in words if word.startswith(("ProtectHome", "ProtectSystem", "Private"))]
    assert first.count("Environment=") == 2


def test_purge_deletes_only_what_is_the_agents(as_root, tmp_path):
    agent = ("unshare", "--net", *FOGORCH, "agent")
    (tmp_path / "s.toml").write_text("[agent]\ndata_dir = 'home'\nruntime = 'process'\n[sdn]\nname = 'x'\n")
    as_root(*FOGORCH, "agent", "install", "--settings", "s.toml", "--init")
    (tmp_path / "home/thesis.txt").touch()
    as_root(*agent, "uninstall", "--settings", "s.toml", "--purge")
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["thesis.txt"]
    assert tomllib.loads((tmp_path / "s.toml").read_text()) == {"format": 1, "sdn": {"name": "x"}}


def test_purge_is_never_a_setting_and_never_goes_with_another_action(stranger):
    assert "only with" in stranger.error("agent", "--data-dir", "a", "--purge", status=2)
    settings = stranger.write("s.toml", "[agent]\npurge = true")
    assert "no setting" in stranger.error("agent", "check", "--settings", settings, status=2)


class Service:
    def __init__(self, folder, daemon, settings):
        self.settings, self.log = folder / f"{daemon}.toml", folder / f"{daemon}.log"
        self.settings.write_text(f"[{daemon}]\ndata_dir = '{daemon}'\n{settings}\n")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind("")
        self.socket.settimeout(PATIENCE_S / 2)
        with self.log.open("wb") as log:
            stream = os.fstat(log.fileno())
            env = os.environ | {
                "NOTIFY_SOCKET": f"@{self.socket.getsockname()[1:].decode()}",
                "WATCHDOG_USEC": "900000",
                "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
            }
            self.process = subprocess.Popen(
                [*FOGORCH, daemon, "--settings", self.settings], env=env, stderr=log
            )

    def hear(self, *messages):
        """In this order, with only the watchdog's in between."""
        for message in messages:
            while (heard := self.socket.recv(4096).decode().split("\n")[0]) != message:
                assert heard == "WATCHDOG=1", self.log.read_text()

    def signal(self, number):
        """A queue that is full of the watchdog's messages would have no room for the answer."""
        while select.select([self.socket], [], [], 0)[0]:
            self.socket.recv(4096)
        self.process.send_signal(number)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.socket.close()


@pytest.mark.parametrize("daemon", ["controller", "sdn"])
def test_a_daemon_reports_its_state_to_systemd(user, tmp_path, daemon):
    (tmp_path / "net.graphml").write_text(GRAPH)
    own = f"listen = '127.0.0.1:{free_port()}'" if daemon == "controller" else "graphml = 'net.graphml'"
    token = user.run("token", f"--{daemon}").stdout.strip()
    with contextlib.closing(Service(tmp_path, daemon, f"{own}\njoin = '{token}'")) as service:
        service.hear("READY=1", "WATCHDOG=1", "WATCHDOG=1")
        service.signal(signal.SIGHUP)
        service.hear("RELOADING=1", "READY=1")
        service.signal(signal.SIGTERM)
        service.hear("STOPPING=1")
        assert service.process.wait(PATIENCE_S) == 0


def test_an_agent_reloads_in_place_with_its_work_running_and_the_doctor_sees_it(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    user = User(tmp_path, tmp_path / "agent/admin.toml")

    def doctor(status):
        found = json.loads(user.run("doctor", "--settings", "agent.toml", "--json", status=status).stdout)
        return {finding["subject"]: finding["level"] for finding in found if finding["subject"] != "disk"}

    settings = f"listen = '{address}'\nruntime = 'process'\ninit = true\nmemory = '1G'\nfull_at = 100"
    with contextlib.closing(Service(tmp_path, "agent", settings)) as service:
        service.hear("READY=1", "WATCHDOG=1", "WATCHDOG=1")
        assert doctor(0)["agent"] == "ok"
        user.run(
            "deploy", user.write("a.yaml", "services: {a: {command: sleep 300}}"), "--name", "a", "--wait"
        )
        service.settings.write_text(service.settings.read_text() + "taint = 'lab'\n")
        service.signal(signal.SIGHUP)
        service.hear("RELOADING=1", "READY=1")
        assert {"name": "lab", "effect": "refuse"} in user.ask("nodes")[0]["taints"]
        assert [event["kind"] for event in user.ask("events", "a")].count("started") == 1
        user.run("rm", "a", "--wait")
        assert doctor(0) == {"clock": "ok", "certificates": "warning", "agent": "ok", "peers": "ok"}
        service.signal(signal.SIGTERM)
        service.hear("STOPPING=1")
        assert service.process.wait(PATIENCE_S) == 0
    assert doctor(1)["agent"] == "fault"
    assert {line[:3] for line in service.log.read_text().splitlines()} == {"<4>", "<6>"}


def test_a_node_answers_grpcs_health_checks_and_describes_itself(shared_cluster):
    cluster, _ = shared_cluster
    tls = channels.mutual_tls(Config.read(cluster.folder / "a/admin.toml").credentials)
    with grpc.secure_channel(cluster.addresses["b"], tls, channels.channel_options(ANY_NODE)) as channel:
        for service in ("", "fogorch.v1.Control"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        contract = ProtoReflectionDescriptorDatabase(channel)
        assert {"fogorch.v1.Control", "grpc.health.v1.Health"} <= {*contract.get_services()}
        assert contract.FindFileContainingSymbol("fogorch.v1.Control").name == "fogorch/v1/control.proto"


def test_the_shell_completes_commands_and_flags(stranger):
    def complete(words):
        stranger.env |= {
            "_FOGORCH_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return stranger.run().stdout.split()

    assert complete("fogorch d") == ["demo", "deploy", "drain", "doctor"]
    assert complete("fogorch agent --li") == ["--listen"]
