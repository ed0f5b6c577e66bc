"""Reading and adjusting an ONNX graph."""

import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from art_vit.checks import import_extra
from art_vit.estimators.black_box import printable
from art_vit.estimators.signature import TensorSpec
from art_vit.models import ModelLoadError

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto
    from onnxruntime import InferenceSession

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_FATAL_ONLY = 4


def load_model(path: Path) -> "ModelProto":
    """Read the graph, with its functions inlined and any weights that lie in files beside it."""
    onnx = import_extra("onnx", "onnx")
    from onnx.external_data_helper import uses_external_data
    from onnx.inliner import inline_local_functions

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it holds no graph")
        model = inline_local_functions(model) if model.functions else model
        attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
        tensors = [*model.graph.initializer]
        tensors += [tensor for attribute in attributes for tensor in (attribute.t, *attribute.g.initializer)]
        room = _MOST_BYTES - model.ByteSize()
        for tensor in filter(uses_external_data, tensors):
            room -= _load_external(tensor, path.parent, room)
    except Exception as error:  # protobuf and onnx raise types of their own
        raise ModelLoadError(f"{path} cannot be read as an ONNX model: {printable(str(error))}") from error
    return model


def _load_external(tensor: "TensorProto", folder: Path, room: int) -> int:
    """Read a tensor's file and return its size. Unlike onnx, follow links, such as those in Hugging Face's cache."""
    from onnx.external_data_helper import ExternalDataInfo

    place = ExternalDataInfo(tensor)
    location = Path(place.location)
    if location.is_absolute() or ".." in location.parts or not (folder / location).is_file():
        raise ValueError(f"its weights should be in the file {place.location!r}, which is not in its folder")
    with (folder / location).open("rb") as file:
        file.seek(place.offset or 0)
        length = os.fstat(file.fileno()).st_size - file.tell() if place.length is None else place.length
        if length > room:
            raise ValueError("it holds more than the limit of 2 GB")
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def new_session(model: "ModelProto") -> "InferenceSession":
    # onnxruntime reports its use to its makers, unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _FATAL_ONLY  # Errors reach us as exceptions.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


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


def _constant(model: "ModelProto", name: str) -> np.ndarray | None:
    from onnx import numpy_helper

    tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            tensors += [attribute.t for attribute in node.attribute if attribute.name == "value"]
    return numpy_helper.to_array(tensors[0]) if tensors else None


def producers(model: "ModelProto") -> dict[str, "NodeProto"]:
    """The node that computes each value."""
    return {name: node for node in model.graph.node for name in node.output if name}


def all_nodes(model: "ModelProto") -> Iterator["NodeProto"]:
    """The nodes of the graph, and those in branches, loops and functions."""
    return _with_inner_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def random_nodes(model: "ModelProto") -> list["NodeProto"]:
    """The nodes that may draw random numbers."""

    def drops_out(node: "NodeProto") -> bool:
        if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
            return False
        training = _constant(model, node.input[2])
        return training is None or bool(training)

    return [node for node in all_nodes(model) if node.op_type in _RANDOM or drops_out(node)]


def reseed(model: "ModelProto") -> None:
    """Give each random node a fresh seed. With a stored one, every session would replay the same draws."""
    from onnx.helper import make_attribute

    for node in random_nodes(model):
        seed = secrets.randbits(24)
        pop_attribute(node, "seed")
        node.attribute.append(make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))


def pop_attribute(node: "NodeProto", name: str) -> Any:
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
