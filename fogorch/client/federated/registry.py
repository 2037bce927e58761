"""The registry: users' models, with their versions, tags and access lists."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fogorch.client.controllers import Controllers
from fogorch.codec import wire
from fogorch.errors import FogorchError, InputError, ProtocolError, StoreError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated import calls
from fogorch.learning.federated.messages import LONGEST_WAIT_S
from fogorch.learning.federated.registry import (
    CommitRequest,
    Edit,
    ModelInfo,
    ModelLocation,
    ModelVersion,
    Reference,
)
from fogorch.learning.federated.transfers import PIECE_BYTES, BlobRef, Piece, download, upload
from fogorch.rpc.pipes import Chunk
from fogorch.spec.names import check_name, several

_PATIENCE_S = 60.0
_CHECKED_BYTES_PER_S = 10 * 2**20

OnProgress = Callable[[int, int], None]


class Registry:
    """A `reference` is `NAME` for the version in use, or `NAME:NUMBER`, `NAME:TAG` or `NAME:latest`.

    `on_progress` is told the bytes so far, and of how many.
    """

    def __init__(self, controllers: Controllers) -> None:
        self._controllers = controllers
        self._call = controllers.call

    def push(
        self,
        name: str,
        source: str | os.PathLike[str] | Arrays,
        *,
        tags: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
        loss: float | None = None,
        interim: bool = False,
        on_progress: OnProgress = lambda *_: None,
    ) -> ModelVersion:
        """Any file, or arrays, which are stored as safetensors. An interrupted push resumes.

        It is promoted at once, unless it is `interim`, or its `loss` is higher than that of the one in use.
        """
        name, tag = _parts(name)
        if loss is not None and not math.isfinite(loss):
            raise InputError(f"a loss must be a finite number, not {loss}")
        with _opened(source) as file:
            blob = BlobRef(_sha512(file), file.seek(0, os.SEEK_END))
            if not blob.size:
                raise InputError(f"{source} is empty")
            new = CommitRequest(
                name, blob, dict(metadata or {}), (*several(tags), *filter(None, [tag])), loss, interim
            )
            wire.encode(new)  # What is wrong with it must not come out only after the upload.
            patience_s = 0.0

            def read(offset: int) -> bytes:
                nonlocal patience_s
                patience_s = _PATIENCE_S if offset else 0
                on_progress(offset, blob.size)
                file.seek(offset)
                if len(data := file.read(PIECE_BYTES)) != blob.piece_size(offset):
                    raise InputError(f"{source} has changed while it was pushed")
                return data

            upload(lambda p: self._call(calls.UPLOAD, p, patience_s=patience_s), Piece(name, blob), read)
        on_progress(blob.size, blob.size)
        timeout_s = _PATIENCE_S + blob.size / _CHECKED_BYTES_PER_S
        return self._call(calls.COMMIT, new, timeout_s=timeout_s, patience_s=_PATIENCE_S)

    def pull(
        self,
        reference: str,
        path: str | os.PathLike[str],
        *,
        zone: str = "",
        on_progress: OnProgress = lambda *_: None,
    ) -> ModelVersion:
        """The file appears once it is whole and its SHA-512 is right. A pull that was cut short resumes.

        With a `zone`, it comes through that zone's gateway, which keeps a copy for the next who asks.
        """
        found, target = self._locate(reference, zone), Path(path)
        if target.is_dir():
            raise InputError(f"{target} is a folder; name the file to write")
        part = target.with_name(f".{target.name}.{found.version.sha512[:16]}.part")
        try:
            with part.open("a+b") as file:
                self._download(_parts(reference)[0], found, zone, file, on_progress)
                os.fsync(file.fileno())
            part.replace(target)
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from None
        return found.version

    def weights(self, reference: str, *, zone: str = "") -> Arrays:
        """The arrays of a version that is made of them, as a federation's results are."""
        file = io.BytesIO()
        self._download(_parts(reference)[0], self._locate(reference, zone), zone, file, lambda *_: None)
        try:
            return models.from_file(file.getvalue())
        except ProtocolError as error:
            raise InputError(f"{reference} has {error}; pull it as a file") from None

    def list(self) -> tuple[ModelInfo, ...]:
        """The models that the user may read, each with only its newest version and the one in use."""
        return self._call(calls.LIST_MODELS, Reference()).models

    def show(self, name: str) -> ModelInfo:
        return self._call(calls.LIST_MODELS, Reference(check_name("model", name))).models[0]

    def promote(self, reference: str) -> ModelInfo:
        """Puts that version to use, whatever its loss. This is also the way back to an earlier one."""
        return self._edit(Edit(*_parts(reference), promotes=True))

    def tag(self, reference: str, *tags: str) -> ModelInfo:
        """A tag names one version, and moves if it is given again. A tagged result is never cleared away."""
        return self._edit(Edit(*_parts(reference), tags=tags))

    def untag(self, name: str, *tags: str) -> ModelInfo:
        return self._edit(Edit(_parts(name)[0], untags=tags))

    def describe(
        self, name: str, description: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> ModelInfo:
        """`metadata` is laid over what is there. None removes its key."""
        return self._edit(Edit(name, description=description, metadata=dict(metadata or {})))

    def share(
        self,
        name: str,
        *,
        readers: Collection[str] = (),
        writers: Collection[str] = (),
        remove: Collection[str] = (),
    ) -> ModelInfo:
        """The reader "*" is every user. Writers may also push, tag, promote and delete versions."""
        return self._edit(
            Edit(name, readers=several(readers), writers=several(writers), shut_out=several(remove))
        )

    def delete(self, reference: str) -> None:
        """Deletes one version or, given only a name, the whole model."""
        self._call(calls.DELETE_MODEL, Reference(*_parts(reference)))

    def subscribe(
        self,
        name: str,
        *,
        on_trouble: Callable[[str], None] = lambda _: None,
        until: Callable[[], bool] = bool,
    ) -> Iterator[ModelVersion]:
        """The version in use, and then each that is promoted. It ends within 20 s of `until` being true.

        A slow reader skips to the newest.
        """
        known, patience_s = 0, 0.0
        while not until():
            request = Reference(
                check_name("model", name), str(known), wait_s=LONGEST_WAIT_S if patience_s else 0
            )
            (info,) = self._call(
                calls.AWAIT_PROMOTION, request, patience_s=patience_s, on_trouble=on_trouble
            ).models
            if info.current not in (0, known):
                yield info.version()
            known, patience_s = info.current, math.inf

    def _edit(self, edit: Edit) -> ModelInfo:
        return self._call(calls.EDIT_MODEL, edit)

    def _locate(self, reference: str, zone: str) -> ModelLocation:
        return self._call(
            calls.LOCATE_MODEL, Reference(*_parts(reference), zone and check_name("zone", zone))
        )

    def _download(
        self, name: str, found: ModelLocation, zone: str, file: BinaryIO, on_progress: OnProgress
    ) -> None:
        """If the part file or the zone aggregator gives wrong bytes, all is fetched from the controller."""
        blob = found.version.blob

        def is_right_after(call: Callable[[Piece], Chunk]) -> bool:
            file.seek(file.truncate(min(file.seek(0, os.SEEK_END), blob.size) // PIECE_BYTES * PIECE_BYTES))
            for data in download(call, Piece(name, blob, file.tell(), ticket=found.ticket)):
                file.write(data)
                on_progress(file.tell(), blob.size)
            if not (is_right := _sha512(file) == blob.sha512):
                file.truncate(0)
            return is_right

        with suppress(FogorchError):
            if zone and is_right_after(
                partial(self._controllers.call_zone_aggregator, zone, calls.DOWNLOAD_VIA_ZONE)
            ):
                return
        direct = partial(self._call, calls.DOWNLOAD, patience_s=_PATIENCE_S)
        is_resumed = file.seek(0, os.SEEK_END) > 0
        if not (is_right_after(direct) or (is_resumed and is_right_after(direct))):
            raise StoreError(f"version {found.version.number} of {name} is damaged: its SHA-512 is wrong")


def _opened(source: str | os.PathLike[str] | Arrays) -> BinaryIO:
    if isinstance(source, Mapping):
        return io.BytesIO(models.to_file(source))
    try:
        if Path(source).exists() and not Path(source).is_file():
            raise InputError(f"{source} is no plain file; pack a folder into one first")
        return Path(source).open("rb")
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None


def _sha512(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha512").hexdigest()


def _parts(reference: str) -> tuple[str, str]:
    name, colon, which = reference.partition(":")
    if colon and not which:
        raise InputError(f"{reference[:80]!r} has nothing after its colon")
    return check_name("model", name), which
