"""Users' models in the database, and who may touch them. A version's bytes are stored in pieces."""

from dataclasses import dataclass, replace
from typing import Self

from controller.database import Records
from fogorch.codec.tags import tagged
from fogorch.errors import DeniedError, InputError, NotFoundError, StoreError
from fogorch.learning.federated.federations import Federation
from fogorch.learning.federated.registry import EVERYONE, ModelInfo, ModelVersion
from fogorch.learning.federated.transfers import PIECE_BYTES, BlobRef, Payload
from fogorch.rpc.pipes import Chunk
from fogorch.spec.names import check_name
from fogorch.spec.resources import format_size

SPACE_BYTES = 20 * 2**30
MAX_MODELS = 200
"""The most that one user can own."""
MAX_VERSIONS = 100
RESULTS_KEPT = 10
"""How many of a federation's results are kept, beside those that are tagged or in use."""


@tagged("Upload")
@dataclass(frozen=True, slots=True)
class Upload:
    blob: BlobRef
    offset: int = 0


class StoredModel:
    """One model, for one transaction."""

    def __init__(self, records: Records, info: ModelInfo) -> None:
        self.info = info
        self._records = records

    @classmethod
    def find(cls, records: Records, name: str) -> Self | None:
        info = records.get(ModelInfo, check_name("model", name))
        return cls(records, info) if info else None

    @classmethod
    def for_reader(cls, records: Records, name: str, user: str) -> Self:
        model = cls.find(records, name)
        if not model or not model.is_open_to(user):
            raise NotFoundError(
                f"you have no model {name!r}; `fogorch models list` shows those that you have"
            )
        return model

    @classmethod
    def for_writer(cls, records: Records, name: str, user: str) -> Self:
        model = cls.for_reader(records, name, user)
        if user not in (model.info.owner, *model.info.writers):
            raise DeniedError(f"{user} may read {name}, but not change it")
        return model

    @classmethod
    def claim(cls, records: Records, name: str, user: str) -> Self:
        """As `for_writer`, but a name that is free becomes the user's."""
        if model := cls.find(records, name):
            if not model.is_open_to(user):
                raise DeniedError(f"another user has a model {name!r}; choose another name")
            return cls.for_writer(records, name, user)
        if sum(info.owner == user for info in records.all(ModelInfo).values()) >= MAX_MODELS:
            raise InputError(f"{user} has {MAX_MODELS} models, which is the limit; delete one")
        model = cls(records, ModelInfo(name, user))
        model.change()
        return model

    @property
    def federations(self) -> list[Federation]:
        return [found for name in self.info.federations if (found := self._records.get(Federation, name))]

    def is_open_to(self, user: str) -> bool:
        if {user, EVERYONE} & {self.info.owner, *self.info.readers, *self.info.writers}:
            return True
        return any(member.user == user for each in self.federations for member in each.active.values())

    def change(self, **changes: object) -> None:
        self.info = replace(self.info, **changes)  # type: ignore[arg-type]
        self._records.put(self.info, self.info.name)

    def check_room(self, size: int, space_bytes: int, versions: int = 1) -> None:
        """Uploads that are under way count in full."""
        info = self.info
        if len(info.versions) + versions > MAX_VERSIONS:
            raise InputError(f"{info.name} can have {MAX_VERSIONS} versions; delete old ones")
        owned = {
            name: each for name, each in self._records.all(ModelInfo).items() if each.owner == info.owner
        }
        used = sum(version.size for each in owned.values() for version in each.versions)
        uploads = {
            key: u.blob.size for key, u in self._records.all(Upload).items() if key.split("/")[0] in owned
        }
        if (used := used + sum(uploads.values())) + versions * size > space_bytes:
            amounts = map(format_size, (versions * size, used, space_bytes))
            text = "this needs {}, and the owner's models take {} of {} already".format(*amounts)
            if uploads:
                model, user = (largest := max(uploads, key=uploads.__getitem__)).split("/")
                size_text = format_size(uploads[largest])
                text += f", with {size_text} for a push to {model} that {user} has not finished"
            raise InputError(text)

    def holds(self, author: str, sha512: str) -> bool:
        return any((version.author, version.sha512) == (author, sha512) for version in self.info.versions)

    def read(self, author: str, sha512: str, offset: int) -> bytes:
        piece = self._records.get(Chunk, self._key(author, sha512, offset))
        return piece.data if piece else b""

    def write(self, author: str, sha512: str, offset: int, data: bytes) -> None:
        self._records.put(Chunk(data), self._key(author, sha512, offset))

    def erase(self, author: str, blob: BlobRef) -> None:
        for offset in blob.offsets:
            self._records.delete(Chunk, self._key(author, blob.sha512, offset))

    def load(self, version: ModelVersion) -> Payload:
        found = Payload.of(
            b"".join(self.read(version.author, version.sha512, at) for at in version.blob.offsets)
        )
        if found.sha512 != version.sha512:
            raise StoreError(f"version {version.number} of {self.info.name} is damaged")
        return found

    def add(self, version: ModelVersion, data: bytes = b"") -> ModelVersion:
        """Gives the version the next number. Without `data`, its pieces must be stored already."""
        for offset in range(0, len(data), PIECE_BYTES):
            self.write(version.author, version.sha512, offset, data[offset : offset + PIECE_BYTES])
        version = replace(version, number=self.info.last_number + 1)
        self.info = replace(self.info, versions=(*self.info.versions, version), last_number=version.number)
        results = [v for v in self.info.versions if v.federation and v.federation == version.federation]
        held = {self.info.current, *self.info.tags.values()}
        old = [result.number for result in results[:-RESULTS_KEPT] if result.number not in held]
        if old:
            held = {each.version for each in self.federations if each.name != version.federation}
            old = [number for number in old if number not in held]
        self.drop(old)
        return version

    def judge(self, number: int, *, promotes: bool, **findings: object) -> None:
        findings |= {"is_interim": False} if promotes else {}
        versions = (replace(v, **findings) if v.number == number else v for v in self.info.versions)  # type: ignore[arg-type]
        self.change(versions=tuple(versions), current=number if promotes else self.info.current)

    def drop(self, numbers: list[int]) -> None:
        gone = [version for version in self.info.versions if version.number in numbers]
        self.change(
            versions=tuple(version for version in self.info.versions if version.number not in numbers),
            tags={tag: number for tag, number in self.info.tags.items() if number not in numbers},
        )
        for version in gone:
            if not self.holds(version.author, version.sha512):
                self.erase(version.author, version.blob)
                upload = self.upload_of(version.author)
                if upload and upload.blob == version.blob:
                    self.end_upload(version.author)

    def upload_of(self, user: str) -> Upload | None:
        return self._records.get(Upload, f"{self.info.name}/{user}")

    def note_upload(self, user: str, upload: Upload) -> None:
        self._records.put(upload, f"{self.info.name}/{user}")

    def end_upload(self, user: str) -> None:
        """Its pieces go too, unless they have become a version."""
        if upload := self.upload_of(user):
            self._records.delete(Upload, f"{self.info.name}/{user}")
            if not self.holds(user, upload.blob.sha512):
                self.erase(user, upload.blob)

    def delete(self) -> None:
        self.drop([version.number for version in self.info.versions])
        for key in self._records.sizes(Upload, f"{self.info.name}/"):
            self.end_upload(key.partition("/")[2])
        self._records.delete(ModelInfo, self.info.name)

    def _key(self, author: str, sha512: str, offset: int) -> str:
        return f"{self.info.name}/{author}/{sha512[:32]}/{offset // PIECE_BYTES}"
