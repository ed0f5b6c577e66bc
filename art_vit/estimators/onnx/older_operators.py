"""Rewriting a graph into the part of ONNX that onnx2torch converts: float32, and operator sets 13 to 17.

Most later changes only add types. The caller compares the result with onnxruntime, so a wrong rewrite is refused.
"""

import graphlib
from typing import TYPE_CHECKING, Any

import numpy as np

from art_vit.estimators.onnx.graph import new_session, pop_attribute, producers

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_OLDEST_SET = 13
_NEWEST_SET = 17
_FORMAT_VERSION = 8  # goes with operator set 17, and lets weights be no inputs
# Newer operators that ONNX itself defines by older ones.
_DEFINED_BY_OTHERS = ("Attention", "Gelu", "GroupNormalization", "Mish", "RMSNormalization", "RotaryEmbedding", "Swish")

Values = dict[str, np.ndarray]


def with_older_operators(model: "ModelProto", output: str, feed: Values) -> tuple["ModelProto", bool]:
    """Return a copy of `model` whose only output is `output`, and whether the original computes in float16.

    :param feed: An input on which to run the graph once.
    """
    from onnx import helper, numpy_helper

    model = _expanded(model, output, feed)
    values = _all_values(model, feed)
    # onnx2torch looks for a layer's weights among the stored ones, so whatever is constant is stored.
    constants = {tensor.name for tensor in model.graph.initializer}
    nodes: list[NodeProto] = []
    for node in model.graph.node:
        if constants.issuperset(filter(None, node.input)) and not any(each.HasField("g") for each in node.attribute):
            constants.update(filter(None, node.output))
        else:
            _rewrite(node, values, constants)
            node.name = f"{node.op_type}_{len(nodes)}"  # onnx2torch confuses names that differ only in punctuation
            nodes.append(node)

    has_float16 = any(values[node.output[0]].dtype == np.float16 for node in nodes)
    # In float16, small gradients would round to 0.
    values = {name: each.astype(np.float32) if each.dtype == np.float16 else each for name, each in values.items()}
    # onnx2torch reads the sizes of some layers from these, and ONNX cannot infer them all.
    described = {
        name: helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in values.items()
    }
    used = dict.fromkeys(name for node in nodes for name in node.input if name)
    graph = helper.make_graph(
        nodes,
        "converted",
        inputs=[described[name] for name in feed],
        outputs=[described[output]],
        initializer=[numpy_helper.from_array(values[name], name) for name in used if name in constants],
        value_info=[described[name] for name in used if name not in constants and name not in feed],
    )
    older = helper.make_model(graph, opset_imports=model.opset_import)
    for operator_set in older.opset_import:
        if operator_set.domain == "":
            operator_set.version = min(operator_set.version, _NEWEST_SET)
    return older, has_float16


def _expanded(original: "ModelProto", output: str, feed: Values) -> "ModelProto":
    """The nodes that `output` needs, in order, with the oldest and the newest operators replaced by onnx itself."""
    from onnx import ModelProto, inliner, shape_inference, version_converter

    model = ModelProto()
    model.CopyFrom(original)
    model.ir_version = max(model.ir_version, _FORMAT_VERSION)
    producer = producers(original)
    sources: dict[str, list[str]] = {}
    pending = [output]
    while pending:
        node = producer[pending.pop()]
        if node.output[0] not in sources:
            sources[node.output[0]] = [producer[name].output[0] for name in node.input if name in producer]
            pending += sources[node.output[0]]
    kept: dict[str, list[Any]] = {
        "node": [producer[name] for name in graphlib.TopologicalSorter(sources).static_order()],
        "input": [value for value in original.graph.input if value.name in feed],
        "output": [value for value in original.graph.output if value.name == output],
    }
    for field, items in kept.items():
        model.graph.ClearField(field)  # type: ignore[arg-type]
        getattr(model.graph, field).extend(items)
    if any(each.domain == "" and each.version < _OLDEST_SET for each in model.opset_import):
        return version_converter.convert_version(model, _OLDEST_SET)
    if newer := [("", node.op_type) for node in model.graph.node if node.op_type in _DEFINED_BY_OTHERS]:
        typed = shape_inference.infer_shapes(model)
        return inliner.inline_selected_functions(typed, newer, inline_schema_functions=True)
    return model


def _all_values(model: "ModelProto", feed: Values) -> Values:
    """Run the graph, and return every tensor in it."""
    from onnx import numpy_helper

    names = list(producers(model))
    model.graph.ClearField("output")
    for name in names:
        model.graph.output.add(name=name)
    computed = dict(zip(names, new_session(model).run(names, feed), strict=True))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feed | computed


def _rewrite(node: "NodeProto", values: Values, constants: set[str]) -> None:
    from onnx import TensorProto, helper, numpy_helper

    attributes: dict[str, Any] = {}
    result = values[node.output[0]]
    if node.op_type in ("Cast", "CastLike"):
        node.op_type = "Cast"
        node.ClearField("attribute")
        del node.input[1:]
        is_half = result.dtype == np.float16
        attributes["to"] = TensorProto.FLOAT if is_half else helper.np_dtype_to_tensor_dtype(result.dtype)
    elif node.op_type == "ConstantOfShape" and result.dtype == np.float16:
        value = numpy_helper.to_array(pop_attribute(node, "value"))
        attributes["value"] = numpy_helper.from_array(value.astype(np.float32))
    elif node.op_type == "Reshape":
        pop_attribute(node, "allowzero")
    elif node.op_type == "Split":
        pop_attribute(node, "num_outputs")
    elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        pop_attribute(node, "noop_with_empty_axes")
        if len(node.input) == 2 and node.input[1] in constants:
            attributes["axes"] = values[node.input.pop()].tolist()
    elif node.op_type in ("Conv", "MaxPool", "AveragePool"):
        mode = pop_attribute(node, "auto_pad")
        if mode in (b"SAME_UPPER", b"SAME_LOWER"):
            pop_attribute(node, "pads")
            pads = _same_padding(node, values, more_at_end=mode == b"SAME_UPPER")
        else:
            pads = pop_attribute(node, "pads") or []
        start = pads[: len(pads) // 2]
        if node.op_type == "AveragePool" and pads != [*start, *start]:
            # torch pads both sides alike, but it can let the last window overhang.
            pop_attribute(node, "ceil_mode")
            attributes["ceil_mode"] = 1
            pads = [*start, *start]
        if pads:
            attributes["pads"] = pads
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())


def _same_padding(node: "NodeProto", values: Values, more_at_end: bool) -> list[int]:
    """The `pads` that `auto_pad` stands for: https://onnx.ai/onnx/operators/onnx__Conv.html"""
    sizes = {attribute.name: np.array(attribute.ints) for attribute in node.attribute}
    kernel = sizes["kernel_shape"] if "kernel_shape" in sizes else np.array(values[node.input[1]].shape[2:])
    reach = (kernel - 1) * sizes.get("dilations", 1) + 1
    steps = np.array(values[node.output[0]].shape[2:]) - 1
    total = np.maximum(0, steps * sizes.get("strides", 1) + reach - values[node.input[0]].shape[2:])
    start = total // 2 if more_at_end else total - total // 2
    return [*start.tolist(), *(total - start).tolist()]
