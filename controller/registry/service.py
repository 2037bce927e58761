"""Answers the calls of the registry. No transaction handles more than one piece, so any size streams."""

import hashlib
from dataclasses import replace
from functools import partial

from controller.context import Context
from controller.database import Records
from controller.registry.store import StoredModel, Upload
from fogorch.errors import DeniedError, InputError, NotFoundError, ProtocolError
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import Status
from fogorch.learning.federated.registry import (
    MAX_USERS,
    CommitRequest,
    Edit,
    ModelInfo,
    ModelList,
    ModelLocation,
    ModelVersion,
    Reference,
)
from fogorch.learning.federated.transfers import Offset, Piece, Ticket
from fogorch.rpc.messages import Nothing
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Identity, Role

MAX_TAGS = 32


def topic_of(model: str) -> str:
    return f"model/{model}"


class RegistryService:
    def __init__(self, context: Context, space_bytes: int) -> None:
        self._context = context
        self._space_bytes = space_bytes
        context.answer(calls.LIST_MODELS, _list)
        context.answer(calls.LOCATE_MODEL, self._locate)
        context.answer(calls.UPLOAD, self._upload)
        context.answer(calls.EDIT_MODEL, _edit, lambda name: context.announce(topic_of(name)))
        context.answer(calls.DELETE_MODEL, _delete, lambda name: context.announce(topic_of(name)))
        context.router.add_identified(calls.AWAIT_PROMOTION, self._await_promotion)
        context.router.add_identified(calls.DOWNLOAD, self._download)
        context.router.add_identified(calls.COMMIT, self._commit)

    async def _await_promotion(self, caller: Identity, known: Reference) -> ModelList:
        def look(records: Records) -> ModelList:
            info = StoredModel.for_reader(records, known.name, caller.name).info
            return ModelList((_summary(_as_seen(info, caller)),))

        def is_news(found: ModelList) -> bool:
            return str(found.models[0].current) != known.which

        return await self._context.await_news(topic_of(known.name), known.wait_s, caller, look, is_news)

    def _locate(self, records: Records, caller: Identity, wanted: Reference) -> ModelLocation:
        version = StoredModel.for_reader(records, wanted.name, caller.name).info.version(wanted.which)
        ticket = Ticket(caller.name, caller.key, wanted.zone, wanted.name, (version.blob,))
        return ModelLocation(version, self._context.sign(ticket) if wanted.zone else None)

    async def _download(self, caller: Identity, piece: Piece) -> Chunk:
        user = caller
        if caller.role is Role.NODE:
            user, ticket = self._context.user_behind(caller, piece.ticket)
            ticket.check(piece)

        def read(records: Records) -> Chunk:
            model = StoredModel.for_reader(records, piece.name, user.name)
            for version in (each for each in model.info.versions if each.sha512 == piece.blob.sha512):
                return Chunk(model.read(version.author, version.sha512, piece.offset))
            raise NotFoundError(f"that version of {piece.name} has been deleted")

        return await self._context.transact(read, user)

    def _upload(self, records: Records, caller: Identity, piece: Piece) -> Offset:
        model, blob = StoredModel.claim(records, piece.name, caller.name), piece.blob.without_data()
        upload = model.upload_of(caller.name)
        if upload and upload.blob != blob and piece.offset:
            raise InputError(f"another push of yours to {piece.name} has begun meanwhile, and goes on")
        if not upload or upload.blob != blob:
            model.end_upload(caller.name)
            model.check_room(blob.size, self._space_bytes)
            upload = Upload(blob, blob.size if model.holds(caller.name, blob.sha512) else 0)
        if piece.data and piece.offset == upload.offset:
            if len(piece.data) != blob.piece_size(piece.offset):
                raise ProtocolError("a piece has the wrong size")
            model.write(caller.name, blob.sha512, piece.offset, piece.data)
            upload = Upload(blob, piece.offset + len(piece.data))
        model.note_upload(caller.name, upload)
        return Offset(upload.offset)

    async def _commit(self, caller: Identity, new: CommitRequest) -> ModelVersion:
        """The checksum is taken from what the database really holds."""
        digest, blob = hashlib.sha512(), new.blob
        model_in = partial(StoredModel.for_writer, name=new.name, user=caller.name)

        def hash_piece(offset: int, records: Records) -> None:
            data = model_in(records).read(caller.name, blob.sha512, offset)
            if len(data) != blob.piece_size(offset) and not is_finished(records):
                raise NotFoundError("the upload is not complete")
            digest.update(data)

        def is_finished(records: Records) -> bool:
            return model_in(records).upload_of(caller.name) == Upload(blob, blob.size)

        def conclude(records: Records) -> ModelVersion | None:
            model = model_in(records)
            if not is_finished(records):  # The answer to an earlier call may have been lost.
                for version in reversed(model.info.versions):
                    if (version.author, version.blob) == (caller.name, blob):
                        return version
                raise NotFoundError("the upload is not complete")
            if digest.hexdigest() != blob.sha512:
                model.note_upload(caller.name, Upload(blob))
                return None
            made = ModelVersion(0, blob.sha512, blob.size, caller.name, self._context.wall())
            version = model.add(replace(made, metadata=new.metadata))
            model.end_upload(caller.name)
            promotes, verdict = _compare(model.info, new)
            model.judge(version.number, promotes=promotes, loss=new.loss, verdict=verdict)
            _tag(model, dict.fromkeys(new.tags, version.number))
            return model.info.version(version.number)

        for offset in blob.offsets:
            await self._context.transact(partial(hash_piece, offset), caller)
        if not (version := await self._context.transact(conclude, caller)):
            raise InputError("what arrived has another SHA-512: did the file change meanwhile? Push it again")
        self._context.log(new.name, calls.COMMIT, caller)
        self._context.announce(topic_of(new.name))
        return version


