"""Real agents on loopback, with the process runtime."""

from contextlib import contextmanager

from fogorch.cli.demo.cluster import LocalCluster
from tests.support.fleet import eventually
from tests.support.users import User


@contextmanager
def local_cluster(folder, *names, flags=()):
    (folder / "nodes").mkdir()
    cluster = LocalCluster(folder / "nodes")
    user = User(folder, cluster.folder / names[0] / "admin.toml")
    try:
        share = ("--cpus", "2", "--memory", "1G")
        cluster.start(names[0], "--init", *flags, *share)
        token = eventually(lambda: user.run("token", status=None).stdout.strip(), "the first agent")
        for name in names[1:]:
            cluster.start(name, "--join", token, "--label", f"site={name}", *share)
        everyone = dict.fromkeys(names, "alive")
        eventually(lambda: cluster.check() or user.states() == everyone, "the others to join")
        yield cluster, user
        for log in cluster.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        cluster.remove()


def start_controller(cluster, admin, name, *flags):
    cluster.start_controller(name, "--join", admin.run("token", "--controller").stdout.strip(), *flags)
    eventually(lambda: "is listening" in (cluster.folder / f"{name}.log").read_text(), name)


def add_user(admin, name, role="participant"):
    admin.run("user", "add", name, "--role", role)
    return User(admin.home, admin.home / f"{name}.toml")
