"""Freeing an exported program of the device on which it was traced, so that `.to(device)` moves all of it."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

aten = torch.ops.aten

# Each function's counterpart that takes its device from a tensor, and the place of its own argument for the size.
_LIKE = {
    aten.empty.memory_format: (aten.empty_like.default, 0),
    aten.zeros.default: (aten.zeros_like.default, 0),
    aten.ones.default: (aten.ones_like.default, 0),
    aten.full.default: (aten.full_like.default, 0),
    aten.rand.default: (aten.rand_like.default, 0),
    aten.randn.default: (aten.randn_like.default, 0),
    aten.randint.default: (aten.randint_like.default, 1),
    aten.randint.low: (aten.randint_like.low_dtype, 2),
}


def follow_the_input(program: ExportedProgram) -> None:
    """Make the constants buffers, and rewrite the graph so that each new tensor is on the device of the images."""
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.target is not None:
            spec.kind = InputKind.BUFFER
            spec.persistent = True
            program.state_dict[spec.target] = program.constants.pop(spec.target)
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            # The images come last. In a subgraph, any input is on their device by then.
            for anchor in list(filter(_is_tensor, module.graph.find_nodes(op="placeholder")))[-1:]:
                for node in list(module.graph.nodes):
                    _free(node, anchor)
            module.recompile()


def _free(node: Node, anchor: Node) -> None:
    def new(function: Any, *args: Any, **kwargs: Any) -> Node:
        with node.graph.inserting_before(node):
            made = node.graph.call_function(function, args, kwargs)
        made.meta = dict(node.meta)
        return made

    def become(function: Any, *args: Any) -> None:
        node.target = function
        node.args = args
        node.kwargs = {}

    if node.target is aten._assert_tensor_metadata.default:
        node.graph.erase_node(node)
    elif node.target is aten.to.device:
        become(aten.to.dtype, node.args[0], *node.args[2:])
    elif "device" not in node.kwargs:
        return
    elif any(map(_is_tensor, node.all_input_nodes)):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
    elif node.target in _LIKE:
        like, place = _LIKE[node.target]
        empty = new(aten.new_empty.default, anchor, node.args[place], dtype=node.meta["val"].dtype)
        become(like, empty, *node.args[:place], *node.args[place + 1 :])
    elif node.target is aten.arange.default and node.meta["val"].dtype == torch.int64:
        ones = new(aten.new_ones.default, anchor, [node.args[0]], dtype=torch.int64)
        become(aten.sub.Tensor, new(aten.cumsum.default, ones, 0), ones)
    else:
        # Any other tensor is made on the CPU, and then moved.
        on_device = new(aten.new_empty.default, anchor, [0], dtype=node.meta["val"].dtype)
        on_device.meta["val"] = node.meta["val"].new_empty(0)
        become(aten.type_as.default, new(node.target, *node.args, **node.kwargs), on_device)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)
