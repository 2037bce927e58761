"""Gets a Compose file ready for a cluster: pins its images, and deposits what travels with it."""

import json
from collections.abc import Mapping
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.client.connection import Connection
from fogorch.core import calls
from fogorch.core.errors import FogorchError, InputError, ProtocolError, StoreError
from fogorch.core.identity import Credentials
from fogorch.core.members import Card
from fogorch.core.parcels import (
    KEEPERS,
    Audience,
    Consignment,
    ImageAnswer,
    ImageQuery,
    Parcel,
    pack,
    seal_key,
    seal_login,
)
from fogorch.core.requests import Request
from fogorch.core.signing import Trust, Verified
from fogorch.core.sites import check_facts, facts_of
from fogorch.core.stack import Group, Pin, Service, Stack

_SMALL_BYTES = 64 * 1024
_KEEPS_ITS_PIN = ("missing", "if_not_present")


class Shipment:
    """For one deploy. It takes no node's word for who may read what: it checks each card itself."""

    def __init__(self, connection: Connection, credentials: Credentials, current: Request) -> None:
        self.warnings: list[str] = []
        self._connection = connection
        self._key = credentials.key
        self._trust = Trust(credentials.authority)
        self._current = current
        self._parcels: dict[str, tuple[Parcel, bytes]] = {}
        self._keepers: dict[Audience, list[Verified[Card]]] = {}
        self._answers: dict[str, ImageAnswer] = {}

    def prepare(
        self, stack: Stack, blobs: Mapping[str, bytes], *, pins: bool, with_registry_auth: bool
    ) -> Stack:
        def prepared(service: Service, audience: Audience) -> Service:
            login = _login_for(service.image) if with_registry_auth and service.image else b""
            mounts = (
                replace(m, blob=self._pack(blobs[m.blob], audience)) if m.blob else m for m in service.mounts
            )
            return replace(
                service,
                mounts=tuple(mounts),
                credentials=self._pack(login, audience) if login else "",
                pin=self._pin(service, audience, login) if pins else None,
            )

        def group_prepared(group: Group) -> Group:
            audience = Audience(stack.name, self._current.home, group.constraints)
            return replace(group, services=tuple(prepared(service, audience) for service in group.services))

        is_plain = not (blobs or pins or with_registry_auth)
        return stack if is_plain else replace(stack, groups=tuple(map(group_prepared, stack.groups)))

    def deposit(self) -> set[str]:
        """Returns the zones that keep the parcels."""
        zones, fewest = set(), KEEPERS
        for name, (parcel, key) in self._parcels.items():
            keepers = self._find_keepers(parcel.audience)
            if not keepers:
                raise FogorchError(
                    f"no live node meets {' and '.join(map(str, parcel.audience.constraints))}, "
                    "so none may keep the stack's files and secrets"
                )
            keys = {card.author.name: seal_key(key, name, self._key_of(card)) for card in keepers}
            consignment, copies = Consignment(name, parcel.audience, keepers[0].author.zone, keys), 0
            if len(parcel.data) > _SMALL_BYTES:
                copies = self._connection.call(calls.DEPOSIT, consignment).copies
            if copies < min(KEEPERS, len(keepers)):
                copies = self._connection.call(calls.DEPOSIT, replace(consignment, parcel=parcel)).copies
            if not copies:
                raise StoreError(f"none of {', '.join(keys)} could store the stack's files and secrets")
            zones.add(consignment.zone)
            fewest = min(fewest, copies)
        if fewest == 1:
            self.warnings.append(
                "only one node holds some of the files and secrets; deploy again if it is lost"
            )
        return zones

    def _pack(self, content: bytes, audience: Audience) -> str:
        parcel, key = pack(content, audience, self._key)
        self._parcels[parcel.name] = (parcel, key)
        return parcel.name

    def _pin(self, service: Service, audience: Audience, login: bytes) -> Pin | None:
        """If the registry cannot be asked, an image keeps the pin that it has."""
        running, policy = self._current.stack.services.get(service.name), service.option("pull_policy")
        last = running.pin if running and running.image == service.image else None
        if not service.image or policy == "never":
            return None
        if last and policy in _KEEPS_ITS_PIN:
            return last
        if service.image not in self._answers:
            card = next((c for c in self._find_keepers(audience) if c.record.runtime != "process"), None)
            if not card:
                return last
            sealed = seal_login(login, service.image, self._key_of(card))
            query = ImageQuery(card.author.name, card.author.zone, service.image, sealed)
            answer = self._answers[service.image] = self._connection.call(calls.RESOLVE, query)
            if answer.failure:
                outcome = "keeps its last digest" if last else "is not pinned, so nodes may differ in it"
                self.warnings.append(f"{service.image} {outcome}: {answer.failure}")
        answer = self._answers[service.image]
        return last if answer.failure else answer.pin

    def _find_keepers(self, audience: Audience) -> list[Verified[Card]]:
        if audience not in self._keepers:
            found = self._connection.call(calls.FIND_KEEPERS, audience).records
            cards = self._keepers[audience] = [self._trust.verify(Card, signed) for signed in found]
            for card in cards:
                card.record.check_author(card.author, self._trust)
                if check_facts(facts_of(card.record, card.author), audience.constraints):
                    raise ProtocolError(f"{card.author.name} was named to keep secrets that it may not read")
        return self._keepers[audience]

    def _key_of(self, card: Verified[Card]) -> ec.EllipticCurvePublicKey:
        return self._trust.key_of(card.signed)


def _login_for(image: str) -> bytes:
    """What `docker login` has stored for the image's registry."""
    from docker import auth, errors  # It takes long to load, and few commands need it.

    try:
        login = auth.load_config().resolve_authconfig(auth.resolve_repository_name(image)[0])
    except errors.DockerException as error:
        raise InputError(f"cannot read your Docker credentials for {image}: {error}") from None
    return json.dumps(login, sort_keys=True).encode() if login else b""
