"""A LAN of real hosts on one machine: a network namespace each, with a Docker engine of its own.

    with lan(3) as site:
        agent = site.hosts[0].popen(["fogorch", "agent", ...])
        site.hosts[0].power_off()

The namespaces have no names and the bridge lives in one of them, so runs never meet and the machine's own
network and firewall stay untouched. Files and process ids are shared with the machine.
"""

import contextlib
import ctypes
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import docker
import psutil

IMAGE = "busybox:local"
_WORKSTATION = 254
_PROGRAMS = ("dockerd", "ip", "bridge", "iptables", "nsenter", "unshare", "busybox")
_PATIENCE_S = 90
_SNIFFER = """
import os, socket
tap, size = socket.socket(socket.AF_PACKET, socket.SOCK_RAW), 0
tap.bind(("h1", 3))
print(flush=True)
while size < 8e6:
    size += os.write(1, tap.recv(2**17))
"""

Command = Sequence[str | Path]


@cache
def missing() -> str | None:
    """Why real hosts cannot run here, if that is so."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "real hosts need root on Linux"
    if absent := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"real hosts need {', '.join(absent)} (Debian: docker.io iproute2 iptables busybox-static)"
    if subprocess.run(["ldd", _busybox()], capture_output=True).returncode == 0:
        return "real hosts need a statically linked busybox (Debian: busybox-static)"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "real hosts need the right to make namespaces"
    return None


class _Machine:
    """A place on the LAN, where commands can run."""

    def __init__(self, name: str, number: int, home: Path) -> None:
        self.name = name
        self.ip = f"10.77.0.{number}"
        self.home = home
        self.docker_host = f"unix://{home}/docker.sock"
        self._mac = f"02:00:00:00:77:{number:02x}"
        self._started: list[subprocess.Popen[Any]] = []
        home.mkdir(exist_ok=True)
        # The namespaces last while this process does, and it ends with our end of its pipe.
        self._anchor = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-ec", f"busybox hostname {name}; echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._anchor.stdout
        if not self._anchor.stdout.readline():
            raise RuntimeError(f"cannot make the namespaces of {name}")

    def popen(self, argv: Command, **options: Any) -> subprocess.Popen[Any]:
        """Like `subprocess.Popen`, on this machine. The pid is the command's own."""
        process = subprocess.Popen(self._enter(argv), **self._with_engine(options))
        self._started.append(process)
        return process

    def run(self, argv: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Like `subprocess.run`, on this machine."""
        return subprocess.run(self._enter(argv), **self._with_engine(options))

    @property
    def network(self) -> Path:
        return Path(f"/proc/{self._anchor.pid}/ns/net")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Puts this thread, and those that it starts, on this machine's network."""
        with Path("/proc/thread-self/ns/net").open() as own, self.network.open() as its:
            _join_network(its.fileno())
            try:
                yield
            finally:
                _join_network(own.fileno())

    def _enter(self, argv: Command) -> Command:
        return ["nsenter", f"--target={self._anchor.pid}", "--net", "--uts", "--", *argv]

    def _with_engine(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"env": {**(options.get("env") or os.environ), "DOCKER_HOST": self.docker_host}}

    def _ip(self, *commands: str) -> None:
        self.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def _join(self, everyone: Sequence["_Machine"]) -> None:
        # With ARP, a host that is cut off would soon be "unreachable" instead of silent.
        self._ip(
            f"link set eth0 address {self._mac} up",
            "link set lo up",
            f"address add {self.ip}/24 dev eth0",
            *(f"neighbour add {m.ip} lladdr {m._mac} dev eth0" for m in everyone if m is not self),
        )

    def _pids(self) -> set[int]:
        """What was started here, however far it has strayed from its parent."""
        pids = {process.pid for process in self._started if process.poll() is None}
        ours = self.network.readlink()
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if pid != self._anchor.pid and Path(f"/proc/{pid}/ns/net").readlink() == ours:
                    pids.add(pid)
        return pids

    def _kill_everything(self) -> None:
        def none_left() -> bool:
            pids = self._pids()
            # Freeze all before killing any, so that none lives to see another die.
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for pid in pids:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        act(psutil.Process(pid))
            return not pids

        _wait_for(none_left, f"the processes of {self.name} to die")

    def _dismantle(self) -> None:
        try:
            self._kill_everything()
        finally:
            self._anchor.kill()
            self._anchor.communicate()


class Host(_Machine):
    """`home` holds the engine's data and `engine.log`, and is free for the test's own files too."""

    def __init__(self, number: int, site: "Lan") -> None:
        super().__init__(f"h{number}", number, site.home / f"h{number}")
        self._site = site
        self._cgroup = f"{site.home.name}-{self.name}"
        self._engine: subprocess.Popen[bytes] | None = None
        self._mounts_left: int | None = None
        """The mount namespace of an engine that was killed, where its containers still run."""

    @cached_property
    def docker(self) -> docker.DockerClient:
        return docker.DockerClient(self.docker_host)

    def cut_off(self) -> None:
        """Drops every packet to and from the host, whose link stays up."""
        self._site.run(["bridge", "link", "set", "dev", self.name, "state", "0"], check=True)

    def reconnect(self) -> None:
        self._site.run(["bridge", "link", "set", "dev", self.name, "state", "3"], check=True)

    @contextlib.contextmanager
    def dropping(self, *match: str) -> Iterator[None]:
        """Drops the incoming packets that these words of iptables match."""
        rule = ["INPUT", "--in-interface", "eth0", *match, "--jump", "DROP"]
        self.run(["iptables", "--wait", "--insert", *rule], check=True)
        try:
            yield
        finally:
            self.run(["iptables", "--wait", "--delete", *rule], check=True)

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        """For a host with a disk of its own. What is freed meanwhile is taken again."""
        disk, is_over = self.home / "disk", threading.Event()
        assert disk.is_mount(), disk

        def keep_full() -> None:
            with (disk / "ballast").open("wb", buffering=0) as ballast:
                while not is_over.is_set():
                    try:
                        ballast.write(bytes(2**20))
                    except OSError:
                        is_over.wait(0.05)
            (disk / "ballast").unlink()

        with ThreadPoolExecutor(1) as pool:
            filling = pool.submit(keep_full)
            try:
                yield
            finally:
                is_over.set()
                filling.result()

    def limit_memory(self, size_bytes: int) -> None:
        """Its containers together get no more than this, and no swap, as on a small machine."""
        self.docker.containers.run(IMAGE, "true", network_mode="none", remove=True)  # That makes the cgroup.
        limits = {
            **dict.fromkeys(
                ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"), size_bytes
            ),
            "memory.swap.max": 0,
        }
        parents = [cgroup for cgroup in self._cgroups() if cgroup.name == self._cgroup]
        files = [parent / name for parent in parents for name in limits if (parent / name).exists()]
        assert files, f"{self.name} has no memory cgroup"
        for file in files:
            file.write_text(str(limits[file.name]))

    def confined(self, argv: Command) -> Command:
        """Wraps a program that takes a machine for its own, which then is the command's one child.

        It gets its own mounts and process ids, and sees this host's cgroups as the topmost.
        """
        script = ""
        for line in Path("/proc/self/cgroup").read_text().split():
            _, controllers, own = line.split(":", 2)
            top = Path("/sys/fs/cgroup", controllers.removeprefix("name="))
            if (top / "cgroup.procs").exists():
                parent = top / own[1:] / self._cgroup
                for folder in (parent, parent / "confined"):
                    folder.mkdir(exist_ok=True)
                    for name in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                        (folder / name).write_text((folder.parent / name).read_text())
                script += f"mount --bind {parent}/confined {top}; "
        apart = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        return [*apart, "sh", "-ec", script + 'exec "$@"', "sh", *argv]

    def start_engine(self, patience_s: float = _PATIENCE_S) -> None:
        """Returns once the engine answers."""
        if self._engine and self._engine.poll() is None:
            return
        log = self.home / "engine.log"
        with log.open("ab") as file:
            engine = self._engine = self._launch_engine(stdin=subprocess.DEVNULL, stdout=file, stderr=file)

        def answers() -> bool:
            if engine.poll() is not None:
                raise RuntimeError(f"the engine of {self.name} exited:\n{log.read_text()[-2000:]}")
            with contextlib.suppress(docker.errors.DockerException, OSError):
                return bool(self.docker.ping())
            return False

        _wait_for(answers, f"the engine of {self.name}", patience_s)

    def stop_engine(self) -> None:
        """A clean shutdown. The engine stops its containers first, and gives each 10 s to obey."""
        if self._engine:
            self._engine.terminate()
            self._engine.wait(_PATIENCE_S)

    @contextlib.contextmanager
    def frozen_engine(self) -> Iterator[None]:
        """Its containers run on, and its socket takes connections that nothing answers."""
        assert self._engine
        self._engine.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._engine.send_signal(signal.SIGCONT)

    def kill_engine(self) -> None:
        """Its containers run on, until the next engine finds and stops them."""
        assert self._engine
        if self._mounts_left is None:
            self._mounts_left = os.open(f"/proc/{self._engine.pid}/ns/mnt", os.O_RDONLY)
        helpers = psutil.Process(self._engine.pid).children()
        self._engine.kill()
        self._engine.wait()
        # Its containerd dies with it. Until that is reaped, the next engine would take it for alive.
        _wait_for(lambda: not any(helper.is_running() for helper in helpers), "containerd to end")

    def power_off(self) -> None:
        """Cuts the host off and kills all that runs on it. Its disk stays."""
        self.cut_off()
        self._kill_everything()

    def power_on(self) -> None:
        self.reconnect()
        self.start_engine()

    def _launch_engine(self, **streams: Any) -> subprocess.Popen[bytes]:
        settings = self.home / "daemon.json"
        settings.write_text("{}")
        # The engine's mounts vanish with its mount namespace, and a /run of its own hides other engines.
        private = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs run /run; exec "$@"', "sh"]
        if self._mounts_left is not None:
            private = ["nsenter", f"--mount=/proc/{os.getpid()}/fd/{self._mounts_left}", "--"]
        dockerd = [
            "dockerd",
            f"--config-file={settings}",
            f"--data-root={self.home}/docker",
            f"--host={self.docker_host}",
            f"--cgroup-parent={self._cgroup}",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            "--insecure-registry=10.77.0.0/24",
        ]
        return self.popen([*private, *dockerd], **streams)

    def _kill_everything(self) -> None:
        super()._kill_everything()
        if self._mounts_left is not None:
            os.close(self._mounts_left)
            self._mounts_left = None

    def _mount_disk(self, size_bytes: int, cleanup: contextlib.ExitStack) -> None:
        def mount(name: str, *source: str | Path) -> None:
            (self.home / name).mkdir()
            subprocess.run(["mount", *source, self.home / name], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", self.home / name], check=True)

        mount("disk", "--types=tmpfs", f"--options=size={size_bytes}", "disk")
        for name in ("agent", "docker"):
            (self.home / "disk" / name).mkdir()
            mount(name, "--bind", self.home / "disk" / name)

    def _boot(self) -> None:
        self.start_engine()
        self.docker.api.import_image_from_data(_root_filesystem(), IMAGE, changes=['CMD ["sh"]'])

    def _cgroups(self) -> list[Path]:
        """The containers' cgroups, innermost first. Their parent is beside or below our own cgroup."""
        top = Path("/sys/fs/cgroup")
        ours = {Path(line.split(":", 2)[2][1:]) for line in Path("/proc/self/cgroup").read_text().split()}
        places = {place for path in ours for place in (path, path.parent)}
        parents = {
            (root / place / self._cgroup).resolve() for root in (top, *top.iterdir()) for place in places
        }
        return [Path(folder) for parent in parents for folder, _, _ in os.walk(parent, topdown=False)]

    def _pids(self) -> set[int]:
        pids = super()._pids()
        for cgroup in self._cgroups():
            with contextlib.suppress(OSError):
                pids.update(map(int, (cgroup / "cgroup.procs").read_text().split()))
        return pids

    def _dismantle(self) -> None:
        def cgroups_gone() -> bool:
            for cgroup in self._cgroups():
                with contextlib.suppress(OSError):
                    cgroup.rmdir()
            return not self._cgroups()

        super()._dismantle()
        if "docker" in vars(self):
            self.docker.close()
        _wait_for(cgroups_gone, f"the cgroups of {self.name} to empty")


class Lan(_Machine):
    """The hosts, and a workstation beside them. It has no engine: its DOCKER_HOST leads nowhere."""

    def __init__(self, home: Path) -> None:
        super().__init__("workstation", _WORKSTATION, home)
        self.hosts: list[Host] = []

    @contextlib.contextmanager
    def sniffing(self) -> Iterator[list[bytes]]:
        """Afterwards the list has what went to or from the first host, up to 8 MB of it."""
        packets: list[bytes] = []
        sniffer = self.popen([sys.executable, "-c", _SNIFFER], stdout=subprocess.PIPE)
        assert sniffer.stdout
        sniffer.stdout.readline()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(sniffer.communicate)
            try:
                yield packets
            finally:
                sniffer.kill()
        packets.append(reading.result()[0])

    def _wire(self) -> None:
        self._ip("link add eth0 type bridge")
        for host in self.hosts:
            self._ip(f"link add {host.name} master eth0 up type veth peer eth0 netns {host._anchor.pid}")
        everyone = [self, *self.hosts]
        for machine in everyone:
            machine._join(everyone)


@contextlib.contextmanager
def lan(count: int, disk_bytes: int = 0, kind: type[Host] = Host) -> Iterator[Lan]:
    """Hosts h1, h2, ... at 10.77.0.1, 10.77.0.2, ..., whose engines hold `IMAGE`.

    With `disk_bytes`, the folders `agent` and `docker` in each host's home share a disk of that size. It is
    mounted in the caller's mount namespace, which should therefore be the caller's own.
    """
    assert 0 < count < _WORKSTATION, count
    with contextlib.ExitStack() as cleanup:
        # Not under TMPDIR: the path of a socket may be only 107 bytes long.
        site = Lan(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lan", dir="/tmp"))))
        cleanup.callback(site._dismantle)
        for number in range(1, count + 1):
            site.hosts.append(kind(number, site))
            cleanup.callback(site.hosts[-1]._dismantle)
            if disk_bytes:
                site.hosts[-1]._mount_disk(disk_bytes, cleanup)
        site._wire()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(Host._boot, site.hosts))
        yield site


def join(network: Path) -> None:
    """Puts this thread on a machine's network for good."""
    with network.open() as namespace:
        _join_network(namespace.fileno())


def _join_network(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


def _busybox() -> str:
    return shutil.which("busybox") or "busybox"


@cache
def _root_filesystem() -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for name, mode in (("bin", 0o755), ("tmp", 0o1777)):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, mode
            tar.addfile(folder)
        tar.add(_busybox(), "bin/busybox")
        for applet in subprocess.check_output([_busybox(), "--list"], text=True).split():
            if applet != "busybox":
                link = tarfile.TarInfo(f"bin/{applet}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                tar.addfile(link)
    return archive.getvalue()


def _wait_for(condition: Callable[[], bool], what: str, patience_s: float = _PATIENCE_S) -> None:
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {patience_s} s for {what}")
        time.sleep(0.05)


def borrowed_python(*more):
    """Volumes by which the bare image runs this Python, with fogorch and this machine's programs."""
    paths = {
        sys.prefix,
        sys.base_prefix,
        str(Path(__file__).parents[2]),
        "/usr",
        "/lib",
        "/lib64",
        *map(str, more),
    }
    return [f"{path}:{path}:ro" for path in sorted(paths) if Path(path).exists()]