def _compare(info: ModelInfo, new: CommitRequest) -> tuple[bool, str]:
    loss_in_use = info.version().loss if info.current else None
    if new.is_interim or new.loss is None or loss_in_use is None:
        return not new.is_interim, ""
    is_no_worse = new.loss <= loss_in_use
    return is_no_worse, f"{'no worse' if is_no_worse else 'worse'} than version {info.current}"


def _list(records: Records, caller: Identity, wanted: Reference) -> ModelList:
    if wanted.name:
        return ModelList((_as_seen(StoredModel.for_reader(records, wanted.name, caller.name).info, caller),))
    found = []
    for info in records.all(ModelInfo).values():
        if StoredModel(records, info).is_open_to(caller.name):
            found.append(_summary(_as_seen(info, caller)))
        elif caller.role is Role.ADMIN:  # An administrator sees enough to delete it.
            found.append(ModelInfo(info.name, info.owner))
    return ModelList(tuple(found))


def _as_seen(info: ModelInfo, caller: Identity) -> ModelInfo:
    return info if caller.name == info.owner else replace(info, readers=(), writers=(), federations=())


def _summary(info: ModelInfo) -> ModelInfo:
    versions = tuple(v for v in info.versions if v.number == info.current or v is info.versions[-1])
    tags = {tag: number for tag, number in info.tags.items() if any(v.number == number for v in versions)}
    return replace(info, versions=versions, tags=tags)


def _edit(records: Records, caller: Identity, edit: Edit) -> ModelInfo:
    model = StoredModel.for_writer(records, edit.name, caller.name)
    info, named = model.info, {*edit.readers, *edit.writers, *edit.shut_out}
    if named and caller.name != info.owner:
        raise DeniedError(f"only {info.owner} decides who has access to {info.name}")
    readers = {*info.readers} - named | {*edit.readers} - {*edit.writers}
    writers = {*info.writers} - named | {*edit.writers}
    if len(readers) + len(writers) > MAX_USERS:
        raise InputError(f"a model can be shared with {MAX_USERS:,} users by name")
    for user in {*info.writers} - writers - {info.owner}:
        model.end_upload(user)
    model.change(
        description=info.description if edit.description is None else edit.description,
        metadata={key: value for key, value in (info.metadata | edit.metadata).items() if value is not None},
        readers=tuple(sorted(readers)),
        writers=tuple(sorted(writers)),
        tags={tag: number for tag, number in info.tags.items() if tag not in edit.untags},
    )
    if edit.tags:
        _tag(model, dict.fromkeys(edit.tags, info.version(edit.which).number))
    if edit.promotes:
        model.judge(info.version(edit.which).number, promotes=True)
    return _as_seen(model.info, caller)


def _tag(model: StoredModel, tags: dict[str, int]) -> None:
    model.change(tags={**model.info.tags, **tags})
    if len(model.info.tags) > MAX_TAGS:
        raise InputError(f"a model can have {MAX_TAGS} tags")


def _delete(records: Records, caller: Identity, wanted: Reference) -> Nothing:
    model = StoredModel.find(records, wanted.name) if caller.role is Role.ADMIN and not wanted.which else None
    model = model or StoredModel.for_writer(records, wanted.name, caller.name)
    info, going_on = model.info, [each for each in model.federations if not each.is_over]
    if not wanted.which:
        if caller.name != info.owner and caller.role is not Role.ADMIN:
            raise DeniedError(f"only {info.owner} may delete {info.name} as a whole")
        if going_on:
            raise InputError(f"the federation {going_on[0].name} trains {info.name}; cancel it first")
        model.delete()
        return Nothing()
    number = info.version(wanted.which).number
    if number == info.current:
        raise InputError(f"version {number} is in use; promote another first, or delete the whole model")
    if any(each.status is Status.RUNNING and each.version == number for each in going_on):
        raise InputError(f"a federation goes on from version {number}")
    model.drop([number])
    return Nothing()
