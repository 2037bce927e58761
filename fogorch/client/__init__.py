"""The Python client. What `__all__` names is public; the modules behind it are not."""

from fogorch.client.client import Client
from fogorch.client.compose import ComposeError, ComposeFile, read_compose
from fogorch.client.receipts import Receipt
from fogorch.core.errors import (
    DeniedError,
    FogorchError,
    InputError,
    NotFoundError,
    NotRunningError,
    SupersededError,
    UnreachableError,
)
from fogorch.core.members import Liveness
from fogorch.core.reports import Event, EventReport, NodeInfo, Placement, TaskInfo, UsageInfo, UsageReport
from fogorch.core.taints import Effect, Taint
from fogorch.core.tasks import State
from fogorch.core.usage import Anomaly

__all__ = [
    "Anomaly",
    "Client",
    "ComposeError",
    "ComposeFile",
    "DeniedError",
    "Effect",
    "Event",
    "EventReport",
    "FogorchError",
    "InputError",
    "Liveness",
    "NodeInfo",
    "NotFoundError",
    "NotRunningError",
    "Placement",
    "Receipt",
    "State",
    "SupersededError",
    "Taint",
    "TaskInfo",
    "UnreachableError",
    "UsageInfo",
    "UsageReport",
    "read_compose",
]
