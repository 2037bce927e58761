"""A stack's past versions."""

from dataclasses import dataclass, replace

from fogorch.client.differences import Change, compare
from fogorch.client.record_client import RecordClient, StackState
from fogorch.errors import FogorchError, NotFoundError
from fogorch.records.requests import ChangeKind
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.spec.stack import Stack


@dataclass(frozen=True, slots=True)
class Version:
    """`changes` lead to it from the one before, as they took effect. `outcome` is empty if all went well."""

    number: int
    made_at: float
    author: str
    note: str
    outcome: str
    changes: tuple[Change, ...]


def versions(records: RecordClient, state: StackState) -> tuple[Version, ...]:
    query = Query(state.request.stack.name, state.request.home)
    past = _past(records, replace(state, failures=records.connection.call(calls.LIST_TASKS, query).failures))
    first = Stack(state.request.stack.name) if 1 in (past[0].counter, past[0].ordinal) else past[0].stack
    return tuple(
        Version(
            each.counter,
            each.made_at,
            each.author,
            each.note,
            _outcome(each, is_last=each is past[-1]),
            compare(before, each.stack),
        )
        for before, each in zip([first, *(each.stack for each in past)], past, strict=False)
    )


def _outcome(version: PastVersion, *, is_last: bool) -> str:
    notable = (each for each in version.updates if each.reason or not each.is_over)
    return "; ".join(
        f"{each.group} {each if each.reason or is_last else 'was still being updated'}" for each in notable
    )


def target(records: RecordClient, state: StackState, version: int | None) -> PastVersion:
    """The version to roll back to: by default, the last that differs and whose update came to an end."""
    past, name = _past(records, state), state.request.stack.name
    if version is None:
        differing = (each for each in past if not each.deleted and compare(each.stack, state.request.stack))
        usable = [each for each in differing if all(update.is_over for update in each.updates)]
    else:
        usable = [each for each in past if each.counter == version and not each.deleted]
    if not usable:
        what = "no earlier version that differs" if version is None else f"no version {version} to go back to"
        raise NotFoundError(f"{name} has {what}; `fogorch history {name}` lists those that are kept")
    found = usable[-1]
    was_removed = any(each.deleted for each in past if each.counter > found.counter)
    if was_removed and any(group.blobs for group in found.stack.groups):
        raise FogorchError(
            f"the files and secrets of version {found.counter} went with `rm`; deploy its file again"
        )
    return found


def with_data(records: RecordClient, state: StackState) -> Stack:
    """The version whose data the nodes have: the present one, or the last before `rm`."""
    if state.request.deleted and state.signed:
        for version in reversed(_past(records, state)):
            if ChangeKind.of(version.note) is ChangeKind.PURGE or not version.deleted:
                return version.stack
    return state.request.stack


def _past(records: RecordClient, state: StackState) -> list[PastVersion]:
    """Oldest first, up to the present one."""
    name, now = state.request.stack.name, state.request
    found = (entry.record for entry in records.find_all(PastVersion, past_version_keys(name), now.home))
    earlier = (each for each in found if each.stack.name == name and each.counter < now.counter)
    return [*sorted(earlier, key=lambda each: each.counter), state.past_version]
