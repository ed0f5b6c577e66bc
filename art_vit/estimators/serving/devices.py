"""Freeing an exported program of the device on which it was traced, so that `.to(device)` moves all of it."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

aten = torch.ops.aten

# These draw on the device itself. Other new tensors are small, and are made on the CPU and then moved.
_DRAWS_LIKE = {
    aten.rand.default: (aten.rand_like.default, 0),
    aten.randn.default: (aten.randn_like.default, 0),
    aten.randint.default: (aten.randint_like.default, 1),
    aten.randint.low: (aten.randint_like.low_dtype, 2),
}


def follow_the_input(program: ExportedProgram) -> None:
    """Rewrite the graph so that each constant and each new tensor goes to the device of the images."""
    signature = program.graph_signature
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        inputs = [node for node in module.graph.find_nodes(op="placeholder") if _is_tensor(node)]
        if not inputs:
            continue
        anchor = inputs[-1]  # The images come last. In a subgraph, any input is on their device by then.
        last_input = module.graph.find_nodes(op="placeholder")[-1]
        for node in list(module.graph.nodes):
            if module is program.graph_module and node.name in signature.inputs_to_lifted_tensor_constants:
                _move_to(anchor, node, before=last_input.next)
            elif node.op == "call_function":
                _free(node, anchor)
        module.recompile()


def _free(node: Node, anchor: Node) -> None:
    if node.target is aten._assert_tensor_metadata.default:
        node.graph.erase_node(node)
    elif node.target is aten.to.device:
        node.target = aten.to.dtype
        node.args = (node.args[0], *node.args[2:])
    elif node.target in _DRAWS_LIKE:
        node.target, nb_bounds = _DRAWS_LIKE[node.target]  # type: ignore[index]
        node.args = (_empty(anchor, node, node.args[nb_bounds], before=node), *node.args[:nb_bounds])
        node.kwargs = {}
    elif "device" in node.kwargs and any(map(_is_tensor, node.all_input_nodes)):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
    elif "device" in node.kwargs:
        _move_to(anchor, node, before=node.next)


def _move_to(anchor: Node, node: Node, before: Node) -> None:
    users = list(node.users)
    target = _empty(anchor, node, [0], before)
    with node.graph.inserting_before(before):
        moved = node.graph.call_function(aten.type_as.default, (node, target))
    moved.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, moved)


def _empty(anchor: Node, like: Node, shape: object, before: Node) -> Node:
    """A new node for an empty tensor on the device of `anchor`, with the type of `like`."""
    with like.graph.inserting_before(before):
        empty = like.graph.call_function(aten.new_empty.default, (anchor, shape), {"dtype": like.meta["val"].dtype})  # type: ignore[arg-type]
    empty.meta = {**like.meta, "val": like.meta["val"].new_empty(0) if shape == [0] else like.meta["val"]}
    return empty


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)
