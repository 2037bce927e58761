"""Reads signed records from the cluster, and signs and submits new ones."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fogorch.client import request_edits
from fogorch.client.connection import Connection
from fogorch.client.local_state import LocalState, Submission
from fogorch.errors import InputError, NotFoundError, ProtocolError, SupersededError, UnreachableError
from fogorch.records.bindings import Binding, next_purge
from fogorch.records.members import NodeLabels, NodeRecord
from fogorch.records.requests import MAX_REQUEST_BYTES, Mandate, Request, VersionFloor
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import (
    Direction,
    FailedCopy,
    GroupUpdate,
    PastVersion,
    Rollout,
    in_effect,
    updates_of,
    with_late_failures,
)
from fogorch.records.taints import TaintOrder
from fogorch.records.users import Account
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Query, Stored, Wanted
from fogorch.security.identity import Credentials
from fogorch.security.signing import Signed, Verified
from fogorch.spec.names import check_name
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Stack
from fogorch.spec.versions import PROTOCOL, too_old

R = TypeVar(
    "R", Request, Binding, TaintOrder, PastVersion, Account, NodeRecord, NodeLabels, Revocation, VersionFloor
)


@dataclass(frozen=True, slots=True)
class Receipt:
    """`copies` nodes had the change on disk when it was acknowledged. `digest` tells equal versions apart."""

    stack: str
    version: int
    digest: str
    changed: bool
    copies: int
    warnings: tuple[str, ...] = ()


def digest_text(digest: int) -> str:
    return f"{digest:016x}"


@dataclass(frozen=True, slots=True)
class StackState:
    """A stack as `node` knows it. The `request` is the one in effect, after any rollback.

    A stack that the node has never heard of has an empty request with counter 0.
    """

    node: str
    request: Request
    signed: Signed | None
    bindings: tuple[Binding, ...]
    submitted: Submission
    """What this user had last submitted when the stack was looked up."""
    warnings: tuple[str, ...] = ()
    author: str = ""
    updates: tuple[GroupUpdate, ...] = ()
    broken: tuple[str, ...] = ()
    protocol: int = 0
    """The protocol version that `node` speaks."""
    remembered: Stack | None = None
    """Goes into the history in place of the request's stack, if more is known of its volumes by now."""

    failures: tuple[FailedCopy, ...] = ()
    version_floor: int = 0

    @property
    def past_version(self) -> PastVersion:
        now, stack = self.request, self.remembered or self.request.stack
        updates = with_late_failures(self.updates, self.failures)
        return PastVersion(stack, now.counter, now.deleted, self.author, now.note, now.made_at, updates)


