"""Turns a Compose file into the next version of its stack, and previews or submits that."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fogorch.client import request_edits
from fogorch.client.connection import Connection
from fogorch.client.differences import Change, compare
from fogorch.client.images import ImageResolver
from fogorch.client.key_client import KeyClient
from fogorch.client.nodes import list_nodes
from fogorch.client.record_client import Receipt, RecordClient, StackState
from fogorch.client.sealing import Sealer, is_plain
from fogorch.client.stack_change import StackChange
from fogorch.errors import FogorchError, InputError, NotFoundError, UnreachableError
from fogorch.records.bids import BidRequest, Caveat
from fogorch.records.requests import ChangeKind, Request
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.rpc import calls
from fogorch.rpc.messages import BidQuery
from fogorch.rpc.reports import Placement
from fogorch.security.logins import login_for
from fogorch.spec.bundles import InMemory
from fogorch.spec.names import check_name, several, suggestion
from fogorch.spec.ranking import rank
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, Mount, MountKind, Service, Stack, explain_cloning

if TYPE_CHECKING:
    from fogorch.compose import ComposeFile

    Source = ComposeFile | str | os.PathLike[str]

_FEWEST_VOTERS, _MOST_VOTERS = 3, 5


@dataclass(frozen=True, slots=True)
class Preview:
    changes: tuple[Change, ...]
    placements: tuple[Placement, ...]
    warnings: tuple[str, ...]


_SMALLEST_NODE = Resources(1000, 256 * 2**20)


class Deployment:
    """Nothing in the cluster changes until `submit`. The arguments are those of `Client.deploy`."""

    def __init__(
        self,
        records: RecordClient,
        source: Source,
        zone: str | None,
        pin: bool,
        with_registry_auth: bool,
        voters: Sequence[str],
        allow_empty: bool,
    ) -> None:
        from fogorch.compose import ComposeFile, read_compose  # Few commands need the reader.

        compose = source if isinstance(source, ComposeFile) else read_compose(source)
        state = _look_up(records, compose.stack, zone)
        self._records, key_client = records, KeyClient(records, state.request, state.bindings)
        records.check_deletions(state, state.submitted)  # Before any upload, and for a preview too.
        sealer = self._sealer = Sealer(records, key_client, state)
        self._signed_last, state = state.request, sealer.sealed_state()
        last = self._last = state.request
        images = ImageResolver(records, key_client, last)

        def stored(mount: Mount, service: Service, group: Group) -> Mount:
            is_secret = mount.kind is MountKind.SECRET
            content = InMemory(compose.blobs[mount.blob]) if is_secret else compose.bundles[mount.blob]
            return replace(mount, blob=sealer.blob(content, service.name, group))

        def prepared(service: Service, group: Group) -> Service:
            login = login_for(service.image) if with_registry_auth and service.image else b""
            return replace(
                sealer.sealed(service, group),
                mounts=tuple(stored(m, service, group) if m.blob else m for m in service.mounts),
                login=sealer.blob(InMemory(login), service.name, group) if login else "",
                pin=images.pin(service, group, login, pins=pin) if service.image else None,
            )

        groups = (
            replace(g, services=tuple(prepared(s, g) for s in g.services)) for g in compose.stack.groups
        )
        stack = sealer.with_keys(replace(compose.stack, groups=tuple(groups)))
        self._change = StackChange(records, state, images.declared, accepts_loss=allow_empty)
        rebuilt = [task.service for task in self._change.tasks if task.is_image_outdated]
        self._draft = replace(
            self._change.draft(stack, rebuilt),
            voters=_choose_voters(records.connection, last, stack, several(voters)),
            is_home_named=last.is_home_named or bool(zone),
        )
        asking = [name for name, s in compose.resolved.get("services", {}).items() if _asks_for_copies(s)]
        for group in self._draft.stack.groups:
            if cause := explain_cloning(group, asking):
                raise InputError(cause)
            if any({"subpath", "recursive"} & m.options.keys() for s in group.services for m in s.mounts):
                _check_supported(records.connection, stack.name, group)
        self._warnings = [*compose.warnings]
        if any(group.is_fenced for group in stack.groups) and len(self._draft.voters) < _FEWEST_VOTERS:
            self._warnings.append(f"fenced services stop whenever {' or '.join(self._draft.voters)} is away")
        self._warnings += images.warnings
        for group in filter(_has_only_large_limits, stack.groups):
            self._warnings += _warn_if_oversized(
                records.connection, BidQuery(BidRequest(stack.name, group), zone=last.home)
            )

    def preview(self) -> Preview:
        placements = self._records.connection.call(calls.PREVIEW, replace(self._draft, moves=())).placements
        changes = compare(self._last.stack, self._draft.stack)
        return Preview(changes, placements, (*self._warnings, *self._sealer.warnings, *self._change.warnings))

    def submit(self, on_progress: Callable[[int, int], None], *, now: bool) -> Receipt:
        self._sealer.upload(on_progress)
        signed, was_plain = self._signed_last, self._signed_last != self._last
        if signed.counter > 1 and (was_plain or not signed.last_deploy):
            self._seal_history()  # It goes first, so that a failure leaves it to the next deploy.
        receipt = self._change.submit(
            self._draft, ChangeKind.DEPLOY, is_deploy=True, anyway=was_plain, now=now
        )
        if not receipt.changed:
            self._sealer.hand_over(self._draft.stack)
        return replace(receipt, warnings=(*self._warnings, *self._sealer.warnings, *receipt.warnings))

    def _seal_history(self) -> None:
        """The past versions of release 0.1.0 mostly have the same passwords as the present one."""
        records, name = self._records, self._last.stack.name
        for entry in records.find_all(PastVersion, past_version_keys(name), self._last.home):
            if any(map(is_plain, entry.record.stack.services.values())):
                sealed = replace(entry.record, stack=self._sealer.sealed_past(entry.record.stack))
                records.submit([records.sign(sealed)])


def _asks_for_copies(service: Mapping[str, Any]) -> bool:
    deploy = service.get("deploy", {})
    return "scale" in service or "replicas" in deploy or deploy.get("mode", "").startswith("global")


def _check_supported(connection: Connection, stack: str, group: Group) -> None:
    """Refuses keys that no node's engine has. Otherwise the deploy would succeed, and wait for ever."""
    bid_request, refusal = BidRequest(stack, replace(group, constraints=())), None
    for zone in sorted({node.zone for node in list_nodes(connection)}):
        for bid in connection.call(calls.GATHER_BIDS, BidQuery(bid_request, zone=zone)).bids:
            if not (refusal := bid.refusal) or not refusal.is_unsupported:
                return
    raise InputError(f"no node can run this: {refusal.detail if refusal else 'there is none'}")


