"""Gets a Compose file ready for a cluster: looks its images up, and deposits what travels with it."""

from collections.abc import Mapping
from dataclasses import replace

from fogorch.client.author import Author
from fogorch.client.keepers import Keepers
from fogorch.core import calls
from fogorch.core.logins import login_for
from fogorch.core.parcels import (
    Audience,
    ImageAnswer,
    ImageQuery,
    Parcel,
    pack,
    seal_login,
)
from fogorch.core.requests import Request
from fogorch.core.stack import Group, Pin, Service, Stack, pinned

_KEEPS_ITS_PIN = ("missing", "if_not_present")


class Shipment:
    """For one deploy."""

    def __init__(self, author: Author, current: Request) -> None:
        self.warnings: list[str] = []
        self.declared: dict[str, tuple[str, ...]] = {}
        """The volumes of each image, where a node could find that out."""
        self._author = author
        self._keepers = Keepers(author)
        self._current = current
        self._parcels: dict[str, tuple[Parcel, bytes]] = {}
        self._answers: dict[tuple[str, bool, bool], ImageAnswer] = {}

    def prepare(
        self, stack: Stack, parcels: Mapping[str, bytes], *, pins: bool, with_registry_auth: bool
    ) -> Stack:
        def prepared(service: Service, audience: Audience) -> Service:
            login = login_for(service.image) if with_registry_auth and service.image else b""
            mounts = (
                replace(m, parcel=self._pack(parcels[m.parcel], audience)) if m.parcel else m
                for m in service.mounts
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

    def deposit(self) -> set[str]:
        """Returns the zones that keep the parcels."""
        kept = [self._keepers.deposit(parcel, key) for parcel, key in self._parcels.values()]
        if any(copies == 1 for _, copies in kept):
            self.warnings.append(
                "only one node holds some of the files and secrets; deploy again if it is lost"
            )
        return {zone for zone, _ in kept}

    def _pack(self, content: bytes, audience: Audience) -> str:
        parcel, key = pack(content, audience, self._author.credentials.key)
        self._parcels[parcel.name] = (parcel, key)
        return parcel.name

    def _pin(self, service: Service, audience: Audience, login: bytes, *, pins: bool) -> Pin | None:
        """If the registry cannot be asked, an image keeps the pin that it has."""
        running, policy = self._current.stack.services.get(service.name), service.option("pull_policy")
        pins = pins and policy != "never"
        last = running.pin if pins and running and running.image == service.image else None
        is_kept = last is not None and policy in _KEEPS_ITS_PIN
        asked = (pinned(service.image, last if is_kept else None), pins and not is_kept, policy == "never")
        if asked not in self._answers:
            card = next((c for c in self._keepers.find(audience) if c.record.runtime != "process"), None)
            if not card:
                return last
            image, is_pinned, is_local = asked
            sealed = seal_login(login, image, self._author.trust.key_of(card.signed))
            query = ImageQuery(card.author.name, card.author.zone, image, sealed, not is_pinned, is_local)
            answer = self._answers[asked] = self._author.connection.call(calls.RESOLVE, query)
            if answer.failure and is_pinned:
                outcome = "keeps its last digest" if last else "is not pinned, so nodes may differ in it"
                self.warnings.append(f"{service.image} {outcome}: {answer.failure}")
        answer = self._answers[asked]
        if answer.volumes:
            self.declared[service.image] = answer.volumes.paths
        is_same = last and answer.pin and last.digest == answer.pin.digest
        return last if answer.failure or is_kept or is_same else answer.pin
