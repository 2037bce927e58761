"""The messages of the Open Inference Protocol over REST, with Triton's extension for binary tensors."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from fogorch.errors import FogorchError, InputError
from fogorch.serving.models.base import DATATYPES, Answer, Parameters, Signature, Spec, Tensors
from fogorch.spec.names import suggestion
from fogorch.text import counted

JSON_LENGTH = "Inference-Header-Content-Length"

_SIZE = "binary_data_size"
_PYTHON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}
_LENGTH = struct.Struct("<I")

M = TypeVar("M", bound=BaseModel)


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=32, fail_fast=True)]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class Wanted(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class Request(BaseModel):
    inputs: Annotated[list[Tensor], Field(fail_fast=True)]
    outputs: Annotated[list[Wanted], Field(fail_fast=True)] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class Response(BaseModel):
    model_name: str
    model_version: str | None = None
    id: str | None = None
    outputs: list[Tensor]
    parameters: dict[str, Any] | None = None


class Preparation(BaseModel):
    labels: tuple[str, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class Metadata(BaseModel):
    name: str
    versions: list[str] | None = None
    platform: str = "fogorch"
    inputs: list[Spec]
    outputs: list[Spec]
    parameters: Preparation | None = None

    @classmethod
    def of(cls, name: str, version: str, found: Signature) -> "Metadata":
        more = Preparation(labels=found.labels, mean=found.mean, std=found.std)
        return cls(
            name=name, versions=[version], inputs=[*found.inputs], outputs=[*found.outputs], parameters=more
        )

    @property
    def signature(self) -> Signature:
        more = self.parameters.model_dump(exclude_none=True) if self.parameters else {}
        return Signature(tuple(self.inputs), tuple(self.outputs), **more)


class Encoded(NamedTuple):
    body: bytes
    headers: dict[str, str]


def parse(kind: type[M], data: bytes | str, fault: type[FogorchError] = InputError) -> M:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise fault(first_error(error.errors())) from None


def first_error(errors: Sequence[Any]) -> str:
    where = ".".join(map(str, errors[0]["loc"]))[:200]
    cause: str = errors[0]["msg"].removeprefix("Value error, ")
    return f"{where}: {cause}" if where else cause


def read_request(body: bytes, json_length: str | None = None) -> tuple[Request, Tensors]:
    text, rest = _parts(body, json_length)
    request = parse(Request, text)
    return request, _arrays(request.inputs, rest)


def write_request(inputs: Tensors, parameters: Parameters, *, is_binary: bool) -> Encoded:
    head = {"parameters": {**parameters, "binary_data_output": True} if is_binary else parameters}
    return _write(head, "inputs", inputs, lambda _: is_binary)


def read_response(body: bytes, json_length: str | None) -> Answer:
    text, rest = _parts(body, json_length)
    response = parse(Response, text)
    return Answer(_arrays(response.outputs, rest), response.model_version or "", response.parameters or {})


def write_response(name: str, request: Request, answer: Answer) -> Encoded:
    wanted = {each.name: each.parameters or {} for each in request.outputs or ()}
    for unknown in sorted(wanted.keys() - answer.outputs.keys()):
        raise InputError(f"the model has no output {unknown[:80]!r}{suggestion(unknown, answer.outputs)}")
    if any(each.get("classification") for each in wanted.values()):
        raise InputError("the extension `classification` is not offered; /predict gives labels")
    by_default = (request.parameters or {}).get("binary_data_output")
    head = {
        "model_name": name,
        "model_version": answer.version,
        "id": request.id,
        "parameters": dict(answer.notes),
    }
    return _write(
        {key: value for key, value in head.items() if value},
        "outputs",
        {output: answer.outputs[output] for output in wanted or answer.outputs},
        lambda output: wanted.get(output, {}).get("binary_data", by_default),
    )


def dumps(content: object) -> bytes:
    """Numbers that are not finite become null, and bytes must be UTF-8."""
    try:
        return to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist())
    except ValueError as error:
        raise InputError(f"that cannot be written as JSON; ask for binary data: {error}") from None


def _write(head: dict[str, Any], key: str, arrays: Tensors, is_binary: Callable[[str], object]) -> Encoded:
    tensors: list[dict[str, Any]] = []
    raw = []
    for name, array in arrays.items():
        tensor = {"name": name, "datatype": Spec.of(name, array).datatype, "shape": array.shape}
        if is_binary(name):
            raw.append(b"".join(_pack_strings(array)) if array.dtype == object else array.tobytes())
            tensors.append(tensor | {"parameters": {_SIZE: len(raw[-1])}})
        else:
            tensors.append(tensor | {"data": array.ravel().tolist()})
    text = dumps(head | {key: tensors})
    if not raw:
        return Encoded(text, {"Content-Type": "application/json"})
    return Encoded(
        b"".join([text, *raw]), {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    )


def _parts(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    text = str(len(body)) if json_length is None else json_length
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= len(body)):
        raise InputError(f"{JSON_LENGTH} must be a number of bytes within the body")
    return body[: int(text)], memoryview(body)[int(text) :]


def _arrays(tensors: list[Tensor], rest: memoryview) -> Tensors:
    arrays = {}
    for tensor in tensors:
        name, size = tensor.name[:80], (tensor.parameters or {}).get(_SIZE)
        dtype = DATATYPES[Spec(name, tensor.datatype, ()).datatype]
        if tensor.name in arrays:
            raise InputError(f"{name} is given twice")
        try:
            if size is None:
                flat = _from_list(tensor.data or [], dtype)
            elif isinstance(size, int) and 0 <= size <= len(rest):
                flat, rest = _from_bytes(rest[:size], dtype), rest[size:]
            else:
                raise ValueError(f"its {_SIZE} is not within the body")
            if flat.size != math.prod(tensor.shape):
                raise ValueError(
                    f"it has {counted(flat.size, 'value')}, which does not fit the shape {tensor.shape}"
                )
            arrays[tensor.name] = flat.reshape(tensor.shape)
        except (ValueError, OverflowError, FloatingPointError, RuntimeError, struct.error) as error:
            raise InputError(f"{name} is no tensor of {tensor.datatype}: {str(error)[:200]}") from None
    return arrays


def _from_list(data: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy by itself would round 1.5 to an integer, and read "1" as one."""
    values = np.array(data, object).ravel().tolist()
    for wrong in sorted(kind.__name__ for kind in {*map(type, values)} - _PYTHON_TYPES[dtype.kind]):
        raise ValueError(f"it holds a {wrong}")
    with np.errstate(over="raise"):
        return np.array([value.encode() for value in values] if dtype.kind == "O" else values, dtype)


def _from_bytes(data: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind != "O":
        return np.require(np.frombuffer(data, dtype), requirements="A")
    strings, at = [], 0
    while at < len(data):
        start, at = at + _LENGTH.size, at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        strings.append(bytes(data[start:at]))
    if at > len(data):
        raise ValueError("its last string is cut short")
    return np.array(strings, object)


def _pack_strings(array: NDArray[Any]) -> Iterator[bytes]:
    for value in array.flat:
        data = value if isinstance(value, bytes) else str(value).encode()
        yield _LENGTH.pack(len(data)) + data
