"""Gradients with respect to the images, and when a pass also needs those of the weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from art_vit.errors import UserError
from art_vit.models.recomputation import graph_of
from art_vit.models.switches import holding

_weights_left_out: ContextVar[bool] = ContextVar("art_vit_weights_left_out", default=False)


class GradientError(Exception):
    """The gradient with respect to the images cannot be used."""


class MissingGradientError(GradientError, UserError):
    """No gradient reaches the images."""


class NonFiniteGradientError(GradientError, FloatingPointError):
    """The gradient holds NaN or infinity."""


@contextmanager
def differentiating() -> Iterator[None]:
    """Record gradients, whether the caller is in `no_grad` or in `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def ordinary(x: Tensor) -> Tensor:
    """`x` in a form that may enter a graph, which a tensor made in `inference_mode` may not."""
    return x.clone() if x.is_inference() else x


def input_gradient(objective: Tensor, x: Tensor, retain_graph: bool = False) -> Tensor:
    gradient = None
    if objective.requires_grad:
        gradient = torch.autograd.grad(objective, x, retain_graph=retain_graph, allow_unused=True)[0]
    if gradient is None:
        raise MissingGradientError(
            "No gradient reaches the input: the model or a preprocessor detaches it. Wrap it in `BPDA`."
        )
    if not gradient.sum().isfinite():
        raise NonFiniteGradientError('The gradient holds NaN or infinity. In half precision, try precision="float32".')
    return gradient


def leaving_weights_out() -> AbstractContextManager[None]:
    """Inside the block, no pass in eval mode records gradients of weights."""
    return holding(_weights_left_out, True)


def wants_weight_gradients(x: Tensor) -> bool:
    """Whether a pass over `x` in eval mode serves training or poisoning, and not an attack on the images.

    An attack's `backward()` must not fill the weights' `.grad`. It is known by images that need a gradient, although
    no `nn.Parameter` went into them.
    """
    if _weights_left_out.get() or not torch.is_grad_enabled():
        return False
    if not x.requires_grad or isinstance(x, nn.Parameter):
        return not x.requires_grad
    return any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in graph_of(x))
