"""Gradient checkpointing runs parts of a model again in the backward pass. They must run as they did the first time.

By then the model's flags are back as the user had them, and the defences would draw anew. A model that checkpoints
therefore gets a graph of its own, whose backward pass we start ourselves, under the conditions of its forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

Conditions = Callable[[], AbstractContextManager[object]]


def graph_of(tensor: Tensor) -> Iterator[Node]:
    """Each node through which the gradient of `tensor` flows."""
    waiting = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [source for source, _ in node.next_functions]


def unless_checkpointed(run: Callable[[], Tensor]) -> Tensor | None:
    """The result of `run`, or None if it makes a checkpoint of either kind."""
    try:
        with disable_saved_tensors_hooks("A checkpoint needs these hooks."):
            result = run()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None  # An error of the model's own comes again when the caller repeats the pass.
    return None if _has_reentrant_checkpoint(result) else result


def _has_reentrant_checkpoint(output: Tensor) -> bool:
    return any(node.name() == f"{CheckpointFunction.__name__}Backward" for node in graph_of(output))


def with_backward_under(conditions: Conditions, output: Tensor, leaves: Sequence[Tensor], x: Tensor) -> Tensor:
    """`output`, with a backward pass that runs inside `conditions()`.

    :param leaves: What `output` was computed from: a detached `x`, and then the weights that need gradients.
    """
    return _InnerGraph.apply((conditions, output, leaves), x, *leaves[1:]) if output.requires_grad else output


class _InnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: tuple[Conditions, Tensor, Sequence[Tensor]], *inputs: Tensor) -> Tensor:
        ctx.conditions, output, ctx.leaves = inner
        ctx.save_for_backward(output)  # The inner graph then lives as long as the outer one is retained.
        return output.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        with torch.enable_grad(), ctx.conditions():
            usual = _exchange_gradients(ctx.leaves, [None] * len(ctx.leaves))
            try:
                _backward(ctx.saved_tensors[0], gradient)
            finally:
                found = _exchange_gradients(ctx.leaves, usual)
        return None, *found


def _backward(output: Tensor, gradient: Tensor) -> None:
    """A reentrant checkpoint allows only `backward`, which writes to `.grad`, and only outside `autograd.grad`."""
    if not _has_reentrant_checkpoint(output):
        output.backward(gradient, retain_graph=True)
        return

    def in_this_thread() -> None:
        # A GPU's own autograd thread is the one that waits for this.
        with torch.autograd.set_multithreading_enabled(False):
            output.backward(gradient, retain_graph=True)

    with ThreadPoolExecutor(1) as outside:
        outside.submit(in_this_thread).result()


def _exchange_gradients(leaves: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    before = [leaf.grad for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = gradient
    return before
