"""The calls of the registry and of federations. Users dial out for all of them, and so do nodes."""

from fogorch.learning.federated import messages as m
from fogorch.learning.federated import registry as r
from fogorch.learning.federated.federations import Definition, Federation
from fogorch.learning.federated.transfers import Offset, Piece
from fogorch.rpc.calls import AUTHORS, Call
from fogorch.rpc.messages import Nothing
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import USERS, Role

_MEMBERS = AUTHORS | {Role.PARTICIPANT}
_NODES = frozenset({Role.NODE})

LIST_MODELS = Call("Registry", "ListModels", r.Reference, r.ModelList, USERS)
AWAIT_PROMOTION = Call("Registry", "AwaitPromotion", r.Reference, r.ModelList, USERS)
LOCATE_MODEL = Call("Registry", "LocateModel", r.Reference, r.ModelLocation, USERS)
DOWNLOAD = Call("Registry", "Download", Piece, Chunk, USERS | _NODES)
UPLOAD = Call("Registry", "Upload", Piece, Offset, AUTHORS)
COMMIT = Call("Registry", "Commit", r.CommitRequest, r.ModelVersion, AUTHORS)
EDIT_MODEL = Call("Registry", "EditModel", r.Edit, r.ModelInfo, AUTHORS)
DELETE_MODEL = Call("Registry", "DeleteModel", r.Reference, Nothing, AUTHORS)

LIST_FEDERATIONS = Call("Federations", "ListFederations", m.FederationRef, m.FederationList, USERS)
CREATE = Call("Federations", "Create", Definition, Federation, AUTHORS)
UPDATE = Call("Federations", "Amend", Definition, Federation, AUTHORS)
START = Call("Federations", "Start", m.StartRequest, Federation, AUTHORS)
CANCEL = Call("Federations", "Cancel", m.FederationRef, Federation, AUTHORS)
DELETE = Call("Federations", "Dissolve", m.FederationRef, Nothing, AUTHORS)
EXPEL = Call("Federations", "Expel", m.FederationRef, Federation, AUTHORS)
ANNOTATE = Call("Federations", "Annotate", m.Annotation, Federation, AUTHORS)
JOIN = Call("Federations", "Enter", m.FederationRef, Federation, _MEMBERS)
LEAVE = Call("Federations", "Leave", m.FederationRef, Nothing, _MEMBERS)
READ_LINEAGE = Call("Federations", "ReadLineage", m.Cursor, m.Lineage, _MEMBERS)
POST = Call("Federations", "Post", m.Mail, Nothing, _MEMBERS)
READ_MAIL = Call("Federations", "ReadMail", m.Cursor, m.MailList, _MEMBERS)

WORK = Call("Training", "Work", m.WorkRequest, m.WorkItem, _MEMBERS)
CONSULT = Call("Training", "Consult", m.WorkRequest, m.WorkItem, _MEMBERS)
DOWNLOAD_IN_ROUND = Call("Training", "Take", Piece, Chunk, _MEMBERS | _NODES)
UPLOAD_IN_ROUND = Call("Training", "Hand", Piece, Offset, _MEMBERS | _NODES)
REPORT_BATCH = Call("Training", "Muster", m.Batch, m.BatchStatus, _NODES)

DOWNLOAD_VIA_ZONE = Call("Outpost", "Borrow", Piece, Chunk, USERS)
UPLOAD_VIA_ZONE = Call("Outpost", "Bring", Piece, Offset, _MEMBERS)
SUBMIT_VIA_ZONE = Call("Outpost", "Pool", m.WorkRequest, Nothing, _MEMBERS)
