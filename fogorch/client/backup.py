"""Makes a backup of a cluster, and restores one."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from fogorch.blobs.keys import root_of
from fogorch.client import blob_transfers
from fogorch.client.key_client import KeyClient, assignment_in
from fogorch.client.nodes import list_nodes
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.backups import Backup, BackupOrder, BackupPage, SavedKey, check_passphrase, check_target
from fogorch.records.bindings import Binding, Stage
from fogorch.records.blobs import Audience
from fogorch.records.requests import Request, VersionFloor
from fogorch.records.rollouts import PastVersion
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.security.encryption import unsealed_authority
from fogorch.security.identity import key_to_pem, to_der
from fogorch.security.signing import Signed, Verified

_SPARE_VERSIONS = 1000
_LONGEST_AGE_S = 10**8
"""About three years. A wrong clock must not use up the 32 bits of a version."""


@dataclass(frozen=True, slots=True)
class BackupReport:
    """What was saved or restored. `parcels` counts the files and secrets, and `gaps` say what was not."""

    path: str
    made_at: float
    zones: tuple[str, ...]
    stacks: tuple[str, ...]
    parcels: int
    gaps: tuple[str, ...]


def back_up(records: RecordClient, path: Path, passphrase: str) -> BackupReport:
    check_passphrase(passphrase)
    is_replacing = check_target(path)
    connection = records.connection
    nodes, made_at = connection.call(calls.LIST_NODES, Nothing()), connection.wall()
    order = records.sign(BackupOrder(made_at))
    sealed = connection.call(calls.CERTIFY, order).authority_key
    authority = unsealed_authority(sealed, records.credentials, records.trust)
    saved = [page for zone in sorted({node.zone for node in nodes.nodes}) for page in pages(records, zone)]
    requests, keys, needed = _requests(records, saved), list[SavedKey](), set[str]()
    gaps = [f"{zone} does not answer" for zone in nodes.unreachable]
    past = records.of_kind(PastVersion, contents(saved))
    for name, entry in requests.items():
        request, stacks = entry.record, [version.stack for version in past if version.stack.name == name]
        groups = (*(group for stack in stacks for group in stack.groups), *request.specs)
        audiences = {
            (each, Audience(name, request.home, g.constraints)): None for g in groups for each in g.key_names
        }
        found = KeyClient(records, request).collect(
            entry.signed, {each: None for each, _ in audiences}, stacks
        )
        keys += (SavedKey(audience, each, found[each]) for each, audience in audiences if each in found)
        needed |= (own := _key_names(request))
        if own - found.keys():
            gaps.append(f"no node that answers has all the keys of {name}")
    blobs, download = set[str](), blob_transfers.Download(connection)

    def chunks() -> Iterator[bytes]:
        for each in (each for each in keys if root_of(each.name) and each.name not in blobs):
            request = requests[each.audience.stack].record
            try:
                yield from download.chunks(each.audience, each.name, (request.home, *request.blob_zones))
                blobs.add(each.name)
            except NotFoundError as error:
                gaps.extend([str(error)] if each.name in needed else [])

    backup = Backup(
        made_at, to_der(authority.certificate), key_to_pem(authority.key), tuple(saved), (), tuple(keys)
    )
    written = path.with_name(f"{path.name}.partial") if is_replacing else path
    backup.write(written, passphrase, chunks())
    path = written if gaps else written.replace(path)
    zones = tuple(dict.fromkeys(page.zone for page in saved))
    return BackupReport(str(path), made_at, zones, tuple(requests), len(blobs), tuple(dict.fromkeys(gaps)))


def restore(records: RecordClient, path: Path, passphrase: str) -> BackupReport:
    """Blobs and keys go first, as in a deploy."""
    backup, restored = Backup.read(path, passphrase), []
    if backup.certificate != to_der(records.credentials.authority):
        raise InputError(f"{path} is of another cluster; start its first node with `fogorch agent --restore`")
    records = copy(records)  # The authority may have a new key, and have forgotten some of the authors.
    records.trust = records.trust.tolerating(contents(backup.pages))
    blobs, gaps = _restore_blobs(records, backup, path)
    gaps += _restore_keys(records, backup)
    zones = {node.zone for node in list_nodes(records.connection)}
    floor = records.sign(_version_floor(records, backup))
    for zone in sorted(zones):
        records.connection.call(calls.RESTORE, BackupPage(zone, records=(floor,)))
    for page in backup.pages:
        if page.zone in zones:
            records.connection.call(calls.RESTORE, _with_vouchers(records, page))
            restored.append(page)
        else:
            gaps.append(f"zone {page.zone} has no node that answers")
    done = tuple(dict.fromkeys(page.zone for page in restored))
    stacks = tuple(name for name, entry in _requests(records, restored).items() if entry.record.home in done)
    for name in stacks:
        if not records.look_up(name).signed:
            gaps.append(f"{name} was signed with a key that has been revoked since; deploy its file again")
    return BackupReport(str(path), backup.made_at, done, stacks, blobs, tuple(dict.fromkeys(gaps)))


def _restore_blobs(records: RecordClient, backup: Backup, path: Path) -> tuple[int, list[str]]:
    """Returns how many there were, and the gaps. What only a past version names is no gap."""
    requests = _requests(records, list(backup.pages)).values()
    needed = {name for entry in requests for name in _key_names(entry.record)}
    uploads, gaps = blob_transfers.Uploads(records.connection), []
    with backup.chunks(path) as read:
        for each in backup.keys:
            try:
                if root_of(each.name) and each.name not in uploads.copies:
                    uploads.add(each.audience, each.name, read)
            except FogorchError as error:
                gaps += [f"{each.audience.stack}: {error}"] if each.name in needed else []
    return len(uploads.copies), gaps


def _restore_keys(records: RecordClient, backup: Backup) -> Iterator[str]:
    """Gives each group's keys to a zone that had the group. Yields the gaps."""
    saved, known = contents(backup.pages), {each.name: each.key for each in backup.keys}
    past, bindings = records.of_kind(PastVersion, saved), records.of_kind(Binding, saved)
    assignments = [signed for signed in saved if signed.is_a(ZoneAssignment)]
    for name, entry in _requests(records, list(backup.pages)).items():
        request = entry.record
        bound = [each.after(request.purge) for each in bindings if each.stack == name]
        key_client = KeyClient(records, request, bound, assignment_in(assignments, request, records.trust))
        earlier = (group for each in past if each.stack.name == name for group in each.stack.groups)
        groups = {(g.name, g.constraints, *g.key_names): g for g in (*earlier, *request.specs)}
        for group in groups.values():
            try:
                if keys := {each: known[each] for each in group.key_names if each in known}:
                    key_client.hand_over(group, keys)
            except FogorchError as error:
                if group in request.specs:
                    yield f"{name}: {error}"


