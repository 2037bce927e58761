"""Makes a backup of a cluster, and restores one."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fogorch.client.blob_uploader import BlobUploader
from fogorch.client.nodes import list_nodes
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.backups import Backup, BackupOrder, BackupPage, SavedBlob, check_passphrase, check_target
from fogorch.records.bindings import Binding, Stage
from fogorch.records.blobs import Audience, BlobRequest, blobs_of, unseal_key
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.security.encryption import unsealed_authority
from fogorch.security.identity import key_to_pem, to_der
from fogorch.security.signing import Signed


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
    authority = unsealed_authority(connection.call(calls.CERTIFY, order).authority_key, records.credentials)
    saved = [page for zone in sorted({node.zone for node in nodes.nodes}) for page in pages(records, zone)]
    requests, saved_blobs = _requests(records, saved), []
    gaps = [f"{zone} does not answer" for zone in nodes.unreachable]
    past = records.of_kind(PastVersion, contents(saved))
    for name, request in requests.items():
        needed = blobs_of(name, request.home, request.specs)
        groups = (group for version in past if version.stack.name == name for group in version.stack.groups)
        for blob, audience in (blobs_of(name, request.home, groups) | needed).items():
            if saved_blob := _retrieve(records, order, request, blob, audience):
                saved_blobs.append(saved_blob)
            elif blob in needed:
                gaps.append(f"no node that answers has all the files and secrets of {name}")
    backup = Backup(
        made_at, to_der(authority.certificate), key_to_pem(authority.key), tuple(saved), tuple(saved_blobs)
    )
    if gaps and is_replacing:
        path = path.with_name(f"{path.name}.partial")
    backup.write(path, passphrase)
    zones = tuple(dict.fromkeys(page.zone for page in saved))
    return BackupReport(
        str(path), made_at, zones, tuple(requests), len(saved_blobs), tuple(dict.fromkeys(gaps))
    )


def restore(records: RecordClient, path: Path, passphrase: str) -> BackupReport:
    """Blobs go first, as in a deploy."""
    backup, uploader, gaps = Backup.read(path, passphrase), BlobUploader(records), []
    if backup.certificate != to_der(records.credentials.authority):
        raise InputError(f"{path} is of another cluster; start its first node with `fogorch agent --restore`")
    blobs, restored = 0, []
    for saved_blob in backup.saved_blobs:
        try:
            uploader.upload(saved_blob.blob, saved_blob.key)
            blobs += 1
        except FogorchError as error:
            gaps.append(f"{saved_blob.blob.audience.stack}: {error}")
    zones = {node.zone for node in list_nodes(records.connection)}
    for page in backup.pages:
        if page.zone in zones:
            records.connection.call(calls.RESTORE, _with_vouchers(records, page))
            restored.append(page)
        else:
            gaps.append(f"zone {page.zone} has no node that answers")
    done = tuple(dict.fromkeys(page.zone for page in restored))
    stacks = tuple(name for name, request in _requests(records, restored).items() if request.home in done)
    for name in stacks:
        if not records.look_up(name).signed:
            gaps.append(f"{name} was signed with a key that has been revoked since; deploy its file again")
    return BackupReport(str(path), backup.made_at, done, stacks, blobs, tuple(dict.fromkeys(gaps)))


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


def _requests(records: RecordClient, pages: list[BackupPage]) -> dict[str, Request]:
    """The newest request of each stack that has not been removed."""
    found = (records.verified(Request, s) for s in contents(pages) if s.is_a(Request))
    newest = {entry.record.stack.name: entry.record for entry in sorted(found, key=lambda entry: entry.order)}
    return {name: request for name, request in sorted(newest.items()) if not request.deleted}


def _retrieve(
    records: RecordClient, order: Signed, request: Request, name: str, audience: Audience
) -> SavedBlob | None:
    for zone in dict.fromkeys([*request.blob_zones, request.home]):
        with suppress(NotFoundError, UnreachableError, ProtocolError):
            found = records.connection.call(
                calls.DOWNLOAD_BLOB, BlobRequest(name, audience, order, zone=zone)
            )
            if found.blob and found.blob.name == name:
                return SavedBlob(found.blob, unseal_key(found.key, name, records.credentials.key))
    return None
