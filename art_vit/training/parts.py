"""A model's head and last blocks: finding them, reading the head's input, and freezing the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.runner import weight_dtype
from art_vit.estimators.trial import any_images
from art_vit.models.backbone import known_models
from art_vit.models.twin import Mode, held_in_mode
from art_vit.plurals import counted
from art_vit.randomness import seeded


def heads(classifier: VisionClassifier) -> list[nn.Module]:
    """The last layer with an output for each class. A distilled DeiT has two."""
    layers = [layer for layer in _in_running_order(classifier) if isinstance(layer, nn.Linear | nn.Conv2d)]
    widths = (2, 1) if classifier.nb_classes == 2 else (classifier.nb_classes,)
    if not layers or len(layers[-1].weight) not in widths:
        raise UserError(
            f"The model's head was not found: its last nn.Linear or nn.Conv2d must have {classifier.nb_classes} "
            "outputs, one for each class."
        )
    return [layer for layer in layers[-2:] if layer.weight.shape == layers[-1].weight.shape]


def embedding(layers: Sequence[nn.Module], run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """What the head's `layers` take in during `run(x)`, with one row for each image."""
    taken: list[Tensor] = []
    with _hooked() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, __: taken.append(inputs[0])))
        run(x)
    return torch.cat([values.reshape(len(x), -1) for values in taken], dim=1).float()


@contextmanager
def training_only(classifier: VisionClassifier, last_blocks: int | None) -> Iterator[list[nn.Module]]:
    """Freeze all but the last blocks and what follows them, and give the frozen layers that keep running statistics.

    With no block, only the head trains. With None, nothing is frozen. The user's own flags are put back afterwards.
    """
    if last_blocks is None:
        yield []
        return
    check_count("last_blocks", last_blocks, 0)
    plain = classifier.model.plain
    part = nn.ModuleList(_from_last_blocks(classifier, last_blocks) if last_blocks else heads(classifier))
    layers = set(part.modules())
    weights = set(part.parameters())
    frozen = [weight for weight in plain.parameters() if weight.requires_grad and weight not in weights]
    try:
        for weight in frozen:
            weight.requires_grad = False
        yield [layer for layer in plain.modules() if layer not in layers and hasattr(layer, "running_mean")]
    finally:
        for weight in frozen:
            weight.requires_grad = True


@contextmanager
def using_stored_statistics(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Run batch normalisation `layers` as in evaluation, even within a pass in training mode."""
    modes: list[bool] = []

    def switch_off(layer: nn.Module, _: object) -> None:
        modes.append(layer.training)
        layer.training = False

    def switch_back(layer: nn.Module, *_: object) -> None:
        layer.training = modes.pop()

    with _hooked() if layers else ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(switch_off))
            hooks.enter_context(layer.register_forward_hook(switch_back))
        yield


def _from_last_blocks(classifier: VisionClassifier, count: int) -> list[nn.Module]:
    blocks = {
        layer
        for model, family in known_models(classifier.model.plain)
        for path, layer in model.named_modules()
        for pattern in family.blocks.split()
        if path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)
    }
    if not blocks:
        raise UserError(
            "The model's blocks are not known. Train only the head, with `last_blocks=0`, or name the blocks with "
            "`art_vit.models.register_family`."
        )
    order = _in_running_order(classifier)
    starts = [position for position, layer in enumerate(order) if layer in blocks]
    if count > len(starts):
        raise UserError(f"`last_blocks` is {count}, but the model has {counted(len(starts), 'block')}.")
    return order[starts[-count] :]


def _in_running_order(classifier: VisionClassifier) -> list[nn.Module]:
    """The modules in the order of their first calls, which need not be the order of their definitions."""
    plain = classifier.model.plain
    modules = list(plain.modules())
    called = {}
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise UserError("The layers of a TorchScript model cannot be followed. Pass the module that it was made from.")

    def note(module: nn.Module, _: object) -> None:
        called[module] = True

    with _hooked() as hooks, torch.no_grad(), held_in_mode(modules, Mode()), seeded(0, "try out"):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note))
        plain(classifier._prepared(any_images(classifier, 1)).to(weight_dtype(plain)))
    return list(called)


@contextmanager
def _hooked() -> Iterator[ExitStack]:
    """A stack for hooks' handles. A compiled graph would not call them."""
    with torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
        yield hooks
