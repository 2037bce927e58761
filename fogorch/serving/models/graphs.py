"""Edits ONNX graphs: gives one other weights, and cuts one into parts."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays


def with_weights(data: bytes, weights: Arrays) -> bytes:
    """Each array takes the place of the initializer with its name."""
    model = _parse(data)
    own = {initializer.name: initializer for initializer in model.graph.initializer}
    for name, array in weights.items():
        if name not in own and array.dtype.kind != "f":
            continue  # A counter, which only training needs.
        if name not in own or tuple(own[name].dims) != array.shape:
            raise InputError(f"the graph has no initializer {name} of the shape {list(array.shape)}")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(own[name].data_type)
        own[name].CopyFrom(numpy_helper.from_array(array.astype(dtype), name))
    return bytes(model.SerializeToString())


class Graph:
    """A cut is a tensor that holds all that the rest of the model needs. The first is its input."""

    def __init__(self, data: bytes) -> None:
        model = onnx.shape_inference.infer_shapes(_parse(data))
        graph = model.graph
        constants = {initializer.name for initializer in graph.initializer}
        self._inputs = [each.name for each in graph.input if each.name not in constants]
        self._outputs = [each.name for each in graph.output]
        if len(self._inputs) != 1 or any(a.HasField("g") for node in graph.node for a in node.attribute):
            raise InputError("only a model with one input, and with no branches or loops, can be split")
        typed = {each.name for each in graph.value_info if each.type.tensor_type.HasField("shape")}
        self.cuts = [*self._inputs, *(name for name in self._narrows(graph) if name in typed)]
        self._extractor = onnx.utils.Extractor(model)

    def part(self, start: str, end: str | None = None) -> bytes:
        """From one cut to another, or to the outputs."""
        return bytes(
            self._extractor.extract_model([start], [end] if end else self._outputs).SerializeToString()
        )

    def _narrows(self, graph: onnx.GraphProto) -> Iterator[str]:
        last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
        last_use |= dict.fromkeys(self._outputs, len(graph.node))
        alive = set(self._inputs)
        for index, node in enumerate(graph.node):
            if alive.intersection(node.input):  # Otherwise it makes a constant.
                alive = {name for name in (*alive, *node.output) if last_use.get(name, 0) > index}
                if len(alive) == 1 and alive <= {*node.output} - {*self._outputs}:
                    yield from alive


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise InputError("it is no ONNX file") from None
