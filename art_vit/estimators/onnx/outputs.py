"""Which output of an ONNX graph holds the scores, and what they mean."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from art_vit.estimators.onnx.graph import producers, tensor_specs
from art_vit.estimators.signature import TensorSpec, chosen_output

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# These occur in the names of all forms of a layer with weights, such as QLinearConv and MatMulInteger.
_LAYERS = ("Conv", "Gemm", "MatMul", "Einsum", "LinearClassifier", "LinearRegressor")
_SQUASHING = ("Sigmoid", "Softmax", "Exp")
_LOGISTIC_ATTRIBUTES = (b"Sigmoid", b"LOGISTIC")
_LARGEST = ("ReduceMax", "TopK")


def unwrap_outputs(model: "ModelProto") -> dict[str, list[str]]:
    """Turn the outputs that wrap scores, in a map or in 8-bit levels, into floats. Return the labels of each map."""
    from onnx import TensorProto, helper

    labels = {}
    producer = producers(model)
    for output in model.graph.output:
        node = producer.get(output.name)
        if node is not None and node.op_type == "ZipMap":
            (listed,) = node.attribute
            names = [name.decode(errors="replace") for name in listed.strings] or list(map(str, listed.ints))
            if listed.strings or listed.ints != list(range(len(names))):
                labels[output.name] = names
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, [None, len(names)]))
        elif node is not None and node.op_type == "QuantizeLinear" and not _is_read(model, output.name):
            node.output[0] = f"{output.name}/levels"
            dequantise = helper.make_node("DequantizeLinear", [node.output[0], *node.input[1:]], [output.name])
            dequantise.attribute.extend(each for each in node.attribute if each.name == "axis")
            model.graph.node.append(dequantise)
            output.type.tensor_type.elem_type = TensorProto.FLOAT
        else:
            continue
        for value in [value for value in model.graph.value_info if value.name == output.name]:
            model.graph.value_info.remove(value)
    return labels


def score_output(model: "ModelProto", name: str | None, nb_classes: int | None) -> TensorSpec:
    """The named output, or else the scores among those that are neither features nor another's largest score."""
    outputs = tensor_specs(model.graph.output)
    if name is not None or len(outputs) == 1:
        return chosen_output(outputs, name, nb_classes)
    producer = producers(model)
    features = set()
    confidences = set()
    for spec in outputs:
        head = list(_upstream(producer, spec.name, through_layers=False))
        for layer in filter(_is_layer, head):
            features.update(_values_before(producer, layer))
        if any(node.op_type in _LARGEST for node in head) and not spec.holds_labels:
            confidences.add(spec.name)
    rest = [spec for spec in outputs if spec.name not in features]
    scores = [spec for spec in rest if spec.name not in confidences]
    return chosen_output(scores if any(not spec.holds_labels for spec in scores) else rest, None, nb_classes)


def ends_squashed(model: "ModelProto", output: str) -> bool:
    """Whether a sigmoid or the like comes after the last layer with weights."""
    return any(
        any(attribute.s in _LOGISTIC_ATTRIBUTES for attribute in node.attribute)
        or (node.op_type.endswith(_SQUASHING) and not node.op_type.startswith("Reduce"))
        for node in _upstream(producers(model), output, through_layers=False)
    )


def _is_layer(node: "NodeProto") -> bool:
    return any(kind in node.op_type for kind in _LAYERS)


def _is_read(model: "ModelProto", name: str) -> bool:
    return any(name in node.input for node in model.graph.node)


def _values_before(producer: dict[str, "NodeProto"], layer: "NodeProto") -> set[str]:
    return {name for node in _upstream(producer, layer.output[0], through_layers=True) for name in node.input}


def _upstream(producer: dict[str, "NodeProto"], name: str, through_layers: bool) -> Iterator["NodeProto"]:
    """The nodes from which the values of `name` come: all, or back to the last layers with weights."""
    seen = set()
    pending = [name]
    while pending:
        name = pending.pop()
        if name in producer and name not in seen:
            seen.add(name)
            node = producer[name]
            yield node
            if node.op_type != "Shape" and (through_layers or not _is_layer(node)):
                pending += node.input
