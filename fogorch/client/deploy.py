"""From a Compose file to the next version of its stack."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fogorch.client import request_edits, voters
from fogorch.client.connection import Connection
from fogorch.client.differences import Change, compare
from fogorch.client.images import Shipment
from fogorch.client.receipts import Receipt
from fogorch.client.record_client import RecordClient, StackState
from fogorch.client.stack_change import StackChange
from fogorch.errors import InputError, NotFoundError
from fogorch.records.bids import BidRequest
from fogorch.records.requests import DEPLOY
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Poll
from fogorch.rpc.reports import Placement
from fogorch.spec.names import check_name
from fogorch.spec.stack import Group, cloning

if TYPE_CHECKING:
    from fogorch.compose import ComposeFile

    Source = ComposeFile | str | os.PathLike[str]

_FEWEST_VOTERS = 3


@dataclass(frozen=True, slots=True)
class Preview:
    changes: tuple[Change, ...]
    placements: tuple[Placement, ...]
    warnings: tuple[str, ...]


class Deployment:
    """Making one changes nothing."""

    def __init__(
        self,
        author: RecordClient,
        source: Source,
        *,
        zone: str | None,
        pin: bool,
        with_registry_auth: bool,
        named_voters: Sequence[str],
        allow_empty: bool,
    ) -> None:
        from fogorch.compose import ComposeFile, read_compose  # Few commands need the reader.

        compose = source if isinstance(source, ComposeFile) else read_compose(source)
        connection = self._connection = author.connection
        self._state = _state(author, compose, zone)
        author.check_deletions(self._state)
        last = self._state.request
        self._shipment = Shipment(author, last)
        stack = self._shipment.prepare(
            compose.stack, compose.blobs, pins=pin, with_registry_auth=with_registry_auth
        )
        self._change = StackChange(author, self._state, self._shipment.declared, accepts_loss=allow_empty)
        rebuilt = [task.service for task in self._change.tasks if task.is_image_outdated]
        self._draft = replace(
            self._change.draft(stack, rebuilt),
            voters=voters.choose(connection, last, stack, named_voters),
            is_home_named=last.is_home_named or bool(zone),
        )
        asking = [
            name for name, each in compose.resolved.get("services", {}).items() if _asks_for_copies(each)
        ]
        for group in self._draft.stack.groups:
            if cause := cloning(group, asking):
                raise InputError(cause)
            if any({"subpath", "recursive"} & m.options.keys() for s in group.services for m in s.mounts):
                _check_supported(connection, stack.name, group)
        self._warnings = compose.warnings
        if any(group.is_fenced for group in stack.groups) and len(self._draft.voters) < _FEWEST_VOTERS:
            self._warnings += (f"fenced services stop whenever {' or '.join(self._draft.voters)} is away",)

    def preview(self) -> Preview:
        placements = self._connection.call(calls.PREVIEW, replace(self._draft, moves=())).placements
        changes = compare(self._state.request.stack, self._draft.stack)
        return Preview(
            changes, placements, (*self._warnings, *self._shipment.warnings, *self._change.warnings)
        )

    def submit(self) -> Receipt:
        blob_zones = tuple(sorted({*self._draft.blob_zones, *self._shipment.deposit()}))
        receipt = self._change.submit(replace(self._draft, blob_zones=blob_zones), DEPLOY)
        return replace(receipt, warnings=(*self._warnings, *self._shipment.warnings, *receipt.warnings))


def _asks_for_copies(service: Mapping[str, Any]) -> bool:
    deploy = service.get("deploy", {})
    return "scale" in service or "replicas" in deploy or deploy.get("mode", "").startswith("global")


def _check_supported(connection: Connection, stack: str, group: Group) -> None:
    """For keys that only later engines have. It would wait for ever, while the deploy seemed to be done."""
    bid_request, refusal = BidRequest(stack, replace(group, constraints=())), None
    for zone in sorted({node.zone for node in connection.call(calls.LIST_NODES, Nothing()).nodes}):
        for bid in connection.call(calls.GATHER_BIDS, Poll(bid_request, zone=zone)).bids:
            if not (refusal := bid.refusal) or not refusal.is_unsupported:
                return
    raise InputError(f"no node can run this: {refusal.detail if refusal else 'there is none'}")


def _state(author: RecordClient, compose: ComposeFile, zone: str | None) -> StackState:
    stack = compose.stack.name
    if not zone:
        with suppress(NotFoundError):  # The zone may join later.
            return author.look_up(stack, request_edits.only_zone(compose.stack))
    state = author.look_up(stack, check_name("zone", zone) if zone else "")
    if zone and zone != state.request.home:
        raise InputError(f"the home of {stack} is zone {state.request.home} for life; move it by constraints")
    return state
