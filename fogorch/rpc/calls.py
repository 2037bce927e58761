"""The calls of the wire contract, and who may make them. `fogorch.learning` has the rest."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from fogorch.codec.wire import PACKAGE
from fogorch.records import assignments, blobs, keys, revocations, topology, users, zones
from fogorch.records.backups import BackupPage
from fogorch.records.bids import BidRequest
from fogorch.records.requests import Request
from fogorch.records.rollouts import Turn
from fogorch.rpc import envelopes, leases, pipes, reports
from fogorch.rpc import messages as m
from fogorch.security.identity import USERS, Role
from fogorch.security.signing import Signed

Q = TypeVar("Q")
R = TypeVar("R")
"""The types of a call's argument and of its reply."""

ADMINS = frozenset({Role.ADMIN})
AUTHORS = frozenset({Role.ADMIN, Role.PROVIDER})
READERS = frozenset({Role.ADMIN, Role.PROVIDER, Role.VIEWER})
OVERSEERS = frozenset({Role.ADMIN, Role.VIEWER})

_CALLERS = {
    **dict.fromkeys(("Peer", "Gateway", "Fleet", "Zone", "Tunnel", "Rounds"), frozenset({Role.NODE})),
    "Listener": frozenset({Role.SDN}),
    "Member": frozenset(Role),
    "Door": frozenset(),
}


@dataclass(frozen=True, eq=False)
class Call(Generic[Q, R]):
    """`users` are the roles that may make a call of the services that are for users."""

    service: str
    name: str
    argument: type[Q]
    reply: type[R]
    users: frozenset[Role] = ADMINS

    @property
    def path(self) -> str:
        return f"/{PACKAGE}.{self.service}/{self.name}"

    @cached_property
    def roles(self) -> frozenset[Role]:
        """A caller's certificate must grant one of them. The join endpoint asks for none."""
        return _CALLERS.get(self.service, self.users)

    @cached_property
    def stays_in_zone(self) -> bool:
        return self.service in ("Peer", "Gateway")


PROBE = Call("Peer", "Probe", m.Ping, m.Ping)
PROBE_FOR = Call("Peer", "ProbeFor", m.Relay, m.Relayed)
IDENTIFY = Call("Peer", "Identify", m.Presence, m.Presence)
PUSH = Call("Peer", "Push", m.News, m.Nothing)
STORE_RECORDS = Call("Peer", "Keep", m.News, m.News)
COMPARE = Call("Peer", "Compare", m.Summary, m.Differences)
FETCH = Call("Peer", "Fetch", m.Wanted, m.News)
ASK = Call("Peer", "Ask", BidRequest, m.Answer)
ADMIT = Call("Peer", "Admit", m.Award, m.Answer)
OFFER = Call("Peer", "Offer", m.MoveOrder, m.MoveAnswer)
TAKE_TURN = Call("Peer", "TakeTurn", Turn, m.News)
READ_TASKS = Call("Peer", "ReadTasks", m.Nothing, m.News)
SURVEY_TASKS = Call("Peer", "SurveyTasks", m.Query, m.News)
READ_STACK = Call("Peer", "ReadStack", m.Query, m.StackRecords)
READ_SLOT_AWARDS = Call("Peer", "ReadBallots", m.Query, m.SlotAwards)
READ_EVENTS = Call("Peer", "ReadEvents", m.EventQuery, reports.EventReport)
READ_USAGE = Call("Peer", "ReadUsage", m.UsageQuery, reports.UsageReport)
REQUEST_LEASE = Call("Peer", "Plead", leases.LeaseRequest, leases.Vote)
READ_BLOB_STATUS = Call("Peer", "ReadBlobStatus", blobs.BlobQuery, blobs.BlobStatus)
FETCH_BLOB = Call("Peer", "FetchBlob", blobs.BlobQuery, blobs.BlobStatus)
READ_CHUNKS = Call("Peer", "ReadChunks", blobs.ChunkQuery, blobs.ChunkReply)
STORE_CHUNKS = Call("Peer", "StoreChunks", blobs.ChunkUpload, blobs.BlobStatus)
READ_KEYS = Call("Peer", "ReadKeys", keys.KeyQuery, keys.KeyReply)
STORE_KEYS = Call("Peer", "StoreKeys", keys.KeyUpload, m.Stored)
INSPECT = Call("Peer", "Inspect", blobs.ImageQuery, blobs.ImageAnswer)
READ_AUDIT = Call("Peer", "ReadDeeds", m.Query, reports.AuditReport)
READ_ENROLMENT = Call("Peer", "ReadEnrolment", users.UserQuery, revocations.Certificates)
SIGN = Call("Peer", "Sign", Signed, m.SignerReply)

