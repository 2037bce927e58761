"""Turns records into protobuf and back.

A record is a frozen dataclass with the name and the fields of a message in `protos/`. Nothing outside this
module sees a protobuf message. `wire.binpb` holds the compiled `.proto` files; `make protos` remakes it.
Fields that this release does not know are skipped, and survive inside signed payloads. An enum's
unknown value is read as a member that equals no known one, and is written again as it came.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, lru_cache
from importlib import resources
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints
from weakref import WeakValueDictionary

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from fogorch.errors import InputError, ProtocolError

PACKAGE = "fogorch.v1"
MAX_JSON_BYTES = 16 * 1024
_MAX_JSON_DEPTH = 20
_UNKNOWN = "unknown-"

Json = dict[str, Any]
"""Users' own data. It is a string on the wire."""
R = TypeVar("R")
Convert = Callable[[Any], Any]


def encode(record: object) -> bytes:
    kind: type = type(record)
    try:
        return _message_class(kind)(**_record_writer(kind)(record)).SerializeToString(deterministic=True)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"a {kind.__name__} holds a value that cannot be sent: {error}") from None


def decode(kind: type[R], data: bytes) -> R:
    key: type = kind
    try:
        record: R = _record_reader(key)(_message_class(key).FromString(data))
    except (DecodeError, InputError) as error:
        raise ProtocolError(f"malformed {kind.__name__}: {error}") from None
    return record


def digest(record: object) -> str:
    """A short name for a record's content."""
    return hashlib.sha256(encode(record)).hexdigest()[:16]


@lru_cache(maxsize=256)
def unknown_member(kind: type[Enum], number: int) -> Any:
    member: Any = str.__new__(kind, text := f"{_UNKNOWN}{number}")  # type: ignore[type-var]
    member._name_ = member._value_ = text
    return member


def is_known(member: Enum) -> bool:
    return not member.name.startswith(_UNKNOWN)


def require_known(value: object) -> None:
    """For what is to be acted on as a whole, where a value of a later release could be mistaken."""
    if isinstance(value, Enum) and not is_known(value):
        number = value.name.removeprefix(_UNKNOWN)
        raise ProtocolError(f"{number} is no {type(value).__name__} that this release knows; upgrade it")
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    for part in value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ():
        require_known(part)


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
def _writer(hint: Any) -> Convert | None:
    """A function from a value of this type to what a message is made from. None if that is the same."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return _writer(args[0])
    if origin is dict:
        return write_json
    if origin is tuple:
        write_item = _writer(args[0])
        return write_item and (lambda items: list(map(write_item, items)))
    if origin is Mapping:
        write_value = _writer(args[1])
        return (
            (lambda pairs: {key: write_value(value) for key, value in pairs.items()}) if write_value else dict
        )
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_writer(hint)
    return _enum_writer(hint) if issubclass(hint, Enum) else None


def _enum_writer(kind: type[Enum]) -> Convert:
    numbers = _enum_numbers(kind)
    return lambda member: numbers.get(member) or int(member.removeprefix(_UNKNOWN))


@cache
def _record_writer(kind: type) -> Convert:
    fields = [
        (name, _writer(hint), get_origin(hint) is UnionType) for name, hint in get_type_hints(kind).items()
    ]

    def write_record(record: object) -> dict[str, Any]:
        return {
            name: write(value) if write else value
            for name, write, is_optional in fields
            if (value := getattr(record, name)) or (is_optional and value is not None)
        }

    return write_record


@cache
def _reader(hint: Any) -> Convert | None:
    """A function from the value of a field to a value of this type. None if that is the same."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return _reader(args[0])
    if origin is dict:
        return _read_json
    if origin is tuple:
        read_item = _reader(args[0])
        return (lambda items: tuple(map(read_item, items[:]))) if read_item else lambda items: tuple(items[:])
    if origin is Mapping:
        read_value = _reader(args[1]) or (lambda value: value)
        return lambda pairs: {key: read_value(pairs[key]) for key in sorted(pairs)} if pairs else {}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_reader(hint)
    if issubclass(hint, Enum):
        return _enum_reader(hint)
    return _finite if hint is float else None


@cache
def _record_reader(kind: type) -> Convert:
    fields = [
        (name, _reader(hint), get_origin(hint) is UnionType) for name, hint in get_type_hints(kind).items()
    ]

    def read_record(message: Message) -> Any:
        values: list[Any] = []
        for name, read, is_optional in fields:
            if is_optional and not message.HasField(name):
                values.append(None)
            else:
                values.append(read(getattr(message, name)) if read else getattr(message, name))
        return kind(*values)

    return _shared(read_record) if kind.__weakrefoffset__ else read_record


def _shared(read: Convert) -> Convert:
    """Reuses an equal record while one is alive. Those with a `weakref_slot` mostly come again unchanged."""
    known: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
    return lambda message: (
        known.get(data := message.SerializeToString()) or known.setdefault(data, read(message))
    )


def _enum_reader(kind: type[Enum]) -> Convert:
    members = {number: member for member, number in _enum_numbers(kind).items()}

    def read_member(number: int) -> Enum:
        if number <= 0:
            raise InputError(f"{number} is no {kind.__name__}")
        return members[number] if number in members else unknown_member(kind, number)

    return read_member


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise InputError(f"{number} is not a finite number")
    return number


def write_json(content: Json) -> str:
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"its JSON takes {len(text):,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    return text


def _read_json(text: str) -> Json:
    """Only what can be written again is read."""
    try:
        content = json.loads(text[:MAX_JSON_BYTES] or "{}")
        if not isinstance(content, dict) or _depth(content) > _MAX_JSON_DEPTH:
            raise ValueError(f"it must be an object, nested at most {_MAX_JSON_DEPTH} deep")
        write_json(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"bad JSON: {error}") from None
    return content


def _depth(value: object) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)
