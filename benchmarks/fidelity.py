"""Real beside simulated: one plan is played on agent processes and in the simulator, and measured alike.

The real agents use gRPC, TLS and SQLite on loopback, and the process runtime. That has no images, so
the simulated run gives each deployment an image of its own: in neither is a node favoured for having one.
A real node is frozen in place of a power cut, since loopback would refuse calls to a dead one at once.
"""

import argparse
import json
import re
import tempfile
import time
import urllib.request
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from fogorch.cli.demo.cluster import LocalCluster, free_port
from fogorch.client import Client, ComposeFile
from fogorch.rpc import calls
from fogorch.spec.stack import Argv
from node_agent.runtime.interface import ContainerKey
from sim.run.metrics import MetricsCollector
from sim.run.outcome import Outcome
from sim.run.runner import run_plan
from sim.scenario.plan import Deployment, Plan, draw_plan
from sim.scenario.reader import read_scenario
from tests.support.fleet import eventually
from tests.support.users import User

FROM_USERS = (calls.LOOK_UP.name, calls.SUBMIT.name)


def with_service(deployment: Deployment, **changes) -> Deployment:
    (group,) = deployment.stack.groups
    group = replace(group, services=(replace(group.services[0], **changes),))
    return replace(deployment, stack=replace(deployment.stack, groups=(group,)))


def start_agents(plan: Plan, cluster: LocalCluster, user: User) -> dict[str, int]:
    """Returns the port of each one's metrics."""
    ports, way_in = {}, ["--init"]
    for box in plan.layout.boxes:
        ports[box.name], capacity = free_port(), box.kind.capacity
        share = ["--cpus", str(capacity.cpu_millis / 1000), "--memory", str(capacity.memory_bytes)]
        place = ["--zone", box.zone, "--label", f"tier={box.kind.labels['tier']}"]
        cluster.start(box.name, *way_in, *share, *place, "--metrics", f"127.0.0.1:{ports[box.name]}")
        if way_in == ["--init"]:
            way_in = ["--join", eventually(lambda: user.run("token", status=None).stdout.strip(), "a token")]
    eventually(lambda: user.run("nodes").stdout.count("alive") == len(ports), "the fleet to form")
    time.sleep(10)
    return ports


def calls_of(port: int) -> Counter[str]:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
        found = re.findall(r'fogorch_calls_total{call="(\w+)".*} (.*)', reply.read().decode())
    return Counter({name: round(float(count)) for name, count in found})


def run_real(plan: Plan, cluster: LocalCluster) -> tuple[Outcome, Counter[str]]:
    config, log = cluster.folder / plan.layout.boxes[0].name / "admin.toml", cluster.folder / "starts"
    ports = start_agents(plan, cluster, User(cluster.folder, config))
    metrics, counts = MetricsCollector(plan, plan.layout.site_graph(plan.scenario)), Counter()
    before, crashes = sum(map(calls_of, ports.values()), Counter()), []

    def deploy(deployment: Deployment) -> None:
        script = f'echo "$(date +%s.%N) {deployment.stack.name} $PWD" >> {log}; exec sleep 600'
        stack = with_service(deployment, command=Argv(("sh", "-c", script))).stack
        with Client.connect(config, via=cluster.addresses[deployment.entry.name]) as client:
            client.deploy(ComposeFile(stack, (), {}), pin=False)

    def crash(node: str) -> None:
        counts.update(calls_of(ports.pop(node)))
        cluster.freeze(node)
        crashes.append((time.time() - origin, "", node))

    steps = [(each.start_s, partial(deploy, each)) for each in plan.deployments]
    steps += [(each.start_s, partial(crash, node)) for each in plan.incidents for node in each.nodes]
    origin = time.time()
    for time_s, step in sorted([*steps, (plan.scenario.duration_s, lambda: None)], key=lambda pair: pair[0]):
        time.sleep(max(0, origin + time_s - time.time()))
        step()
    counts += sum(map(calls_of, ports.values()), Counter())

    lines = (line.split() for line in log.read_text().splitlines())
    starts = [
        (float(at) - origin, stack, Path(folder).relative_to(cluster.folder).parts[0])
        for at, stack, folder in lines
    ]
    numbers, hosted = {box.name: n for n, box in enumerate(plan.layout.boxes)}, {}
    for deployment in plan.deployments:
        metrics.arrive(deployment)
    for time_s, stack, node in sorted(starts + crashes):
        if stack:
            hosted.setdefault(node, set()).add(key := ContainerKey(stack, "app", 0))
            metrics.started(numbers[node], key, time_s)
        for key in () if stack else hosted.pop(node, ()):
            metrics.stopped(numbers[node], key, time_s)
    return metrics.outcome("real"), counts - before


def compare(seed: int) -> dict:
    plan = draw_plan(read_scenario(Path(__file__).with_suffix(".yaml"), {"seed": str(seed)}))
    result = run_plan(
        replace(
            plan, deployments=tuple(with_service(each, image=each.stack.name) for each in plan.deployments)
        )
    )
    cluster = LocalCluster(Path(tempfile.mkdtemp()))
    try:
        real, real_calls = run_real(plan, cluster)
    finally:
        cluster.remove()
    simulated = result.outcomes[0]
    simulated_calls = Counter({name: count for name, count in result.calls.items() if name not in FROM_USERS})
    zones = {box.name: box.zone for box in plan.layout.boxes}
    hosts = [
        (a.nodes[0], b.nodes[0])
        for a, b in zip(real.deployment_results, simulated.deployment_results, strict=True)
        if a.nodes and b.nodes
    ]

    def both(key: str) -> list[float]:
        return [round(getattr(outcome.figures, key) or 0, 2) for outcome in (real, simulated)]

    return {
        "seed": seed,
        "deployments": len(plan.deployments),
        "same_zone": sum(zones[a] == zones[b] for a, b in hosts),
        "same_node": sum(a == b for a, b in hosts),
        **{
            key: both(key)
            for key in ("placed", "delay_median_s", "outages", "recovery_median_s", "recovery_longest_s")
        },
        "calls": [real_calls.total(), simulated_calls.total()],
        **{
            name: [real_calls[name], simulated_calls[name]]
            for name in ("Probe", "Push", "Ask", "Admit", "Deliver")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    runs = []
    for seed in range(parser.parse_args().seeds):
        runs.append(compare(seed))
        print(runs[-1], flush=True)
    totals = {key: sum(run[key] for run in runs) for key in ("deployments", "same_zone", "same_node")}
    ratios = {
        key: round(sum(run[key][1] for run in runs) / sum(run[key][0] for run in runs), 2)
        for key, figure in runs[0].items()
        if isinstance(figure, list)
    }
    print(json.dumps({"simulated": "beside real", **totals, "simulated_to_real": ratios, "runs": runs}))


if __name__ == "__main__":
    main()
