"""Encrypts all that is private in a stack: files, secrets, logins, environments and webhooks.

Keys and tags are derived from the stack's secret, which only its users have. Whatever the running version has
already keeps its name and its tags, whoever sealed it, so that deploying the same file restarts nothing.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import urlsplit

from fogorch.blobs.chunks import KEY_BYTES, padded
from fogorch.blobs.cutting import ChunkTree
from fogorch.blobs.keys import derive, is_checked, name_of, unsealed, unwrap, wrap
from fogorch.client import blob_transfers, key_boxes
from fogorch.client.key_client import KeyClient
from fogorch.client.record_client import RecordClient, StackState
from fogorch.codec import wire
from fogorch.records.blobs import Audience, Blob
from fogorch.records.keys import SealedValues
from fogorch.security.encryption import Cipher
from fogorch.security.identity import fingerprint, key_to_pem
from fogorch.spec.bundles import MAX_SECRET_BYTES, Bundle, BundleReader, Content, InMemory
from fogorch.spec.stack import Group, KeyBox, Sealed, Service, Stack, Wrapped

_TAG_BYTES = 8


def is_plain(service: Service) -> bool:
    return not service.sealed and bool(service.environment or service.webhook)


@dataclass(eq=False, repr=False)
class Sealer:
    """Serves one deploy. Nothing in the cluster changes until `upload`."""

    _records: RecordClient
    _key_client: KeyClient
    _state: StackState

    def __post_init__(self) -> None:
        self.warnings: list[str] = []
        self._last = self._state.request
        self._keys: dict[str, bytes] = {}
        self._names: dict[tuple[Audience, bytes], str] = {}
        self._trees: dict[str, tuple[Audience, ChunkTree]] = {}
        self._secret = b""
        self._wrapped_secret: Wrapped | None = None

    def sealed_state(self) -> StackState:
        """Returns the running version with its plain values sealed, so that no later record repeats them."""
        last = self._last
        if any(is_plain(service) for group in last.specs for service in group.services):
            earlier = tuple(map(self._sealed_as_it_runs, last.earlier))
            self._last = replace(last, stack=self.sealed_past(last.stack, *earlier), earlier=earlier)
        return replace(self._state, request=self._last)

    def sealed_past(self, stack: Stack, *earlier: Group) -> Stack:
        """For a version that has run with plain values."""
        stack = replace(stack, groups=tuple(map(self._sealed_as_it_runs, stack.groups)))
        boxes = (*stack.key_boxes, *self._boxes((*stack.groups, *earlier), is_needed=False))
        return replace(stack, key_boxes=boxes, secret=self._wrapped_secret or stack.secret)

    def blob(self, content: Content, service: str, group: Group) -> str:
        """Returns the name of the blob with that content."""
        audience, digest = self._audience(group), content.digest
        if kept := next(self._running_blobs(content, service, group), ""):
            return kept
        if (audience, digest) not in self._names:
            # Nodes that may read one group's chunks must not recognise them in another's.
            secret = derive(self._secret_for(group), "chunks", *map(str, group.constraints))
            tree = ChunkTree(content, secret)
            name = self._names[audience, digest] = name_of(tree.root.digest, tree.key + digest)
            self._keys[name], self._trees[name] = tree.key + digest, (audience, tree)
        return self._names[audience, digest]

    def sealed(self, service: Service, group: Group) -> Service:
        if not is_plain(service):
            return service
        running = [
            (each.sealed, unsealed(each, key))
            for each, _ in self._running(service.name)
            if each.sealed
            and (key := self._running_keys.get(each.sealed.name) or self._keys.get(each.sealed.name))
        ]
        for sealed, plain in running:
            if (plain.environment, plain.webhook) == (service.environment, service.webhook):
                return _with_sealed(service, sealed)
        sealed = self._seal(service, group)
        for old, plain in running[:1]:
            same = {
                name: tag
                for name, tag in old.tags.items()
                if plain.environment.get(name) == service.environment.get(name)
            }
            webhook_tag = old.webhook_tag if plain.webhook == service.webhook else sealed.webhook_tag
            was_plain = old.was_plain and plain.environment == service.environment
            sealed = replace(
                sealed, tags={**sealed.tags, **same}, webhook_tag=webhook_tag, was_plain=was_plain
            )
        return _with_sealed(service, sealed)

    def with_keys(self, stack: Stack) -> Stack:
        """Adds the boxes in which the stack's keys travel to its nodes."""
        boxes = tuple(self._boxes(stack.groups, is_needed=True))
        return replace(stack, key_boxes=boxes, secret=self._wrapped_secret) if boxes else stack

    def with_new_boxes(self, past: Stack) -> Stack:
        """For a version that is to run again. The nodes that it has keys for may be gone by now."""
        names = dict.fromkeys(name for group in past.groups for name in group.key_names)
        self._keys |= self._key_client.collect(self._state.signed, names, [past])
        stack = self.with_keys(replace(past, key_boxes=(), secret=None))
        if lacking := names.keys() - {name for box in stack.key_boxes for name in box.names}:
            self._warn("no node that answers has all the keys of that version, so it may not start")
        kept = (box for box in past.key_boxes if not lacking.isdisjoint(box.names))
        return replace(stack, key_boxes=(*stack.key_boxes, *kept))

    def upload(self, on_progress: Callable[[int, int], None]) -> None:
        total_bytes, before = sum(tree.root.tree_bytes for _, tree in self._trees.values()), 0
        uploads = blob_transfers.Uploads(self._records.connection)
        for name, (audience, tree) in self._trees.items():

            def tell(done_bytes: int, before: int = before) -> None:
                on_progress(before + done_bytes, total_bytes)

            uploads.add(audience, name, tree.read, tell)
            before += tree.root.tree_bytes
        if 1 in uploads.copies.values():
            self._warn("only one node holds some of the files and secrets; deploy again if it is lost")

    def hand_over(self, stack: Stack) -> None:
        """For a deploy that changes nothing. All nodes that the request has keys for may be gone by now."""
        for group, keys in self._keys_of(stack.groups):
            boxes = (box for box in self._last.stack.key_boxes if keys.keys() <= {*box.names})
            known = {reader for box in boxes for reader in box.key.seals}
            alive = {reader.identity.key for reader in self._key_client.readers(group).alive}
            if alive and alive.isdisjoint(known):
                self._key_client.hand_over(group, keys)

    @cached_property
    def _running_keys(self) -> dict[str, bytes]:
        request = self._state.request
        names = dict.fromkeys(name for group in request.specs for name in group.key_names)
        keys = self._key_client.collect(self._state.signed, names)
        if len(keys) < len(names):
            self._warn(
                "no node that answers has all the keys of the running version, so some of the environment, "
                "files and secrets count as changed"
            )
        return keys

    def _running(self, service: str) -> Iterator[tuple[Service, Group]]:
        return (
            (each, group) for group in self._last.specs for each in group.services if each.name == service
        )

    def _running_blobs(self, content: Content, service: str, group: Group) -> Iterator[str]:
        """Yields the running version's blobs that have this content, and that the cluster has not lost."""
        last, connection = self._last, self._records.connection
        own = ((each.blobs, other) for each, other in self._running(service))
        alike = ((other.blobs, other) for other in last.specs if other.constraints == group.constraints)
        for names, other in (*own, *alike):
            audience, zones = self._audience(other), (last.home, *last.blob_zones)
            for name in (name for name in names if name in self._running_keys):
                if _has_content(name, key := self._running_keys[name], audience, content) and (
                    name in self._keys or blob_transfers.find(connection, audience, name, zones)
                ):
                    self._keys[name] = key
                    yield name

    def _sealed_as_it_runs(self, group: Group) -> Group:
        services = (
            _with_sealed(each, replace(self._seal(each, group), was_plain=True)) if is_plain(each) else each
            for each in group.services
        )
        return replace(group, services=tuple(services))

    def _seal(self, service: Service, group: Group) -> Sealed:
        secret = derive(self._secret_for(group), "values", service.name)
        values = SealedValues(service.environment, service.webhook)
        size_bytes = len(bare := wire.encode(replace(values, padding=b"\0")))
        data = wire.encode(replace(values, padding=bytes(1 + len(padded(bare)) - size_bytes)))
        key = derive(secret, "key", data)
        self._keys[name := name_of(b"", key)] = key
        tags = {
            each: derive(secret, "tag", each, value)[:_TAG_BYTES].hex()
            for each, value in sorted(service.environment.items())
        }
        webhook_tag = derive(secret, "webhook", service.webhook)[:_TAG_BYTES].hex() if service.webhook else ""
        return Sealed(name, Cipher(key).encrypt(data), tags, webhook_tag)

    def _secret_for(self, group: Group) -> bytes:
        """The stack gets a new one if this user lacks the old, or if another who had it is revoked."""
        if not self._secret:
            own, last = self._records.credentials.key, self._state.request
            users = [own.public_key(), *self._key_client.readers(group).users]
            is_safe = last.stack.secret and last.stack.secret.seals.keys() <= set(map(fingerprint, users))
            kept = unwrap(last.stack.secret, own) if is_safe else b""
            self._secret = kept or derive(
                key_to_pem(own).encode(), "secret", last.stack.name, str(last.counter)
            )
            self._wrapped_secret = wrap(self._secret, users)
        return self._secret

    def _keys_of(self, groups: tuple[Group, ...]) -> Iterator[tuple[Group, dict[str, bytes]]]:
        for group in groups:
            found = ((name, self._keys.get(name) or self._running_keys.get(name)) for name in group.key_names)
            if keys := {name: key for name, key in found if key}:
                yield group, keys

    def _boxes(self, groups: tuple[Group, ...], *, is_needed: bool) -> Iterator[KeyBox]:
        for group, keys in self._keys_of(groups):
            readers = self._key_client.readers(group)
            recipients = key_boxes.recipients_among(readers, self._last.home)
            if is_needed and not any(recipients):
                recipients = key_boxes.last_resort(readers, group.constraints, self._warn)
            yield key_boxes.box_of(self._secret_for(group), group.constraints, keys, recipients)

    def _audience(self, group: Group) -> Audience:
        return Audience(self._last.stack.name, self._last.home, group.constraints)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _with_sealed(service: Service, sealed: Sealed) -> Service:
    parts = urlsplit(service.webhook)
    webhook = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if service.webhook else ""
    return replace(service, environment={}, webhook=webhook, sealed=sealed)


def _has_content(name: str, key: bytes, audience: Audience, content: Content) -> bool:
    """A key has its content's digest. A blob of release 0.1.0 is made again, as that release did it."""
    if is_checked(name):
        return key[KEY_BYTES:] == content.digest
    if isinstance(content, InMemory):
        data = content.data
    else:
        reader = BundleReader(content.pieces())
        if sum(file.size_bytes for file in reader.files) > MAX_SECRET_BYTES:
            return False
        files = (
            replace(f, content=b"".join(reader.content_of(f)), size_bytes=0, digest=b"") for f in reader.files
        )
        data = wire.encode(Bundle(tuple(files)))
    return hashlib.sha256(wire.encode(Blob(audience, Cipher(key).encrypt(data)))).hexdigest() == name
