"""The demo's steps. Each one checks that it has really happened."""

import contextlib
import math
import shlex
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli import learning_views, views
from fogorch.cli.demo import pi
from fogorch.cli.demo.cluster import PATIENCE_S, LocalCluster, free_port
from fogorch.cli.output import print_table
from fogorch.client import Advice, Client, FogorchError, InputError, Liveness, read_compose
from fogorch.client.local_state import LocalState
from fogorch.client.waiting import is_ready
from fogorch.security.config import Config
from fogorch.spec.usage import format_usage

app = typer.Typer()

_NODES = {
    "gateway": ("--cpus", "4", "--memory", "4G"),
    "camera": ("--cpus", "1", "--memory", "512M"),
    "kiosk": ("--cpus", "2", "--memory", "1G"),
    "rack": ("--cpus", "2", "--memory", "4G"),
}
_FIRST, *_OTHERS = _NODES
_FAST = ("--sample-every", "0.1s", "--step", "0.1s", "--detector", "off")
_SPEED = 600


@app.command(epilog="Example: fogorch demo --keep")
def demo(
    *,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the cluster up, to try it yourself.")] = False,
    stop: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Remove a cluster that --keep left.")
    ] = None,
) -> None:
    """Start four agents on this machine, deploy a stack, kill a node, and watch them heal and learn."""
    if stop:
        kept = LocalCluster(stop)
        if not kept.exists:
            raise InputError(f"{stop} is not the folder of a demo")
        kept.remove()
        _tell("The demo is stopped and removed.")
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    cluster = LocalCluster(Path(tempfile.mkdtemp(prefix="fogorch-demo-")))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cluster.remove)
        with contextlib.closing(_start_nodes(cluster)) as client:
            port, estimates = _deploy(cluster, client)
            _kill_and_heal(cluster, client, port)
            _learn(cluster, client, estimates)
            if keep:
                _keep(cluster, client, port)
                cleanup.pop_all()
    if not keep:
        _tell("\nAll agents and services are stopped and removed. `fogorch demo --keep` leaves them up.")


def _start_nodes(cluster: LocalCluster) -> Client:
    _tell(
        f"1. Starting {len(_NODES)} agents and a controller on loopback. They speak gRPC over mutual TLS.\n"
    )
    local_state = LocalState()
    client = cluster.found(_FIRST, *_NODES[_FIRST], *_FAST, local_state=local_state)
    token = client.token()
    for node in _OTHERS:
        cluster.start(node, "--join", token, *_NODES[node], *_FAST)
    cluster.start_controller("cloud", "--join", client.token(controller=True), "--round-every", "5s")
    cluster.await_that(
        "the other nodes to join", lambda: {*cluster.addresses.values()} <= {*_seen(client, local_state)}
    )
    cluster.await_that("the controller to join", lambda: client.estimator().releases is not None)
    views.print_nodes(client.nodes())
    return client


def _deploy(cluster: LocalCluster, client: Client) -> tuple[int, list[Advice]]:
    _tell("\n2. Deploying a Compose file: workers estimate pi, and a collector adds up their results.\n")
    port = free_port()
    variables = {"PYTHON": sys.executable, "PI": pi.__file__, "PORT": str(port)}
    receipt = client.deploy(read_compose(Path(__file__).with_name("compose.yaml"), environ=variables))
    estimates = [_worker(client)]
    views.print_tasks(client.wait(receipt, timeout_s=PATIENCE_S))
    _show_results(cluster, client, port)

    _tell("\n3. Each node scored itself, and the highest bid won. `fogorch why pi` begins:\n")
    placements = client.why("pi")[:3]
    if not all(placement.bids and placement.bids[0].node == placement.node for placement in placements):
        raise FogorchError("a service does not run on the node with the best bid")
    views.print_placements(placements)
    return port, [*estimates, _worker(client)]