SYNC_DIRECTORY = Call("Fleet", "Swap", zones.DirectorySync, zones.DirectorySync)
DELIVER = Call("Fleet", "Deliver", envelopes.Envelope, envelopes.Reply)
LOCATE_BLOB = Call("Fleet", "LocateBlob", blobs.BlobQuery, blobs.BlobStatus)
PULL_CHUNKS = Call("Fleet", "PullChunks", blobs.ChunkQuery, blobs.ChunkReply)
FORWARD = Call("Gateway", "Forward", envelopes.Envelope, envelopes.Reply)
LIST_ZONES = Call("Gateway", "ListZones", m.Nothing, zones.ZoneRecords)
LOCATE = Call("Gateway", "Locate", m.Query, zones.HomeLocation)
REGISTER = Call("Gateway", "Register", m.News, m.Nothing)
REQUEST_ZONE_BIDS = Call("Gateway", "Enquire", assignments.ZoneBidRequest, assignments.ZoneBids)
ANSWER_USER = Call("Zone", "AnswerUser", Signed, envelopes.UserAnswer)
READ_HOME_RECORD = Call("Zone", "ReadCharter", m.Query, zones.HomeLocation)
ASK_ZONE = Call("Zone", "Quote", BidRequest, assignments.ZoneBid)
GIVE_TURN = Call("Zone", "GiveTurn", Turn, m.Nothing)
EXCHANGE_STATUS = Call("Zone", "Confer", assignments.ZoneStatus, assignments.ZoneStatus)
LIST_BLOBS = Call("Zone", "ListParcels", m.Query, blobs.BlobNames)

TUNNEL = Call("Tunnel", "Open", pipes.Chunk, pipes.Chunk)
CONSOLE = Call("Console", "Attach", pipes.Chunk, pipes.Chunk, AUTHORS)

PUBLISH = Call("Listener", "Publish", m.News, topology.PublishReply)

RELAY = Call("Control", "Relay", Signed, envelopes.UserAnswers, USERS)
SUBMIT = Call("Control", "Submit", m.News, m.Stored, AUTHORS)
LOOK_UP = Call("Control", "LookUp", m.Query, m.StackRecords, AUTHORS)
FIND = Call("Control", "Find", m.Wanted, m.News, AUTHORS)
LIST_CONTACTS = Call("Control", "ListContacts", m.Nothing, m.Contacts, USERS)
FIND_ENDPOINTS = Call("Control", "Direct", m.Query, m.LearningEndpoints, USERS)
LIST_NODES = Call("Control", "ListNodes", m.Nothing, reports.NodeReport, READERS)
LIST_TASKS = Call("Control", "ListTasks", m.Query, reports.TaskReport, READERS)
LIST_EVENTS = Call("Control", "ListEvents", m.EventQuery, reports.EventReport, READERS)
LIST_USAGE = Call("Control", "ListUsage", m.UsageQuery, reports.UsageReport, READERS)
EXPLAIN = Call("Control", "Explain", m.Query, reports.PlacementReport, READERS)
PREVIEW = Call("Control", "Preview", Request, reports.PlacementReport, AUTHORS)
PLAN_MOVES = Call("Control", "PlanMoves", m.Query, reports.MoveReport, READERS)
REBALANCE = Call("Control", "Rebalance", m.Query, reports.MoveReport, AUTHORS)
GATHER_BIDS = Call("Control", "GatherBids", m.BidQuery, m.Bids, AUTHORS)
READ_TOPOLOGY = Call("Control", "ReadTopology", m.Nothing, topology.TopologyReport, OVERSEERS)
FIND_HOLDERS = Call("Control", "FindKeepers", blobs.Audience, m.News, AUTHORS)
UPLOAD_CHUNKS = Call("Control", "UploadChunks", blobs.ChunkUpload, blobs.BlobStatus, AUTHORS)
FIND_BLOB = Call("Control", "FindBlob", blobs.BlobQuery, blobs.BlobStatus, AUTHORS)
DOWNLOAD_CHUNKS = Call("Control", "DownloadChunks", blobs.ChunkQuery, blobs.ChunkReply)
UPLOAD_KEYS = Call("Control", "UploadKeys", keys.KeyUpload, m.Stored, AUTHORS)
FIND_KEYS = Call("Control", "FindKeys", keys.KeyQuery, keys.KeyReply, AUTHORS)
RESOLVE = Call("Control", "Resolve", blobs.ImageQuery, blobs.ImageAnswer, AUTHORS)
LIST_AUDIT = Call("Control", "ListDeeds", m.Query, reports.AuditReport, READERS)
LIST_ACCOUNTS = Call("Control", "ListAccounts", users.UserQuery, users.AccountReport, READERS)
FIND_CERTIFICATES = Call("Control", "FindCertificates", users.UserQuery, revocations.Certificates)
CUT_OFF = Call("Control", "CutOff", Signed, revocations.Inventory)
DUMP = Call("Control", "Dump", BackupPage, BackupPage)
RESTORE = Call("Control", "Restore", BackupPage, m.Stored)

CERTIFY = Call("Member", "Certify", Signed, m.SignerReply)
READ_REVOCATION = Call("Member", "ReadRevocation", m.Nothing, m.News)

JOIN = Call("Door", "Join", m.JoinRequest, m.SignerReply)
ANNOUNCE = Call("Door", "Announce", Signed, m.Nothing)
RENEW = Call("Door", "Renew", Signed, m.SignerReply)
