"""The Python client. What `__all__` names is public; the modules behind it are not."""

from importlib import import_module
from typing import TYPE_CHECKING

from fogorch.client.accounts import User
from fogorch.client.authority import RotationReport
from fogorch.client.backup import BackupReport
from fogorch.client.client import Client
from fogorch.client.deploy import Preview
from fogorch.client.differences import Change
from fogorch.client.estimator import EstimatorReport
from fogorch.client.history import Version
from fogorch.client.logs import LogLine
from fogorch.client.rebalance import RebalanceError
from fogorch.client.record_client import Receipt
from fogorch.client.sessions import Output, Process
from fogorch.client.status import Health, StackStatus, ZoneInfo
from fogorch.errors import (
    BusyError,
    DeniedError,
    EngineError,
    FogorchError,
    InputError,
    NotFoundError,
    NotRunningError,
    ProtocolError,
    RevokedError,
    StoreError,
    SupersededError,
    UnreachableError,
)
from fogorch.learning.messages import Phase, ZoneRound
from fogorch.learning.reports import (
    Advice,
    AdviceReport,
    LearnerInfo,
    ReleaseInfo,
    ReleaseReport,
    RiskInfo,
    RoundInfo,
    ZonePart,
)
from fogorch.records.bids import Bid, Refusal, Score
from fogorch.records.estimates import Confidence, Estimate, Source
from fogorch.records.members import Liveness
from fogorch.records.rollouts import FailedCopy
from fogorch.records.taints import Effect, Taint
from fogorch.records.tasks import MoveReason, State
from fogorch.records.topology import GraphInfo, Link, Position, Topology, TopologyReport, Vertex
from fogorch.records.users import Quota
from fogorch.rpc.reports import AuditEntry as Deed
from fogorch.rpc.reports import (
    AuditReport,
    Event,
    EventReport,
    MoveInfo,
    MoveReport,
    MoveState,
    NodeInfo,
    Placement,
    Point,
    TaskInfo,
    UsageInfo,
    UsageReport,
)
from fogorch.security.grants import Grant
from fogorch.security.identity import Role
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Port
from fogorch.spec.usage import Anomaly

if TYPE_CHECKING:
    from fogorch.client.adapters.flower import FlowerParticipant
    from fogorch.client.adapters.pytorch import TorchParticipant
    from fogorch.client.adapters.scikit import SklearnParticipant
    from fogorch.client.federated.federations import Federations, Message
    from fogorch.client.federated.registry import Registry
    from fogorch.client.federated.roles import Evaluated, Fitted, Participant, Round
    from fogorch.client.federated.stacks import FleetParticipants
    from fogorch.compose import ComposeError, ComposeFile, read_compose
    from fogorch.learning.aggregation import Contribution, Rule
    from fogorch.learning.arrays import Arrays
    from fogorch.learning.federated.federations import (
        Definition,
        Federation,
        Method,
        Notice,
        Participation,
        RoundReport,
        Shape,
        Status,
        Trace,
    )
    from fogorch.learning.federated.registry import ModelInfo, ModelVersion
else:

    def __getattr__(name: str) -> object:
        """What is slow to load, and seldom needed, is loaded at its first use."""
        for module, names in _LAZY.items():
            if name in names.split():
                return getattr(import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_LAZY = {
    "fogorch.client.adapters.flower": "FlowerParticipant",
    "fogorch.client.adapters.pytorch": "TorchParticipant",
    "fogorch.client.adapters.scikit": "SklearnParticipant",
    "fogorch.compose": "ComposeError ComposeFile read_compose",
    "fogorch.client.federated.federations": "Federations Message",
    "fogorch.client.federated.registry": "Registry",
    "fogorch.client.federated.roles": "Evaluated Fitted Participant Round",
    "fogorch.client.federated.stacks": "FleetParticipants",
    "fogorch.learning.aggregation": "Contribution Rule",
    "fogorch.learning.arrays": "Arrays",
    "fogorch.learning.federated.federations": (
        "Definition Federation Method Notice Participation RoundReport Shape Status Trace"
    ),
    "fogorch.learning.federated.registry": "ModelInfo ModelVersion",
}

__all__ = [
    "Accelerator",
    "Advice",
    "AdviceReport",
    "Anomaly",
    "Arrays",
    "AuditReport",
    "BackupReport",
    "Bid",
    "BusyError",
    "Change",
    "Client",
    "ComposeError",
    "ComposeFile",
    "Confidence",
    "Contribution",
    "Deed",
    "Definition",
    "DeniedError",
    "Effect",
    "EngineError",
    "Estimate",
    "EstimatorReport",
    "Evaluated",
    "Event",
    "EventReport",
    "FailedCopy",
    "Federation",
    "Federations",
    "Fitted",
    "FleetParticipants",
    "FlowerParticipant",
    "FogorchError",
    "Grant",
    "GraphInfo",
    "Health",
    "InputError",
    "LearnerInfo",
    "Link",
    "Liveness",
    "LogLine",
    "Message",
    "Method",
    "ModelInfo",
    "ModelVersion",
    "MoveInfo",
    "MoveReason",
    "MoveReport",
    "MoveState",
    "NodeInfo",
    "NotFoundError",
    "NotRunningError",
    "Notice",
    "Output",
    "Participant",
    "Participation",
    "Phase",
    "Placement",
    "Point",
    "Port",
    "Position",
    "Preview",
    "Process",
    "ProtocolError",
    "Quota",
    "RebalanceError",
    "Receipt",
    "Refusal",
    "Registry",
    "ReleaseInfo",
    "ReleaseReport",
    "Resources",
    "RevokedError",
    "RiskInfo",
    "Role",
    "RotationReport",
    "Round",
    "RoundInfo",
    "RoundReport",
    "Rule",
    "Score",
    "Shape",
    "SklearnParticipant",
    "Source",
    "StackStatus",
    "State",
    "Status",
    "StoreError",
    "SupersededError",
    "Taint",
    "TaskInfo",
    "Topology",
    "TopologyReport",
    "TorchParticipant",
    "Trace",
    "UnreachableError",
    "UsageInfo",
    "UsageReport",
    "User",
    "Version",
    "Vertex",
    "ZoneInfo",
    "ZonePart",
    "ZoneRound",
    "read_compose",
]
