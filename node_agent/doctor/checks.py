"""The checks of a machine. The doctor makes them, and so does the agent when it starts."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from fogorch.spec.accelerators import Accelerator
from node_agent.doctor import engine, machine, measuring
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.findings import Finding


def check_machine(
    agent: AgentProcess, runtime: str, folder: Path, accelerators: Iterable[Accelerator]
) -> Iterator[Finding]:
    if runtime == "docker":
        yield from machine.check_docker(agent)
        yield from engine.check_engine(agent, accelerators)
        yield from measuring.check_cgroups(agent)
        yield from measuring.check_engine_is_visible(agent)
        yield from machine.check_watchdogs(agent)
    yield from machine.check_clock(time.time())
    yield from machine.check_disk(folder)
