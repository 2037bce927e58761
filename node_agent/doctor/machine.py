"""Checks of the machine itself."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from fogorch.errors import EngineError
from fogorch.spec.resources import format_size
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.findings import Finding, Level
from node_agent.runtime.watchdogs import UNPROTECTED, can_lower_oom_scores

_OLDEST_DOCKER = (20, 10)
_LEAST_FREE_BYTES = 256 * 2**20
_FULL = 0.9
_WRITTEN_AT = 1_790_000_000
"""Before this release was made, so a clock that says less is wrong."""


def check_docker(agent: AgentProcess) -> Iterator[Finding]:
    engine = agent.engine()
    where = engine.host
    try:
        info = engine.attempt("ask", lambda api: json.load(api.ask("GET", "info", {}, silence_s=10)))
    except EngineError as error:
        remedy = "start it with `systemctl enable --now docker`, set DOCKER_HOST, or use --runtime process"
        if isinstance(error.__cause__, PermissionError):
            remedy = "run the agent as root, or add its user to the group docker"
        yield Finding("docker", Level.FAULT, f"Docker does not answer at {where}", remedy)
        return
    version = info["ServerVersion"]
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if engine.features.podman:
        yield Finding("docker", Level.OK, f"Podman {version} answers at {where}")
    elif numbers < _OLDEST_DOCKER:
        yield Finding(
            "docker", Level.WARNING, f"Docker {version} is older than any tested", "upgrade to 20.10 or later"
        )
    else:
        yield Finding("docker", Level.OK, f"Docker {version} answers at {where}")
    path = agent.environment.get("PATH")
    if absent := [program for program in ("ip", "iptables") if not shutil.which(program, path=path)]:
        text = f"without {' and '.join(absent)}, containers cannot call other nodes by name"
        yield Finding(
            "names", Level.WARNING, text, "install iproute2 and iptables, and run the agent as root"
        )


def check_watchdogs(agent: AgentProcess) -> Iterator[Finding]:
    if not can_lower_oom_scores(agent.proc):
        remedy = "run the agent as root with CAP_SYS_RESOURCE; `fogorch agent install` writes such a unit"
        yield Finding("fencing", Level.WARNING, UNPROTECTED, remedy)


def check_clock(now: float) -> Iterator[Finding]:
    reading = f"it reads {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(now))}"
    if now < _WRITTEN_AT:
        text = f"{reading}; registries' certificates will be refused, and expired tokens taken"
        yield Finding("clock", Level.WARNING, text, "run `timedatectl set-ntp true`, or install fake-hwclock")
    else:
        yield Finding("clock", Level.OK, reading)


def check_disk(folder: Path) -> Iterator[Finding]:
    place = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    total, _, free = shutil.disk_usage(place)
    text = f"{format_size(free)} of {format_size(total)} is free at {place}"
    if not os.access(place, os.W_OK):
        remedy = "run this as the agent's user; if the disk has turned read-only, replace it"
        yield Finding("disk", Level.FAULT, f"{place} cannot be written to", remedy)
    elif free < _LEAST_FREE_BYTES or free < (1 - _FULL) * total:
        level = Level.FAULT if free < _LEAST_FREE_BYTES else Level.WARNING
        yield Finding("disk", level, f"only {text}", "make room, as with `docker image prune`")
    else:
        yield Finding("disk", Level.OK, text)