def _has_only_large_limits(group: Group) -> bool:
    limits = sum((s.limits for s in group.services if not {"cpu", "memory"} <= s.radar.keys()), Resources())
    return limits.cpu_millis > _SMALLEST_NODE.cpu_millis or limits.memory_bytes > _SMALLEST_NODE.memory_bytes


def _warn_if_oversized(connection: Connection, query: BidQuery) -> list[str]:
    with suppress(FogorchError):  # The deploy itself will say if the zone cannot be reached.
        bids = connection.call(calls.GATHER_BIDS, query).bids
        if any(Caveat.OVERSIZED in score.taints for bid in bids for score in bid.scores):
            return [
                f"{query.bid_request.group.name} goes to the roomiest node, but {Caveat.OVERSIZED.meaning}"
            ]
    return []


def _look_up(records: RecordClient, stack: Stack, zone: str | None) -> StackState:
    if not zone:
        with suppress(NotFoundError):  # The zone may join later.
            return records.look_up(stack.name, request_edits.only_zone(stack))
    state = records.look_up(stack.name, check_name("zone", zone) if zone else "")
    if zone and zone != (home := state.request.home):
        raise InputError(f"the home of {stack.name} is zone {home} for life; move it by constraints")
    return state


def _choose_voters(
    connection: Connection, last: Request, stack: Stack, named: Sequence[str]
) -> tuple[str, ...]:
    """Two sets of voters could each grant a lease, so they never change while a service is fenced.

    The choice ignores who is alive, so that users on both sides of a partition make the same one.
    """
    named = tuple(sorted(set(named)))
    if not named and (last.voters or not any(group.is_fenced for group in stack.groups)):
        return last.voters
    if named != last.voters and any(group.is_fenced for group in (*last.stack.groups, *last.earlier)):
        raise InputError(
            f"the voters of {stack.name} cannot change while it is fenced; remove it first, with --wait"
        )
    nodes = [node.name for node in list_nodes(connection) if node.zone == last.home]
    if not nodes:
        raise UnreachableError(f"zone {last.home} does not answer, so no voters can be chosen from its nodes")
    for name in (name for name in named if name not in nodes):
        raise NotFoundError(f"zone {last.home} has no node {name[:80]!r} to vote{suggestion(name, nodes)}")
    return named or tuple(
        sorted(rank(stack.name, nodes)[: min(_MOST_VOTERS, len(nodes) - 1 + len(nodes) % 2)])
    )
