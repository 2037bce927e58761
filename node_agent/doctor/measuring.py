"""Checks that the agent can measure its containers. One that cannot learns nothing, and detects nothing."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from fogorch.rpc.reports import UsageReport
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.findings import Finding, Level
from node_agent.monitor.cgroup_mounts import UNIFIED, read_mounts

_SEE_THE_HOST = "run the agent as root on the engine's machine, and in a container give it `--pid host`"
_REMEDIES = {
    "cpu": "boot a kernel that has it",
    "memory": "boot with `cgroup_enable=memory`, which goes in cmdline.txt on a Raspberry Pi",
}


def check_cgroups(agent: AgentProcess) -> Iterator[Finding]:
    versions: dict[str, int] = {}
    with suppress(OSError):
        for mount in read_mounts(agent.proc, agent.proc / "root"):
            if mount.hierarchy != UNIFIED:
                versions[mount.hierarchy] = 1
            else:
                with suppress(OSError):  # It is a single file, or another mount hides it.
                    versions |= dict.fromkeys((mount.point / "cgroup.controllers").read_text().split(), 2)
    if not versions:
        text = "the agent sees no cgroups, so it measures containers by their processes, and less exactly"
        yield Finding("cgroups", Level.WARNING, text, "mount /sys/fs/cgroup for it")
    elif absent := [name for name in _REMEDIES if name not in versions]:
        for name in absent:
            text = f"the {name} controller is off, so {name} limits have no effect"
            yield Finding("cgroups", Level.WARNING, text, _REMEDIES[name])
    else:
        yield Finding("cgroups", Level.OK, f"v{versions['memory']}, with cpu and memory")


def check_engine_is_visible(agent: AgentProcess) -> Iterator[Finding]:
    """The kernel names the process at the other end of a socket, or says 0 if that is out of our sight."""
    with suppress(OSError, AttributeError), socket.socket(socket.AF_UNIX) as engine:
        engine.setblocking(False)
        engine.connect(agent.engine().host.removeprefix("unix://"))
        if struct.unpack("3i", engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0] == 0:
            text = "the engine's processes are hidden from the agent, so no container can be measured"
            yield Finding("measuring", Level.FAULT, text, _SEE_THE_HOST)


def judge_usage(report: UsageReport) -> Iterator[Finding]:
    """Judges the running agent's own latest sample."""
    rows = [row for row in report.rows if row.stack]
    unknown = [f"{row.stack}/{row.service}/{row.replica}" for row in rows if "memory" not in row.used]
    text = f"the agent measures {len(rows) - len(unknown)} of its {len(rows)} containers"
    if unknown:
        level = Level.FAULT if len(unknown) == len(rows) else Level.WARNING
        yield Finding("measuring", level, f"{text}, and not {', '.join(unknown[:5])}", _SEE_THE_HOST)
    elif rows:
        yield Finding("measuring", Level.OK, text)