def _kill_and_heal(cluster: LocalCluster, client: Client, port: int) -> None:
    before = client.tasks("pi")
    lost = [f"{task.service}/{task.replica}" for task in before if task.node == _FIRST]
    if not lost:
        raise FogorchError(f"{_FIRST} won no work, so there would be nothing to heal")
    _tell(f"4. Killing {_FIRST}, the node that founded the cluster, and with it {', '.join(lost)}.\n")
    cluster.kill(_FIRST)
    killed_at = time.monotonic()

    def is_healed() -> bool:
        tasks = client.tasks("pi")
        return len(tasks) == len(before) and all(is_ready(task) and task.node != _FIRST for task in tasks)

    cluster.await_that(f"the work of {_FIRST} to run elsewhere", is_healed)
    took_s = time.monotonic() - killed_at
    _tell(f"The others noticed, held new auctions and had it all running after {took_s:.1f} s.\n")
    views.print_tasks(client.tasks("pi"))
    _show_results(cluster, client, port)


def _learn(cluster: LocalCluster, client: Client, estimates: list[Advice]) -> None:
    _tell(f"\n5. The nodes learn what services use, {_SPEED} times as fast as usual. `fogorch models`:\n")
    estimates.append(_worker(client))

    def has_learnt() -> bool:
        report = client.estimator()
        return bool(report.releases) and any(info.global_version for info in report.learners)

    cluster.await_that("a round to bring a better model", has_learnt)
    learning_views.print_models(client.estimator(), last=3)
    first, last = estimates[0], _worker(client)
    if last.reserved["cpu"] > first.reserved["cpu"] / 2:
        raise FogorchError(f"the estimate has not moved towards the truth: {last}")
    _tell("\nThe workers' chart asks for far too much. The CPU that is set aside has moved to what one uses.")
    _tell("Too little memory kills, so that stays as charted until a whole day has been seen:\n")
    by_age = {f"{_SPEED * advice.measured_s / 60:.0f} min": advice for advice in (*estimates, last)}
    rows = [("asked for", last.asked), *((f"set aside after {age}", a.reserved) for age, a in by_age.items())]
    rows += [("used at most", last.peak), ("used on average", last.mean)]
    print_table(
        ("", "CORES", "MEMORY"),
        ((what, *(format_usage(a, amounts[a]) for a in ("cpu", "memory"))) for what, amounts in rows),
    )


def _worker(client: Client) -> Advice:
    return next(advice for advice in client.advise("pi").services if advice.service == "worker")


def _keep(cluster: LocalCluster, client: Client, port: int) -> None:
    cluster.start(_FIRST, *_NODES[_FIRST], *_FAST)
    cluster.await_that(
        f"{_FIRST} to return", lambda: all(node.state is Liveness.ALIVE for node in client.nodes())
    )
    config = Config.read(_config(cluster))
    replace(config, nodes=tuple(cluster.addresses.values())).write(_config(cluster))
    _tell(f"\n{_FIRST} is back, and the cluster stays up. Try:\n")
    for command in (
        f"export FOGORCH_CONFIG={shlex.quote(str(_config(cluster)))}",
        "fogorch ps",
        "fogorch scale pi worker=10 --wait",
        "fogorch why pi",
        "fogorch advise pi",
        "fogorch models",
        f"curl http://127.0.0.1:{port}",
        f"fogorch demo --stop {shlex.quote(str(cluster.folder))}",
    ):
        _tell(f"  {command}")


def _show_results(cluster: LocalCluster, client: Client, port: int) -> None:
    workers = sum(task.service == "worker" for task in client.tasks("pi"))
    cluster.await_that("every worker to report", lambda: pi.ask(port).get("workers") == workers)
    totals = pi.ask(port)
    if not math.isclose(totals.get("pi", 0), math.pi, rel_tol=0.02):
        raise FogorchError(f"the collector's answer is wrong: {totals}")
    _tell(f"\nhttp://127.0.0.1:{port} makes pi {totals['pi']:.4f}, from {totals['darts']:,} darts.")


def _tell(text: str) -> None:
    print(text, flush=True)


def _config(cluster: LocalCluster) -> Path:
    return cluster.folder / _FIRST / "admin.toml"


def _seen(client: Client, local_state: LocalState) -> list[str]:
    """The nodes that the client could turn to."""
    client.nodes()
    return list(local_state.nodes)
