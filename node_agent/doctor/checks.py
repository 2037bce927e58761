"""The checks of a machine. The doctor makes them, and so does the agent when it starts."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from node_agent.doctor import engine, machine, measuring
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.findings import Finding

_FOR_CONTAINERS: tuple[Callable[[AgentProcess], Iterator[Finding]], ...] = (
    machine.check_docker,
    engine.check_engine,
    measuring.check_cgroups,
    measuring.check_engine_is_visible,
    machine.check_watchdogs,
)


def check_machine(agent: AgentProcess, runtime: str, folder: Path) -> Iterator[Finding]:
    for check in _FOR_CONTAINERS if runtime == "docker" else ():
        yield from check(agent)
    yield from machine.check_clock(time.time())
    yield from machine.check_disk(folder)
