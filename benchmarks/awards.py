"""Measured on real agents whose engines start nothing: the time to an award, and to `fogorch ps`.

A slot counts as awarded when its host has admitted it, by that host's own event. The clock starts before the
client reads the Compose file.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc

from benchmarks._figures import median_s, percentiles_ms, spread
from fogorch.cli.demo.cluster import free_port
from fogorch.client import Client, State, UnreachableError
from fogorch.rpc import channels
from fogorch.security.config import Config
from fogorch.security.identity import ANY_NODE
from tests.support.fleet import FOGORCH, eventually

BURST_STACKS, BURST_REPLICAS = 10, 50
QUIET_S = 0.4


@contextmanager
def zone(folder: Path, size: int) -> Iterator[list[str]]:
    """Yields the agents' addresses."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(size)]
    os.environ.update(FOGORCH_CONFIG=str(folder / "n0/admin.toml"), XDG_STATE_HOME=str(folder))
    with ExitStack() as agents:

        def start(number: int, *flags: str) -> None:
            own = ["--data-dir", folder / f"n{number}", "--name", f"n{number}", "--listen", addresses[number]]
            share = ["--cpus", "64", "--memory", "256G", "--taint-at", "100"]
            log = agents.enter_context((folder / f"n{number}.log").open("w"))
            argv = [sys.executable, "-m", "benchmarks._stub_agent", "agent", *own, *share, *flags]
            agents.callback(agents.enter_context(subprocess.Popen(argv, stderr=log)).kill)

        start(0, "--init")
        token = eventually(lambda: subprocess.run([*FOGORCH, "token"], capture_output=True).stdout, "a token")
        for number in range(1, size):
            start(number, "--join", token.decode().strip())
        with Client.connect() as client:
            eventually(lambda: [n.state for n in client.nodes()] == ["alive"] * size, "the zone", 1)
        time.sleep(5)
        yield addresses


def compose_file(folder: Path, stack: str, replicas: int) -> Path:
    service = {"image": "app", "deploy": {"replicas": replicas}, "x-fogorch": {"radar": {"disk": 0}}}
    (path := folder / f"{stack}.yaml").write_text(json.dumps({"name": stack, "services": {"app": service}}))
    return path


def patiently(ask: Callable[[], object], what: str, every_s: float):
    """All agents share the cores, and on a slow machine they can be far behind."""

    def answer() -> object:
        with suppress(UnreachableError):
            return ask()

    return eventually(answer, what, every_s, patience_s=600)


def await_running(client: Client, stack: str, count: int) -> None:
    patiently(lambda: [task.state for task in client.tasks(stack)] == [State.RUNNING] * count, stack, 0.5)


def awarded_at(client: Client, stack: str, count: int) -> float:
    """A slot whose winner answered too late is awarded again, and one copy then stops. The first counts."""
    await_running(client, stack, count)
    events = patiently(lambda: not (found := client.events(stack)).unreachable and found.events, stack, 1)
    admissions = (event for event in reversed(events) if event.kind == "admitted")
    times = {event.message.partition(",")[0]: event.time for event in admissions}
    assert len(times) == count, (stack, len(times))
    return max(times.values())


def floor(addresses: list[str], times: int) -> dict[str, float]:
    """One empty call to each agent at once, over open channels.

    No auction that asks them all can be faster.
    """
    tls = channels.mutual_tls(Config.read(Path(os.environ["FOGORCH_CONFIG"])).credentials)
    with ExitStack() as cleanup:
        options, took = channels.channel_options(ANY_NODE), []
        lines = [cleanup.enter_context(grpc.secure_channel(address, tls, options)) for address in addresses]
        for _ in range(times + 1):
            time.sleep(QUIET_S)
            started_at = time.perf_counter()
            for call in [line.unary_unary("/grpc.health.v1.Health/Check").future(b"") for line in lines]:
                call.result()
            took.append(time.perf_counter() - started_at)
    return percentiles_ms(took[1:])


def quiet(client: Client, folder: Path, requests: int) -> dict[str, float]:
    asked_at = {}
    for number in range(requests):
        path = compose_file(folder, f"one-{number}", 1)
        asked_at[path.stem] = time.time()
        client.deploy(path, pin=False)
        time.sleep(QUIET_S)
    took = [awarded_at(client, stack, 1) - at for stack, at in asked_at.items()]
    for stack in asked_at:
        client.remove(stack)
    return percentiles_ms(took)


def burst(clients: list[Client], folder: Path, tag: str) -> float:
    """Slots a second. Each stack enters at another node."""
    paths = [compose_file(folder, f"{tag}-{number}", BURST_REPLICAS) for number in range(BURST_STACKS)]
    time.sleep(5)
    with ThreadPoolExecutor(BURST_STACKS) as pool:
        asked_at = time.time()
        list(pool.map(lambda client, path: client.deploy(path, pin=False), clients, paths))
    time.sleep(3)  # Asking for the tasks now would slow the burst down.
    took_s = max(awarded_at(clients[0], path.stem, BURST_REPLICAS) for path in paths) - asked_at
    print(tag, f"{took_s:.2f} s", flush=True)
    return BURST_STACKS * BURST_REPLICAS / took_s


def ps_s(tasks: int) -> float:
    def run_ps() -> None:
        table = subprocess.run([*FOGORCH, "ps"], capture_output=True, check=True).stdout
        assert table.count(b"running") == tasks

    return round(median_s(run_ps, 11), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--requests", type=int, default=200, help="one at a time")
    parser.add_argument("--bursts", type=int, default=5, help="into an empty zone")
    parser.add_argument("--tasks", type=int, default=5000, help="for `ps`, in steps of 500")
    options, figures = parser.parse_args(), {"simulated": False}
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        addresses = cleanup.enter_context(zone(folder, options.nodes))
        clients = [
            cleanup.enter_context(Client.connect(via=addresses[number % options.nodes]))
            for number in range(BURST_STACKS)
        ]
        client = clients[0]
        for each in clients:
            each.nodes()
        client.deploy(compose_file(folder, "few", 10), pin=False)
        await_running(client, "few", 10)
        figures["ps_s"] = ps_s(10)
        client.remove("few")
        if options.requests:
            figures["floor_ms"] = floor(addresses, options.requests // 4)
            figures["award_ms"] = quiet(client, folder, options.requests)
        print(figures, flush=True)
        rates = []
        for number in range(options.bursts):
            eventually(lambda: not client.tasks(), "an empty zone", 1)
            rates.append(burst(clients, folder, f"burst{number}"))
            for stack in {task.stack for task in client.tasks()}:
                client.remove(stack)
        if rates:
            figures["burst_slots_per_s"] = spread(rates)
        if steps := options.tasks // (BURST_STACKS * BURST_REPLICAS):
            rates = [burst(clients, folder, f"fill{number}") for number in range(steps)]
            figures["last_burst_slots_per_s"] = round(rates[-1])
            figures["ps_full_s"] = ps_s(steps * BURST_STACKS * BURST_REPLICAS)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
