"""Asks a node about a stack's images: which digest each has now, and which volumes it declares."""

from contextlib import suppress
from typing import NamedTuple

from fogorch.client.key_client import KeyClient
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError
from fogorch.records.blobs import ImageAnswer, ImageQuery, seal_login
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.spec.stack import Group, Pin, Service, Stack, pinned

_KEEPS_ITS_PIN = ("missing", "if_not_present")


class _Question(NamedTuple):
    image: str
    wants_pin: bool
    is_local: bool


class ImageResolver:
    """Serves one command, and asks about each image once."""

    def __init__(self, records: RecordClient, key_client: KeyClient, current: Request) -> None:
        self.warnings: list[str] = []
        self.declared: dict[str, tuple[str, ...]] = {}
        """The volumes of each image, where a node could find that out."""
        self._records = records
        self._key_client = key_client
        self._current = current
        self._answers: dict[_Question, ImageAnswer] = {}

    def inspect(self, stack: Stack) -> dict[str, tuple[str, ...]]:
        """Finds the volumes of a past version's images, as far as the nodes still have those images."""
        for group in stack.groups:
            for service in (service for service in group.services if service.image):
                with suppress(FogorchError):  # A rollback must not wait for a zone that is away.
                    self._ask(service, group, _Question(service.pinned_image, False, True), b"")
        return self.declared

    def pin(self, service: Service, group: Group, login: bytes, *, pins: bool) -> Pin | None:
        """If the registry cannot be asked, an image keeps the pin that it has."""
        running, policy = self._current.stack.services.get(service.name), service.option("pull_policy")
        pins = pins and policy != "never"
        last = running.pin if pins and running and running.image == service.image else None
        is_kept = last is not None and policy in _KEEPS_ITS_PIN
        question = _Question(
            pinned(service.image, last if is_kept else None), pins and not is_kept, policy == "never"
        )
        if not (answer := self._ask(service, group, question, login)):
            return last
        if answer.failure and question.wants_pin:
            outcome = "keeps its last digest" if last else "is not pinned, so nodes may differ in it"
            if (warning := f"{service.image} {outcome}: {answer.failure}") not in self.warnings:
                self.warnings.append(warning)
        is_same = last and answer.pin and last.digest == answer.pin.digest
        return last if answer.failure or is_kept or is_same else answer.pin

    def _ask(self, service: Service, group: Group, question: _Question, login: bytes) -> ImageAnswer | None:
        """None if no node that may run the service has an engine. A mere candidate gets no login."""
        if question not in self._answers:
            readers = self._key_client.readers(group)
            nodes = (*readers.eligible, *readers.candidates)
            node = next((each for each in nodes if each.is_alive and each.runtime != "process"), None)
            if not node:
                return None
            image, wants_pin, is_local = question
            sealed = seal_login(login, image, node.key) if node in readers.eligible else b""
            query = ImageQuery(node.identity.name, node.identity.zone, image, sealed, not wants_pin, is_local)
            self._answers[question] = self._records.connection.call(calls.RESOLVE, query)
        if volumes := self._answers[question].volumes:
            self.declared[service.image] = volumes.paths
        return self._answers[question]
