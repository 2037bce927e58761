"""Gets a Compose file ready for a cluster: looks its images up, and deposits what travels with it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fogorch.client.blob_uploader import BlobUploader
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError
from fogorch.records.blobs import (
    Audience,
    Blob,
    ImageAnswer,
    ImageQuery,
    pack,
    seal_login,
)
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.security.logins import login_for
from fogorch.spec.stack import Group, Pin, Service, Stack, pinned

_KEEPS_ITS_PIN = ("missing", "if_not_present")


class _Question(NamedTuple):
    image: str
    wants_pin: bool
    is_local: bool


class Shipment:
    """For one deploy."""

    def __init__(self, author: RecordClient, current: Request) -> None:
        self.warnings: list[str] = []
        self.declared: dict[str, tuple[str, ...]] = {}
        """The volumes of each image, where a node could find that out."""
        self._author = author
        self._keepers = BlobUploader(author)
        self._current = current
        self._blobs: dict[str, tuple[Blob, bytes]] = {}
        self._answers: dict[_Question, ImageAnswer] = {}

    def prepare(
        self, stack: Stack, blobs: Mapping[str, bytes], *, pins: bool, with_registry_auth: bool
    ) -> Stack:
        def prepared(service: Service, audience: Audience) -> Service:
            login = login_for(service.image) if with_registry_auth and service.image else b""
            mounts = (
                replace(m, blob=self._pack(blobs[m.blob], audience)) if m.blob else m for m in service.mounts
            )
            return replace(
                service,
                mounts=tuple(mounts),
                login=self._pack(login, audience) if login else "",
                pin=self._pin(service, audience, login, pins=pins) if service.image else None,
            )

        def group_prepared(group: Group) -> Group:
            audience = Audience(stack.name, self._current.home, group.constraints)
            return replace(group, services=tuple(prepared(service, audience) for service in group.services))

        return replace(stack, groups=tuple(map(group_prepared, stack.groups)))

    def inspect(self, stack: Stack) -> dict[str, tuple[str, ...]]:
        """The volumes of those of a past version's images that the nodes still have."""
        for group in stack.groups:
            audience = Audience(stack.name, self._current.home, group.constraints)
            for service in (service for service in group.services if service.image):
                with suppress(FogorchError):  # A way back must not wait for a zone that is away.
                    self._ask(service, audience, _Question(service.pinned_image, False, True), b"")
        return self.declared

    def deposit(self) -> set[str]:
        """Returns the zones that keep the blobs."""
        kept = [self._keepers.deposit(blob, key) for blob, key in self._blobs.values()]
        if any(copies == 1 for _, copies in kept):
            self.warnings.append(
                "only one node holds some of the files and secrets; deploy again if it is lost"
            )
        return {zone for zone, _ in kept}

    def _pack(self, content: bytes, audience: Audience) -> str:
        blob, key = pack(content, audience, self._author.credentials.key)
        self._blobs[blob.name] = (blob, key)
        return blob.name

    def _pin(self, service: Service, audience: Audience, login: bytes, *, pins: bool) -> Pin | None:
        """If the registry cannot be asked, an image keeps the pin that it has."""
        running, policy = self._current.stack.services.get(service.name), service.option("pull_policy")
        pins = pins and policy != "never"
        last = running.pin if pins and running and running.image == service.image else None
        is_kept = last is not None and policy in _KEEPS_ITS_PIN
        question = _Question(
            pinned(service.image, last if is_kept else None), pins and not is_kept, policy == "never"
        )
        if not (answer := self._ask(service, audience, question, login)):
            return last
        if answer.failure and question.wants_pin:
            outcome = "keeps its last digest" if last else "is not pinned, so nodes may differ in it"
            if (warning := f"{service.image} {outcome}: {answer.failure}") not in self.warnings:
                self.warnings.append(warning)
        is_same = last and answer.pin and last.digest == answer.pin.digest
        return last if answer.failure or is_kept or is_same else answer.pin

    def _ask(
        self, service: Service, audience: Audience, question: _Question, login: bytes
    ) -> ImageAnswer | None:
        """None if no node that may run the service has an engine."""
        if question not in self._answers:
            node_record = next(
                (c for c in self._keepers.find(audience) if c.record.runtime != "process"), None
            )
            if not node_record:
                return None
            image, wants_pin, is_local = question
            sealed = seal_login(login, image, self._author.trust.key_of(node_record.signed))
            query = ImageQuery(
                node_record.author.name, node_record.author.zone, image, sealed, not wants_pin, is_local
            )
            self._answers[question] = self._author.connection.call(calls.RESOLVE, query)
        if volumes := self._answers[question].volumes:
            self.declared[service.image] = volumes.paths
        return self._answers[question]
