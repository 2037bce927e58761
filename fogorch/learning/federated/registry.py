"""Users' models, as the registry lists them. `protos/` says what each field means."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.codec.wire import Json
from fogorch.errors import InputError, NotFoundError
from fogorch.learning.federated.transfers import BlobRef
from fogorch.security.signing import Signed
from fogorch.spec.names import check_name, suggestion

EVERYONE = "*"
LATEST = "latest"
MAX_TEXT = 4096
MAX_USERS = 1000


@dataclass(frozen=True, slots=True)
class ModelVersion:
    """It is interim until it has been promoted. `verdict` says how it compared with the one in use."""

    number: int
    sha512: str
    size: int
    author: str
    made_at: float
    is_interim: bool = True
    loss: float | None = None
    verdict: str = ""
    metadata: Json = field(default_factory=dict)
    federation: str = ""
    round: int = 0

    @property
    def blob(self) -> BlobRef:
        return BlobRef(self.sha512, self.size)


@tagged("ModelInfo")
@dataclass(frozen=True, slots=True)
class ModelInfo:
    """`current` is the version in use, or 0. Only the owner is told who else has access."""

    name: str
    owner: str
    description: str = ""
    metadata: Json = field(default_factory=dict)
    versions: tuple[ModelVersion, ...] = ()
    current: int = 0
    tags: Mapping[str, int] = field(default_factory=dict)
    readers: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()
    federations: tuple[str, ...] = ()
    last_number: int = 0

    def version(self, which: str | int = "") -> ModelVersion:
        """By its number, by a tag, the `latest`, or else the one in use."""
        by_name = {str(version.number): version for version in self.versions}
        by_name |= {tag: by_name[str(number)] for tag, number in self.tags.items()}
        by_name |= {LATEST: self.versions[-1]} if self.versions else {}
        if found := by_name.get(str(which or self.current)):
            return found
        if not self.versions:
            raise NotFoundError(f"{self.name} has no version yet")
        if not which:
            raise NotFoundError(
                f"no version of {self.name} is in use yet; the newest is {self.name}:{LATEST}"
            )
        raise NotFoundError(
            f"{self.name} has no version {str(which)[:80]!r}{suggestion(str(which), self.tags)}"
        )


@dataclass(frozen=True, slots=True)
class ModelList:
    models: tuple[ModelInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class Reference:
    name: str = ""
    which: str = ""
    zone: str = ""
    wait_s: float = 0


@dataclass(frozen=True, slots=True)
class ModelLocation:
    version: ModelVersion
    ticket: Signed | None = None


@dataclass(frozen=True, slots=True)
class CommitRequest:
    name: str
    blob: BlobRef
    metadata: Json = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    loss: float | None = None
    is_interim: bool = False

    def __post_init__(self) -> None:
        check_tags(self.tags)


@dataclass(frozen=True, slots=True)
class Edit:
    name: str
    which: str = ""
    promotes: bool = False
    tags: tuple[str, ...] = ()
    untags: tuple[str, ...] = ()
    description: str | None = None
    metadata: Json = field(default_factory=dict)
    readers: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()
    shut_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_tags(self.tags)
        check_text("a description", self.description or "")
        check_users([*(user for user in self.readers if user != EVERYONE), *self.writers])


def check_tags(tags: tuple[str, ...]) -> None:
    for tag in tags:
        if check_name("tag", tag).isdecimal() or tag == LATEST:
            raise InputError(f"{tag!r} cannot be a tag, since it names a version already")


def check_text(what: str, text: str) -> None:
    if len(text) > MAX_TEXT:
        raise InputError(f"{what} can have {MAX_TEXT:,} characters, not {len(text):,}")


def check_users(names: list[str]) -> None:
    if len(names) > MAX_USERS:
        raise InputError(f"a list of users can have {MAX_USERS:,} names, not {len(names):,}")
    for name in names:
        check_name("user", name)