class RecordClient:
    """Every record is verified when it is read, so a stolen node cannot get a user to sign its forgery."""

    def __init__(self, connection: Connection, credentials: Credentials, local_state: LocalState) -> None:
        self.connection = connection
        self.credentials = credentials
        self._local_state = local_state
        self.trust = connection.trust

    def look_up(self, stack: str, zone: str = "") -> StackState:
        """A new stack's home will be `zone`, the one last used, or else that of the node that answers."""
        last = self._local_state.last_submission(check_name("stack", stack))
        try:
            found = self.connection.call(calls.LOOK_UP, Query(stack, zone or last.home))
        except NotFoundError as error:
            if zone or not last.home:
                raise
            raise NotFoundError(
                f"{error}; that was the home of {stack}, and `deploy --zone` names another"
            ) from None
        request = Request(Stack(stack), counter=0, deleted=True, home=found.zone)
        doubts = tuple(
            f"zone {silent} does not answer, and may know a stack named {stack}"
            for silent in found.unreachable[:1]
        )
        if doubts and last.counter:
            raise UnreachableError(doubts[0])
        author, updates = "", tuple[GroupUpdate, ...]()
        if found.request:
            entry = self.verified(Request, found.request)
            rollout = self.trust.verify(Rollout, found.rollout).record if found.rollout else None
            author, updates = entry.author.name, updates_of(entry.record, entry.digest, rollout)
            request = in_effect(entry.record, updates)
        bindings = tuple(
            self.verified(Binding, signed).record.after(request.purge) for signed in found.bindings
        )
        if request.stack.name != stack:
            raise ProtocolError(f"{found.node} was asked about {stack}, and answered about another stack")
        return StackState(
            found.node,
            request,
            found.request,
            bindings,
            last,
            doubts,
            author,
            updates,
            found.broken,
            found.protocol,
            version_floor=self.verified(VersionFloor, found.version_floor).record.counter
            if found.version_floor
            else 0,
        )

    def look_up_known(self, stack: str) -> StackState:
        state = self.look_up(stack)
        if not state.signed and not state.submitted.counter:
            self.connection.call(calls.LIST_TASKS, Query(stack))  # Its error names the likely stack.
        return state

    def look_up_current(self, stack: str) -> StackState:
        """For a change that keeps the rest of the stack, and so would undo a version that it had not seen."""
        state = self.look_up_known(stack)
        if state.request.counter < state.submitted.counter:
            raise UnreachableError(
                f"{state.node} has not heard of your version {state.submitted.counter} of {stack}; "
                "try later, or deploy the file again"
            )
        if state.request.deleted:
            raise NotFoundError(f"the stack {stack!r} has been removed")
        return state

    def check_deletions(self, state: StackState, last: Submission) -> None:
        """A node that is behind must not lead a user to delete data, or to undo a deletion, unawares."""
        seen, stack = state.request, state.request.stack.name
        is_behind = (seen.counter, seen.purge) < (last.counter, last.purge)
        if is_behind and seen.purge != last.purge and seen.home == last.home:
            path = self._local_state.path_of(stack)
            way_out = f", or delete {path} to build on what it has" if path else ""
            raise UnreachableError(
                f"{state.node} does not have your version {last.counter} of {stack}, and the two differ by "
                f"an `rm --volumes`; try later{way_out}"
            )

    def find(self, kind: type[R], key: str, zone: str) -> R | None:
        return next((entry.record for entry in self.find_all(kind, (key,), zone)), None)

    def find_all(self, kind: type[R], keys: tuple[str, ...], zone: str) -> list[Verified[R]]:
        answer = self.connection.call(calls.FIND, Wanted(keys, zone)).records
        found = [self.verified(kind, signed) for signed in answer]
        return [entry for entry in found if entry.key in keys]

    def of_kind(self, kind: type[R], mixed: Iterable[Signed]) -> list[R]:
        """Picks out and verifies the records of one kind."""
        return [self.verified(kind, signed).record for signed in mixed if signed.is_a(kind)]

    def verified(self, kind: type[R], signed: Signed) -> Verified[R]:
        entry = self.trust.verify(kind, signed)
        entry.record.check_author(entry.author, self.trust)
        return entry

    def update(self, record: object, what: str) -> None:
        """Submits the next version of a record, and fails if someone else's version of it has won."""
        if self.submit([self.sign(record)]).superseded:
            raise SupersededError(f"someone changed {what} at the same time, and won; look, and try again")

    def revise(
        self,
        state: StackState,
        request: Request,
        command: str,
        *,
        is_deploy: bool = False,
        deletes_data: bool = False,
        anyway: bool = False,
        urgent: Collection[str] = (),
        steps: Sequence[Binding] = (),
    ) -> Receipt:
        """Submits `request` as the stack's next version, with `command` as its line in the history.

        If it changes nothing, the last version is submitted again, unless a new one is wanted `anyway`.
        `steps` are changes of bindings that go with it. The `urgent` groups wait for no window or hold.
        """
        stack = request.stack.name
        if state.request.protocol > PROTOCOL and not request.deleted:
            raise InputError(f"{stack} was deployed with a later release of fogorch; upgrade this one")
        # Read it again: another command on this machine may have changed the stack since the look-up.
        last = self._local_state.last_submission(stack)
        if deletes_data:
            moves = (binding.moves for binding in state.bindings)
            request = replace(request, purge=next_purge([request.purge, last.purge, *moves]))
        else:
            self.check_deletions(state, last)
        is_in_effect = all(update.direction is Direction.FORWARD for update in state.updates)
        # Neither a version whose answer was lost, nor one that a restore has missed, may outrank this one.
        latest = max(last.counter, last.sent, state.version_floor)
        is_same = (
            request_edits.hurried(request, urgent) == state.request
            and request.counter >= latest
            and is_in_effect
        )
        if state.signed and is_same and not anyway and not steps:
            return self.confirm(state, [state.signed], changed=False)
        request = self._with_binder(request, state, last)
        counter = max(request.counter, latest) + 1
        request = replace(
            request,
            counter=counter,
            last_deploy=counter if is_deploy else request.last_deploy,
            parent=state.signed.digest if state.signed else 0,
            home_record=request.home_record or self.sign(HomeRecord(stack, request.home)),
            note=command,
            made_at=self.connection.wall(),
        )
        request = request_edits.as_update(request, state.request, state.updates, state.broken)
        request, past = (
            request_edits.archived(request, state.past_version) if state.signed else (request, None)
        )
        request = request_edits.hurried(request, urgent).stamped()
        if request.protocol > state.protocol:  # That node would not know to refuse it.
            raise too_old([state.node])
        signed = self.sign(request)
        if len(signed.payload) > MAX_REQUEST_BYTES:
            size, limit = format_size(len(signed.payload)), format_size(MAX_REQUEST_BYTES)
            raise InputError(f"{stack} takes {size}, and the limit is {limit}; split it into several stacks")
        self._local_state.save_submission(stack, replace(last, mandate=request.mandate, sent=request.counter))
        records = [signed, self.sign(past)] if past else [signed]
        records += map(self.sign, steps)
        receipt = self.confirm(replace(state, request=request, signed=signed), records, changed=True)
        self._local_state.save_submission(
            stack, Submission(request.counter, request.mandate, 0, request.home, request.purge)
        )
        return replace(receipt, warnings=(*receipt.warnings, *_window_notice(request, state.request)))

    def confirm(self, state: StackState, records: Sequence[Signed], *, changed: bool) -> Receipt:
        assert state.signed
        stack, stored = state.request.stack.name, self.submit(records)
        if stored.superseded:
            raise SupersededError(
                f"someone changed {stack} at the same time, and that change won; look, and try again"
            )
        warnings = state.warnings
        if stored.copies == 1:
            warnings += ("only one node holds this change so far: it is lost if that node's disk is",)
        return Receipt(
            stack, state.request.counter, digest_text(state.signed.digest), changed, stored.copies, warnings
        )

    def sign(self, record: object) -> Signed:
        return self.trust.sign(record, self.credentials)

    def submit(self, records: Sequence[Signed]) -> Stored:
        return self.connection.call(calls.SUBMIT, News(tuple(records)))

    def _with_binder(self, request: Request, state: StackState, last: Submission) -> Request:
        """A stack gets its binder when it first has data to bind, and keeps it until that is deleted."""
        known = [(self.trust.verify(Mandate, s).record, s) for s in (request.mandate, last.mandate) if s]
        known = [(mandate, signed) for mandate, signed in known if mandate.moves == request.purge]
        if known:
            return replace(request, binder=known[0][0].binder, mandate=known[0][1])
        if not any(group.claims for group in request.stack.groups):
            return replace(request, binder="", mandate=None)
        mandate = Mandate(request.stack.name, state.node, request.purge)
        return replace(request, binder=state.node, mandate=self.sign(mandate))


def _window_notice(request: Request, last: Request) -> list[str]:
    window, revisions = request.stack.window, {group.revision for group in request.stack.groups}
    changed = (group for group in last.stack.groups if group.revision not in revisions)
    if window and not all(request.is_urgent(group.name) for group in changed):
        return [f"what runs changes only in the update window {window}; --now overrides that"]
    return []
