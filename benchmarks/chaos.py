"""Measured on real Docker engines: users deploy, update and remove stacks while hosts and the network fail.

Agents, engines, disks, memory and the network fail side by side, and old backups are restored. Then all
faults stop, and the engines must come to hold exactly what was asked. The seed fixes the requests and the
faults, but not how they interleave.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chaos_checks import ForeignResources, found_on, judge
from benchmarks.chaos_faults import MEMORY_MIB, PATIENCE_S, Faults
from benchmarks.chaos_users import UserRequest
from fogorch.security.config import Config
from fogorch.security.signing import Trust
from tests.support import hosts
from tests.support.fleet import Fleet, fleet
from tests.support.registry import registry

_USERS = ("ann", "bob")
_DISK_BYTES = 3 * 2**30
"""Small enough to fill quickly, with room for the first day of 40 services that ask for `disk: 0`."""
_IMAGES, _STEADY_S = 8, 20
_IS_PRIVATE = "FOGORCH_CHAOS_HAS_OWN_MOUNTS"


@contextlib.contextmanager
def users(cluster: Fleet, images: list[str], seconds: float, seed: int) -> Iterator[list[UserRequest]]:
    """Afterwards the list has their requests."""
    nodes = [f"{host.ip}:7400={host.home / 'agent'}" for host in cluster.hosts]
    requests: list[UserRequest] = []
    processes = {}
    for user in _USERS:
        argv = [
            sys.executable,
            "-m",
            "benchmarks.chaos_users",
            user,
            str(seed),
            str(seconds),
            ",".join(images),
        ]
        argv += nodes
        env = cluster.env | {"XDG_STATE_HOME": str(cluster.site.home / user)}
        log_file = cluster.site.home / f"{user}.log"
        with log_file.open("w") as output:
            processes[log_file] = cluster.site.popen(argv, env=env, stdout=output)
    yield requests
    for log_file, process in processes.items():
        if process.wait(PATIENCE_S):
            raise RuntimeError(f"the user {log_file.stem} failed")
        requests += [UserRequest(**json.loads(line)) for line in log_file.read_text().splitlines()]


def converge(cluster: Fleet, requests: list[UserRequest]) -> tuple[float | None, int, list[str], list[str]]:
    """How long it took to become exact and stay so, the containers, what is lost, and what differs."""
    began_at, exact_since = time.monotonic(), None
    while True:
        found = [each for host in cluster.hosts for each in found_on(host)]
        lost, differences = judge(requests, found, [host.name for host in cluster.hosts])
        now = time.monotonic() - began_at
        exact_since = None if differences else exact_since or now
        if now > (exact_since + _STEADY_S if exact_since else PATIENCE_S):
            return exact_since and round(exact_since, 1), len(found), lost, differences
        time.sleep(1)


def run(cluster: Fleet, images: list[str], minutes: float, seed: int) -> tuple[dict[str, object], list[str]]:
    """The figures, and the violations."""
    name = Trust(Config.read(cluster.config).credentials.authority).cluster
    foreign = {
        host.name: ForeignResources(host, name, f"{_USERS[0]}-{n}") for n, host in enumerate(cluster.hosts)
    }
    for host in cluster.hosts:
        host.limit_memory(MEMORY_MIB * 2**20)
    cluster.env["FOGORCH_PASSPHRASE"] = "for the backups of the chaos benchmark"
    faults = Faults(cluster, foreign, images)
    with users(cluster, images, 60 * minutes, seed) as requests:
        faults.inject(60 * minutes, seed)
    converged_s, containers, lost, differences = converge(cluster, requests)
    for host in cluster.hosts:
        foreign[host.name].check()
        faults.note_exit(host)
    touched = [what for each in foreign.values() for what in each.touched.values()]
    bugs = faults.exits + ["an agent logged a traceback"] * cluster.logs().count("Traceback (most recent")
    figures = {
        "simulated": False,
        "hosts": len(cluster.hosts),
        "minutes": minutes,
        "seed": seed,
        "stacks": len({request.stack for request in requests}),
        "acknowledged": sum(request.copies > 0 for request in requests),
        "acknowledged_with_one_copy": sum(request.copies == 1 for request in requests),
        "refused": sum(not request.copies for request in requests),
        "faults": dict(sorted(faults.counts.items())),
        "engines_repaired": faults.repairs,
        "restores": faults.restores,
        "lost": len(lost),
        "foreign": sum(map(len, foreign.values())),
        "foreign_touched": len(touched),
        "agent_failures": len(bugs),
        "containers_at_end": containers,
        "differences_at_end": len(differences),
        "converged_s": converged_s,
    }
    return figures, [*lost, *touched, *bugs, *differences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder for the logs of agents, engines and users")
    options = parser.parse_args()
    if reason := hosts.missing():
        sys.exit(reason)
    if _IS_PRIVATE not in os.environ:  # So that the hosts' disks go when this process does.
        os.execvpe("unshare", ["unshare", "--mount", *sys.orig_argv], os.environ | {_IS_PRIVATE: "1"})
    with (
        fleet(5, "--cpus", "4", "--memory", "4G", disk_bytes=_DISK_BYTES) as cluster,
        registry(cluster.site) as source,
    ):
        try:
            images = [source.publish(cluster.hosts[0], f"app{number}") for number in range(_IMAGES)]
            figures, violations = run(cluster, images, options.minutes, options.seed)
        finally:
            home = cluster.site.home
            for log in (*home.glob("*.log"), *home.glob("h?/*.log")) if options.logs else ():
                options.logs.mkdir(parents=True, exist_ok=True)
                shutil.copy(log, options.logs / "-".join(log.relative_to(home).parts))
    print(*violations, json.dumps(figures), sep="\n")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
