"""Reads a stack's records, and signs and submits the next ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fogorch.client.connection import Connection
from fogorch.client.notebook import Note, Notebook
from fogorch.client.receipts import Receipt, digest_text
from fogorch.core import calls
from fogorch.core.bindings import Binding
from fogorch.core.errors import InputError, NotFoundError, ProtocolError, SupersededError, UnreachableError
from fogorch.core.identity import Credentials
from fogorch.core.messages import News, Query, Stored, Wanted
from fogorch.core.names import check_name
from fogorch.core.requests import MAX_REQUEST_BYTES, Mandate, Request
from fogorch.core.resources import format_size
from fogorch.core.signing import Signed, Trust, Verified
from fogorch.core.stack import Stack
from fogorch.core.taints import TaintOrder
from fogorch.core.zones import Charter

R = TypeVar("R", Request, Binding, TaintOrder)


@dataclass(frozen=True, slots=True)
class Basis:
    """A stack as `node` knows it. One that it has never heard of has an empty request with counter 0."""

    node: str
    request: Request
    signed: Signed | None
    bindings: tuple[Binding, ...]
    warnings: tuple[str, ...] = ()


class Author:
    """It builds only on what a user signed: a stolen node must not get its own words countersigned."""

    def __init__(self, connection: Connection, credentials: Credentials, notebook: Notebook) -> None:
        self._connection = connection
        self._credentials = credentials
        self._notebook = notebook
        self._trust = Trust(credentials.authority)

    def look_up(self, stack: str, zone: str = "") -> Basis:
        """A new stack's home will be `zone`, or else that of the node that answers."""
        found = self._connection.call(calls.LOOK_UP, Query(check_name("stack", stack), zone))
        request = Request(Stack(stack), counter=0, deleted=True, home=found.zone)
        doubt = (
            f"zone {found.silent[0]} does not answer, and may know a stack named {stack}"
            if found.silent
            else ""
        )
        if doubt and self._notebook.about(stack).counter:
            raise UnreachableError(doubt)
        if found.request:
            request = self._checked(self._trust.verify(Request, found.request))
        bindings = tuple(self._checked(self._trust.verify(Binding, signed)) for signed in found.bindings)
        if request.stack.name != stack:
            raise ProtocolError(f"{found.node} was asked about {stack}, and answered about another stack")
        return Basis(found.node, request, found.request, bindings, (doubt,) * bool(doubt))

    def look_up_known(self, stack: str) -> Basis:
        basis = self.look_up(stack)
        if not basis.signed and not self._notebook.about(stack).counter:
            self._connection.call(calls.LIST_TASKS, Query(stack))  # Its error names the likely stack.
        return basis

    def look_up_current(self, stack: str) -> Basis:
        """For a change that keeps the rest of the stack, and so would undo a version that it had not seen."""
        basis, noted = self.look_up_known(stack), self._notebook.about(stack).counter
        if basis.request.counter < noted:
            raise UnreachableError(
                f"{basis.node} has not heard of your version {noted} of {stack}; "
                "try later, or deploy the file again"
            )
        if basis.request.deleted:
            raise NotFoundError(f"the stack {stack!r} has been removed")
        return basis

    def find(self, kind: type[R], key: str, zone: str) -> R | None:
        found = self._connection.call(calls.FIND, Wanted((key,), zone)).records
        return next((self._checked(self._trust.verify(kind, signed)) for signed in found), None)

    def revise(self, basis: Basis, request: Request) -> Receipt:
        """Submits `request` as the next version. If it changes nothing, the last one is submitted again."""
        stack = request.stack.name
        note = self._notebook.about(stack)
        if basis.signed and request == basis.request and request.counter >= note.counter:
            return self.confirm(basis, [basis.signed], changed=False)
        request = self._with_binder(request, basis, note)
        request = replace(request, charter=request.charter or self.sign(Charter(stack, request.home)))
        parent = basis.signed.digest if basis.signed else 0
        request = replace(request, counter=max(request.counter, note.counter) + 1, parent=parent)
        signed = self.sign(request)
        if len(signed.payload) > MAX_REQUEST_BYTES:
            size, limit = format_size(len(signed.payload)), format_size(MAX_REQUEST_BYTES)
            raise InputError(f"{stack} takes {size}, and the limit is {limit}; split it into several stacks")
        self._notebook.note_stack(stack, Note(note.counter, request.mandate))
        receipt = self.confirm(replace(basis, request=request, signed=signed), [signed], changed=True)
        self._notebook.note_stack(stack, Note(request.counter, request.mandate))
        return receipt

    def confirm(self, basis: Basis, records: Sequence[Signed], *, changed: bool) -> Receipt:
        assert basis.signed
        stack, stored = basis.request.stack.name, self.submit(records)
        if stored.superseded:
            raise SupersededError(
                f"someone changed {stack} at the same time, and that change won; look, and try again"
            )
        warnings = basis.warnings + (
            "only one node holds this change so far: it is lost if that node's disk is",
        ) * (stored.copies == 1)
        return Receipt(
            stack, basis.request.counter, digest_text(basis.signed.digest), changed, stored.copies, warnings
        )

    def sign(self, record: object) -> Signed:
        return self._trust.sign(record, self._credentials)

    def submit(self, records: Sequence[Signed]) -> Stored:
        return self._connection.call(calls.SUBMIT, News(tuple(records)))

    def _with_binder(self, request: Request, basis: Basis, note: Note) -> Request:
        """A stack gets its binder when it first has data to bind, and keeps it even through `rm`."""
        mandate = request.mandate or note.mandate
        if not mandate and any(group.claims for group in request.stack.groups):
            mandate = self.sign(Mandate(request.stack.name, basis.node))
        binder = self._trust.verify(Mandate, mandate).record.binder if mandate else ""
        return replace(request, binder=binder, mandate=mandate)

    def _checked(self, entry: Verified[R]) -> R:
        entry.record.check_author(entry.author, self._trust)
        return entry.record
