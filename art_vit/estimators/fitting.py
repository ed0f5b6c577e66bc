"""Keeping the running statistics of frozen layers while the rest of a model trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from art_vit.models.switches import without_compiling


@contextmanager
def fitting(module: nn.Module) -> Iterator[None]:
    """Inside the block, the frozen normalisation layers of `module` run as in evaluation."""
    layers = list(_frozen_norms(module, module.training))
    modes: list[bool] = []

    def switch_off(layer: nn.Module, _: object) -> None:
        modes.append(layer.training)
        layer.training = False

    def switch_back(layer: nn.Module, *_: object) -> None:
        layer.training = modes.pop()

    with hooked() if layers else ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(switch_off))
            hooks.enter_context(layer.register_forward_hook(switch_back, always_call=True))
        yield


@contextmanager
def hooked() -> Iterator[ExitStack]:
    """A stack for the handles of hooks. Nothing runs compiled meanwhile, since a graph would not call them."""
    with without_compiling(), ExitStack() as hooks:
        yield hooks


def _frozen_norms(module: nn.Module, parent_trains: bool, is_frozen: bool = False) -> Iterator[nn.Module]:
    """The layers with running statistics whose weights are frozen, or that were singled out for eval mode.

    A layer with no weights is frozen if the part around it is.
    """
    flags = [weight.requires_grad for weight in module.parameters()]
    if flags:
        is_frozen = not any(flags)
    if hasattr(module, "running_mean") and (is_frozen or (parent_trains and not module.training)):
        yield module
    for child in module.children():
        yield from _frozen_norms(child, module.training, is_frozen)