def _key_names(request: Request) -> set[str]:
    return {name for group in request.specs for name in group.key_names}


def _version_floor(records: RecordClient, backup: Backup) -> VersionFloor:
    """Leaves room for a change in every second since the backup, so each later restore gets a higher one."""
    saved = contents(backup.pages)
    counters = [each.counter for each in records.of_kind(Request, saved)]
    counters += (each.counter for each in records.of_kind(VersionFloor, saved))
    age_s = min(max(0, records.connection.wall() - backup.made_at), _LONGEST_AGE_S)
    return VersionFloor(max(counters, default=0) + _SPARE_VERSIONS + int(age_s))


def _with_vouchers(records: RecordClient, page: BackupPage) -> BackupPage:
    """Adds a copy of each held binding, signed by the administrator.

    A binding that a removed node has signed is void, and the stack would start afresh without it. The copy is
    of an earlier stage, so the node's own binding wins wherever that is still valid.
    """
    held = (binding for binding in records.of_kind(Binding, page.records) if binding.stage is Stage.HELD)
    vouchers = (replace(binding, stage=Stage.HANDED, may_be_empty=False, basis=None) for binding in held)
    return replace(page, records=(*page.records, *map(records.sign, vouchers)))


def contents(pages: Iterable[BackupPage]) -> list[Signed]:
    return [signed for page in pages for signed in page.records]


def pages(records: RecordClient, zone: str) -> Iterator[BackupPage]:
    after = ""
    while True:
        page = records.connection.call(calls.DUMP, BackupPage(zone, after))
        yield BackupPage(zone, records=page.records)
        if page.after <= after:
            return
        after = page.after


def _requests(records: RecordClient, pages: list[BackupPage]) -> dict[str, Verified[Request]]:
    """The newest request of each stack that has not been removed."""
    found = (records.verified(Request, s) for s in contents(pages) if s.is_a(Request))
    newest = {entry.record.stack.name: entry for entry in sorted(found, key=lambda entry: entry.order)}
    return {name: newest[name] for name in sorted(newest) if not newest[name].record.deleted}
