"""The Python client. What `__all__` names is public; the modules behind it are not."""

from importlib import import_module
from typing import TYPE_CHECKING

from fogorch.client.accounts import User
from fogorch.client.backing import BackupReport
from fogorch.client.client import Client
from fogorch.client.deploying import Preview
from fogorch.client.differences import Change
from fogorch.client.history import Version
from fogorch.client.logs import LogLine
from fogorch.client.models import ModelReport
from fogorch.client.receipts import Receipt
from fogorch.client.sessions import Output, Process
from fogorch.core.accelerators import Accelerator
from fogorch.core.errors import (
    BusyError,
    DeniedError,
    FogorchError,
    InputError,
    NotFoundError,
    NotRunningError,
    RevokedError,
    SupersededError,
    UnreachableError,
)
from fogorch.core.grants import Grant
from fogorch.core.identity import Role
from fogorch.core.members import Liveness
from fogorch.core.reports import (
    AuditReport,
    Deed,
    Event,
    EventReport,
    NodeInfo,
    Placement,
    Point,
    TaskInfo,
    UsageInfo,
    UsageReport,
)
from fogorch.core.taints import Effect, Taint
from fogorch.core.tasks import State
from fogorch.core.topology import GraphInfo, Link, Topology, TopologyReport, Vertex
from fogorch.core.usage import Anomaly
from fogorch.core.users import Quota
from fogorch.learning.messages import Phase, ZoneRound
from fogorch.learning.reports import (
    Advice,
    AdviceReport,
    LearnerInfo,
    RegistryReport,
    RoundInfo,
    VersionInfo,
    ZonePart,
)

if TYPE_CHECKING:
    from fogorch.client.compose import ComposeError, ComposeFile, read_compose
else:

    def __getattr__(name: str) -> object:
        """What is slow to load, and seldom needed, is loaded at its first use."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


_LAZY = dict.fromkeys(("ComposeError", "ComposeFile", "read_compose"), "compose")

__all__ = [
    "Accelerator",
    "Advice",
    "AdviceReport",
    "Anomaly",
    "AuditReport",
    "BackupReport",
    "BusyError",
    "Change",
    "Client",
    "ComposeError",
    "ComposeFile",
    "Deed",
    "DeniedError",
    "Effect",
    "Event",
    "EventReport",
    "FogorchError",
    "Grant",
    "GraphInfo",
    "InputError",
    "LearnerInfo",
    "Link",
    "Liveness",
    "LogLine",
    "ModelReport",
    "NodeInfo",
    "NotFoundError",
    "NotRunningError",
    "Output",
    "Phase",
    "Placement",
    "Point",
    "Preview",
    "Process",
    "Quota",
    "Receipt",
    "RegistryReport",
    "RevokedError",
    "Role",
    "RoundInfo",
    "State",
    "SupersededError",
    "Taint",
    "TaskInfo",
    "Topology",
    "TopologyReport",
    "UnreachableError",
    "UsageInfo",
    "UsageReport",
    "User",
    "Version",
    "VersionInfo",
    "Vertex",
    "ZonePart",
    "ZoneRound",
    "read_compose",
]
