"""Rewriting a newer graph with the operators of ONNX's operator set 17, the last that onnx2torch knows in full.

Most later changes only add types. The caller compares the result with onnxruntime, so a wrong rewrite is refused.
"""

import copy
import math
from typing import TYPE_CHECKING

import numpy as np

from art_vit.estimators.onnx.graph import constant, pop_attribute

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_OPERATOR_SET = 17


def with_older_operators(model: "ModelProto", output: str) -> "ModelProto":
    """A copy of `model` whose only output is `output`."""
    from onnx.inliner import inline_local_functions

    model = inline_local_functions(model) if model.functions else copy.deepcopy(model)
    needed = {output}
    nodes = []
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            needed.update(node.input)
            nodes.append(node)
    computing = [node for node in reversed(nodes) if not _store_as_weight(model, node)]
    nodes = [older for node in computing for older in _older(model, node)]
    for index, node in enumerate(nodes):
        node.name = f"{node.op_type}_{index}"  # onnx2torch confuses names that differ only in punctuation
    outputs = [value for value in model.graph.output if value.name == output]
    for field, values in ((model.graph.node, nodes), (model.graph.output, outputs)):
        del field[:]
        field.extend(values)
    for operator_set in model.opset_import:
        if operator_set.domain == "":
            operator_set.version = min(operator_set.version, _OPERATOR_SET)
    return model


def _store_as_weight(model: "ModelProto", node: "NodeProto") -> bool:
    """Replace a node that only hands on a constant. onnx2torch looks for a layer's weights among the stored ones."""
    from onnx import numpy_helper

    if node.op_type not in ("Constant", "Identity"):
        return False
    value = constant(model, (node.input or node.output)[0])
    if value is not None:
        model.graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
    return value is not None


def _older(model: "ModelProto", node: "NodeProto") -> list["NodeProto"]:
    from onnx.helper import make_attribute

    if node.op_type == "Gelu":
        return _gelu(node)
    if node.op_type == "Reshape":
        pop_attribute(node, "allowzero")
    elif node.op_type == "Split":
        pop_attribute(node, "num_outputs")
    elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        pop_attribute(node, "noop_with_empty_axes")
        if len(node.input) == 2 and (axes := constant(model, node.input[1])) is not None:
            del node.input[1]
            node.attribute.append(make_attribute("axes", axes.tolist()))
    return [node]


def _gelu(gelu: "NodeProto") -> list["NodeProto"]:
    from onnx import helper, numpy_helper

    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{gelu.output[0]}/{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def number(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    x = gelu.input[0]
    if pop_attribute(gelu, "approximate") == b"tanh":
        cubic = add("Add", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
        curve = add("Tanh", add("Mul", cubic, number(math.sqrt(2 / math.pi))))
    else:
        curve = add("Erf", add("Mul", x, number(math.sqrt(0.5))))
    add("Mul", add("Mul", x, number(0.5)), add("Add", curve, number(1)))
    nodes[-1].output[0] = gelu.output[0]
    return nodes
