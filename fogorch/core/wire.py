"""Turns records into protobuf and back.

A record is a frozen dataclass with the name and the fields of a message in `protos/`. Nothing outside this
module sees a protobuf message. `wire.binpb` holds the compiled `.proto` files; `make protos` remakes it.
Fields that this release does not know are skipped, and survive inside signed payloads.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from importlib import resources
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from fogorch.core.errors import InputError, ProtocolError

PACKAGE = "fogorch.v1"

R = TypeVar("R")
Convert = Callable[[Any], Any]


def encode(record: object) -> bytes:
    kind: type = type(record)
    try:
        return _message_class(kind)(**_writer(kind)(record)).SerializeToString(deterministic=True)
    except ValueError as error:
        raise InputError(f"a {kind.__name__} holds a value that cannot be sent: {error}") from None


def decode(kind: type[R], data: bytes) -> R:
    key: type = kind
    try:
        record: R = _reader(key)(_message_class(key).FromString(data))
    except (DecodeError, InputError) as error:
        raise ProtocolError(f"malformed {kind.__name__}: {error}") from None
    return record


def digest(record: object) -> str:
    """A short name for a record's content."""
    return hashlib.sha256(encode(record)).hexdigest()[:16]


@cache
def pool() -> descriptor_pool.DescriptorPool:
    compiled = resources.files(__package__).joinpath("wire.binpb").read_bytes()
    contract = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        contract.Add(file)
    return contract


@cache
def _message_class(kind: type) -> type[Message]:
    return message_factory.GetMessageClass(pool().FindMessageTypeByName(f"{PACKAGE}.{kind.__name__}"))


def _enum_numbers(kind: type[Enum]) -> dict[Enum, int]:
    """Pairs members with values: `Restart.ON_FAILURE` with `RESTART_ON_FAILURE`."""
    values = pool().FindEnumTypeByName(f"{PACKAGE}.{kind.__name__}").values
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return {kind[value.name.removeprefix(prefix)]: value.number for value in values[1:]}


@cache
def _writer(hint: Any) -> Convert:
    """A function from a value of this type to what a message's constructor takes."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is tuple:
        return lambda items: list(map(_writer(args[0]), items))
    if origin is Mapping:
        return lambda pairs: {key: _writer(args[1])(value) for key, value in pairs.items()}
    if origin is UnionType:
        return lambda value: None if value is None else _writer(args[0])(value)
    if dataclasses.is_dataclass(hint):
        fields = [(name, _writer(inner)) for name, inner in get_type_hints(hint).items()]
        return lambda record: {name: write(getattr(record, name)) for name, write in fields}
    if issubclass(hint, Enum):
        return _enum_numbers(hint).__getitem__
    return lambda value: value


@cache
def _reader(hint: Any) -> Convert:
    """A function from a message, or the value of a field, to a value of this type."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is tuple:
        return lambda items: tuple(map(_reader(args[0]), items))
    if origin is Mapping:
        return lambda pairs: {key: _reader(args[1])(pairs[key]) for key in sorted(pairs)}
    if origin is UnionType:
        return _reader(args[0])
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_reader(hint)
    if issubclass(hint, Enum):
        return _enum_reader(hint)
    return _finite if hint is float else lambda value: value


def _record_reader(kind: type) -> Convert:
    fields = [
        (name, _reader(hint), get_origin(hint) is UnionType) for name, hint in get_type_hints(kind).items()
    ]

    def read_record(message: Message) -> Any:
        return kind(
            *[
                None if optional and not message.HasField(name) else read(getattr(message, name))
                for name, read, optional in fields
            ]
        )

    return read_record


def _enum_reader(kind: type[Enum]) -> Convert:
    members = {number: member for member, number in _enum_numbers(kind).items()}

    def read_member(number: int) -> Enum:
        if number not in members:
            raise InputError(f"{number} is no {kind.__name__} that this release knows")
        return members[number]

    return read_member


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise InputError(f"{number} is not a finite number")
    return number
