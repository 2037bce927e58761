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

LIST_MODELS = Call("Registry", "ListModels", r.Reference, r.Catalogue, USERS)
AWAIT_PROMOTION = Call("Registry", "AwaitPromotion", r.Reference, r.Catalogue, USERS)
LOCATE_MODEL = Call("Registry", "LocateModel", r.Reference, r.Located, USERS)
DOWNLOAD = Call("Registry", "Download", Piece, Chunk, USERS | _NODES)
UPLOAD = Call("Registry", "Upload", Piece, Offset, AUTHORS)
COMMIT = Call("Registry", "Commit", r.Submission, r.ModelVersion, AUTHORS)
EDIT_MODEL = Call("Registry", "EditModel", r.Edit, r.ModelInfo, AUTHORS)
DELETE_MODEL = Call("Registry", "DeleteModel", r.Reference, Nothing, AUTHORS)

LIST_FEDERATIONS = Call("Federations", "ListFederations", m.Seat, m.FederationList, USERS)
CREATE = Call("Federations", "Create", Definition, Federation, AUTHORS)
AMEND = Call("Federations", "Amend", Definition, Federation, AUTHORS)
START = Call("Federations", "Start", m.Launch, Federation, AUTHORS)
CANCEL = Call("Federations", "Cancel", m.Seat, Federation, AUTHORS)
DISSOLVE = Call("Federations", "Dissolve", m.Seat, Nothing, AUTHORS)
EXPEL = Call("Federations", "Expel", m.Seat, Federation, AUTHORS)
ANNOTATE = Call("Federations", "Annotate", m.Remark, Federation, AUTHORS)
ENTER = Call("Federations", "Enter", m.Seat, Federation, _MEMBERS)
LEAVE = Call("Federations", "Leave", m.Seat, Nothing, _MEMBERS)
READ_LINEAGE = Call("Federations", "ReadLineage", m.Cursor, m.Lineage, _MEMBERS)
POST = Call("Federations", "Post", m.Letter, Nothing, _MEMBERS)
READ_MAIL = Call("Federations", "ReadMail", m.Cursor, m.Letters, _MEMBERS)

WORK = Call("Training", "Work", m.Shift, m.WorkItem, _MEMBERS)
CONSULT = Call("Training", "Consult", m.Shift, m.WorkItem, _MEMBERS)
TAKE = Call("Training", "Take", Piece, Chunk, _MEMBERS | _NODES)
HAND = Call("Training", "Hand", Piece, Offset, _MEMBERS | _NODES)
REPORT_BATCH = Call("Training", "Muster", m.Batch, m.Tally, _NODES)

BORROW = Call("Outpost", "Borrow", Piece, Chunk, USERS)
BRING = Call("Outpost", "Bring", Piece, Offset, _MEMBERS)
POOL = Call("Outpost", "Pool", m.Shift, Nothing, _MEMBERS)
