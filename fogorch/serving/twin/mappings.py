"""Turns MQTT messages into updates: by the form of their topic, or by a mapping that declares their types."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

import yaml
from paho.mqtt.client import topic_matches_sub
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import from_json

from fogorch.errors import InputError
from fogorch.serving import protocol
from fogorch.serving.broker import check_topic
from fogorch.serving.twin.state import MAX_VALUE_BYTES, ResourcePath, Update

PAPERS_TOPICS = "sensinact/serviceprovider/+/service/+/resource/+"
MAX_FILE_BYTES = 2**18
MAX_MESSAGE_BYTES = 2**20

_SCALARS: dict[str, Any] = {"float": FiniteFloat, "int": int, "bool": bool, "string": str}
_LISTS: dict[str, Any] = {
    f"{name}[]": Annotated[GenericAlias(list, kind), Field(fail_fast=True)] for name, kind in _SCALARS.items()
}
_KINDS: dict[str, Any] = {**_SCALARS, **_LISTS, "json": JsonValue}
_TYPES: dict[str, TypeAdapter[Any]] = {
    name: TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)) for name, kind in _KINDS.items()
}
_TIME = TypeAdapter(datetime)
_DASHED_CLOCK = re.compile(r"(?<=[ T])(\d\d)-(\d\d)-(\d\d)")
_GAP = re.compile(r"\{([^{}]*)\}")


def _known_type(name: str) -> str:
    if (tidy := name.lower().replace(" ", "")) not in _TYPES:
        raise ValueError(f"there is no type {name[:40]!r}; there are {', '.join(_TYPES)}")
    return tidy


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Resource(_Part):
    type: Annotated[str, AfterValidator(_known_type)]
    source: Annotated[str | None, Field(alias="from")] = None
    unit: str = ""


class Mapping(_Part):
    """In `provider` and `service`, {2} stands for the topic's second level, and {a.b} for that field."""

    topic: Annotated[str, AfterValidator(lambda topic: check_topic(topic, is_filter=True))]
    provider: str
    service: str
    time: str = ""
    resources: dict[
        str, Annotated[_Resource, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)]
    ]

    def updates(self, topic: str, content: Any) -> Iterator[Update]:
        """A field that the message lacks is left as it is."""

        def filled(gap: re.Match[str]) -> str:
            found = _field(["", *topic.split("/")] if gap[1].isdecimal() else content, gap[1])
            if not isinstance(found, str | int):
                raise InputError(f"it has no name for {gap[0]}")
            return str(found)

        provider, service = (_GAP.sub(filled, name) for name in (self.provider, self.service))
        at = _time(_field(content, self.time)) if self.time else None
        for name, resource in self.resources.items():
            if (value := _field(content, name if resource.source is None else resource.source)) is not None:
                yield Update(
                    ResourcePath(provider, service, name),
                    _typed(name, resource.type, value),
                    at,
                    resource.unit,
                )


class _File(_Part):
    mappings: list[Mapping]


RESULTS = Mapping.model_validate(
    {
        "topic": "fogorch/results/+",
        "provider": "inference",
        "service": "{3}",
        "time": "timestamp",
        "resources": {"confidence": "float", "outputs": "json"}
        | dict.fromkeys(("label", "model", "version", "cache"), "string"),
    }
)
"""For what `fogorch serve` publishes. Outputs that are too large are left out."""


class _Loader(yaml.SafeLoader):
    """Every scalar stays text, so that a resource can be called `on`. A key given twice is a mistake."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        found = super().construct_mapping(node, deep)
        if len(found) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is given twice", problem_mark=node.start_mark)
        return found


def read_mappings(path: Path) -> list[Mapping]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"it can have {MAX_FILE_BYTES:,} bytes")
        content = yaml.load(data, _Loader)
        if not isinstance(content, dict) or str(content.pop("version", 1)) != "1":
            raise InputError("it must have `mappings` at its top, and its `version` can only be 1")
        return _File.model_validate(content).mappings
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {protocol.first_error(error.errors())}") from None
    except (yaml.YAMLError, InputError, RecursionError) as error:
        raise InputError(f"{path}: {' '.join(str(error).split())[:300]}") from None


def updates_of(topic: str, payload: bytes, mappings: Sequence[Mapping]) -> list[Update]:
    """A mapping for a topic of the paper's form takes the place of that form."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InputError(f"it has over {MAX_MESSAGE_BYTES:,} bytes")
    try:
        text = payload.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("it is no text in UTF-8") from None
    try:
        content = from_json(text, allow_inf_nan=False)
    except ValueError:
        content = text
    if fitting := [mapping for mapping in mappings if topic_matches_sub(mapping.topic, topic)]:
        if updates := [
            update
            for mapping in fitting
            for update in mapping.updates(topic, content)
            if mapping is not RESULTS or len(protocol.dumps(update.value)) <= MAX_VALUE_BYTES
        ]:
            return updates
        raise InputError("it is no JSON with one of the mapping's fields")
    if not topic_matches_sub(PAPERS_TOPICS, topic):
        return []
    return [Update(ResourcePath(*topic.split("/")[2::2]), content)]


def _field(content: Any, path: str) -> Any:
    """`a.0.b` goes into objects and lists. An empty path is the whole."""
    for step in path.split(".") if path else ():
        if isinstance(content, list) and step.isdecimal() and int(step[:9]) < len(content):
            content = content[int(step[:9])]
        else:
            content = content.get(step) if isinstance(content, dict) else None
    return content


def _typed(name: str, kind: str, value: Any) -> Any:
    """A list may be written as the paper does, as in "0.1, 0.2"."""
    is_text_list = kind.endswith("[]") and isinstance(value, str)
    try:
        return _TYPES[kind].validate_python([s.strip() for s in value.split(",")] if is_text_list else value)
    except ValidationError:
        raise InputError(f"{name} must be of the type {kind}, and is {str(value)[:40]!r}") from None


def _time(value: Any) -> float | None:
    """Unix seconds or milliseconds, or a date with the year first. With no time zone, it is in UTC."""
    if value is None:
        return None
    try:
        found = _TIME.validate_python(
            _DASHED_CLOCK.sub(r"\1:\2:\3", value, 1) if isinstance(value, str) else value
        )
        return found.replace(tzinfo=found.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"{str(value)[:40]!r} is no Unix time, and no date like 2020-03-20 03:02:25"
        ) from None
