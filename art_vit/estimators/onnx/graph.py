"""Reading and adjusting an ONNX graph."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from art_vit.checks import import_extra
from art_vit.estimators.signature import TensorSpec
from art_vit.models import ModelLoadError

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, ValueInfoProto

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_KEEP_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_MOST_BYTES = 2**31 - 1  # of a protocol buffer


def load_model(path: Path) -> "ModelProto":
    """The graph, with any weights that lie in files beside it."""
    onnx = import_extra("onnx", "onnx")
    try:
        model = onnx.load(path, format="protobuf")
        too_large = model.ByteSize() > _MOST_BYTES
    except Exception as error:  # protobuf and onnx raise types of their own
        raise ModelLoadError(f"{path} cannot be read as an ONNX model: {error}") from error
    if too_large or not model.graph.node:
        raise ModelLoadError(f"{path} holds {'more than the limit of 2 GB' if too_large else 'no ONNX graph'}.")
    return model


def tensor_specs(values: Sequence["ValueInfoProto"]) -> list[TensorSpec]:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensors = {value.name: value.type.tensor_type for value in values if value.type.HasField("tensor_type")}
    return [
        TensorSpec(
            name,
            tensor_dtype_to_np_dtype(tensor.elem_type),
            tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim),
        )
        for name, tensor in tensors.items()
    ]


def constant(model: "ModelProto", name: str) -> np.ndarray | None:
    from onnx import numpy_helper

    tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            tensors += [attribute.t for attribute in node.attribute if attribute.name == "value"]
    return numpy_helper.to_array(tensors[0]) if tensors else None


def last_operator(model: "ModelProto", output: str) -> str | None:
    """The operator that computes the values of `output`."""
    for node in reversed(model.graph.node):
        if output in node.output:
            if node.op_type not in _KEEP_VALUES:
                return node.op_type
            output = node.input[0]
    return None


def random_nodes(model: "ModelProto") -> list["NodeProto"]:
    """The nodes that may draw random numbers, those in branches, loops and functions too."""

    def drops_out(node: "NodeProto") -> bool:
        if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
            return False
        training = constant(model, node.input[2])
        return training is None or bool(training)

    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return [node for node in _with_inner_nodes(nodes) if node.op_type in _RANDOM or drops_out(node)]


def reseed(model: "ModelProto") -> None:
    """Give each random node a fresh seed. With a stored one, every session would replay the same draws."""
    from onnx.helper import make_attribute

    for node in random_nodes(model):
        seed = secrets.randbits(24)
        pop_attribute(node, "seed")
        node.attribute.append(make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))


def pop_attribute(node: "NodeProto", name: str) -> object:
    from onnx.helper import get_attribute_value

    for index, attribute in enumerate(node.attribute):
        if attribute.name == name:
            return get_attribute_value(node.attribute.pop(index))
    return None


def _with_inner_nodes(nodes: Sequence["NodeProto"]) -> Iterator["NodeProto"]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _with_inner_nodes(graph.node)
