"""What holds wherever a model trains: frozen layers keep their statistics, and cross-entropy gets logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from art_vit.estimators.scores import AsLogits


@contextmanager
def fitting(module: nn.Module, loss: object) -> Iterator[None]:
    """Inside the block, the frozen normalisation layers of `module` run as in evaluation, and `loss` reads logits."""
    modes: list[bool] = []

    def switch_off(layer: nn.Module, _: object) -> None:
        modes.append(layer.training)
        layer.training = False

    def switch_back(layer: nn.Module, *_: object) -> None:
        layer.training = modes.pop()

    with ExitStack() as hooks:
        for layer in _frozen_norms(module, module.training):
            hooks.enter_context(layer.register_forward_pre_hook(switch_off))
            hooks.enter_context(layer.register_forward_hook(switch_back, always_call=True))
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            hooks.enter_context(loss.register_forward_pre_hook(_on_logits))
        yield


def _on_logits(loss: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    logits = AsLogits()(inputs[0])
    return logits.log_softmax(1) if isinstance(loss, nn.NLLLoss) else logits, *inputs[1:]


def _frozen_norms(module: nn.Module, model_trains: bool, is_frozen: bool = False) -> Iterator[nn.Module]:
    """The layers with running statistics whose weights are frozen, or that are in eval mode in a model that is not.

    A layer with no weights is frozen if the part around it is.
    """
    flags = [weight.requires_grad for weight in module.parameters()]
    if flags:
        is_frozen = not any(flags)
    if hasattr(module, "running_mean") and (is_frozen or (model_trains and not module.training)):
        yield module
    for child in module.children():
        yield from _frozen_norms(child, model_trains, is_frozen)
