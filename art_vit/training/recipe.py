"""The settings of adversarial fine-tuning, with their checks and defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from art_vit.attacks.base import pixel_span
from art_vit.checks import check_choice, check_count, check_number
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.plurals import counted
from art_vit.threats.geometry import norm_order

# A random start tells TRADES and FARE nothing of the direction, so their attacks need more steps.
_ATTACK_STEPS = {"fast": 1, "trades": 3, "fare": 3}
_TRADES_WEIGHT = 6.0
_MOST_HELD_OUT = 256


class _UnlessAdversarial(float):
    """A default of plain fine-tuning that adversarial fine-tuning replaces. It prints as the plain number."""


DEFAULT_LEARNING_RATE = _UnlessAdversarial(1e-4)


@dataclass(frozen=True)
class Recipe:
    eps: float
    norm: float
    method: str
    attack_steps: int
    trades_weight: float | None
    held_out: int


def chosen_recipe(
    classifier: VisionClassifier,
    nb_images: int,
    has_labels: bool,
    *,
    eps: float | None,
    norm: float | str | None,
    method: str | None,
    attack_steps: int | None,
    trades_weight: float | None,
    held_out: int | None,
) -> Recipe | None:
    """The user's options with the gaps filled, or None for plain fine-tuning."""
    if eps is None:
        options = {"norm": norm, "method": method, "attack_steps": attack_steps, "trades_weight": trades_weight}
        for name, value in {**options, "held_out": held_out}.items():
            if value is not None:
                raise UserError(f"`{name}` belongs to adversarial fine-tuning. Give the radius `eps` too.")
        if not has_labels:
            raise UserError("Plain fine-tuning needs labels. Give `y`, or give `eps` to harden the model without any.")
        return None
    order = math.inf if norm is None else norm_order(norm)
    check_choice("norm", order, (math.inf, 2))
    _check_radius(classifier, eps, order)
    if method is None:
        method = "trades" if trades_weight is not None else "fast" if has_labels else "fare"
    check_choice("method", method, _ATTACK_STEPS)
    if method != "fare" and not has_labels:
        raise UserError(f"The method {method!r} needs labels. Without them, use 'fare'.")
    if method == "trades":
        trades_weight = _TRADES_WEIGHT if trades_weight is None else trades_weight
        check_number("trades_weight", trades_weight, above=True)
        trades_weight = float(trades_weight)
    elif trades_weight is not None:
        raise UserError(f"`trades_weight` belongs to the method 'trades', not to {method!r}.")
    attack_steps = _ATTACK_STEPS[method] if attack_steps is None else attack_steps
    check_count("attack_steps", attack_steps)
    held_out = min(_MOST_HELD_OUT, math.ceil(nb_images / 10)) if held_out is None else held_out
    check_count("held_out", held_out)
    if held_out >= nb_images:
        raise UserError(
            f"Holding out {held_out} of {counted(nb_images, 'image')} leaves none to train on. Lower `held_out`, or "
            "give more images."
        )
    return Recipe(float(eps), order, method, int(attack_steps), trades_weight, int(held_out))


def adversarial_learning_rate(given: float, weights: Sequence[Tensor], nb_steps: int) -> float:
    """The user's rate, or else one that falls with the model's size: 1.6e-3 for ViT-tiny, and 5e-4 for ViT-B.

    It is lower for a run of under 100 steps, which has no time to recover from large ones.
    """
    if not isinstance(given, _UnlessAdversarial):
        return given
    size = sum(weight.numel() for weight in weights)
    return 0.015 * min(1, 20_000 / size) ** 0.4 * min(1, nb_steps / 100) ** 0.5


def _check_radius(classifier: VisionClassifier, eps: float, order: float) -> None:
    check_number("eps", eps, above=True)
    if classifier.clip_values is None or not np.isfinite(classifier.clip_values).all():
        return
    span = pixel_span(classifier)
    if eps >= span * math.prod(classifier.input_shape) ** (1 / order):
        cure = f" Did you mean {eps:g}/255?" if span == 1 and order == math.inf else ""
        raise UserError(f"The pixels span {span:g}, so a radius `eps` of {eps:g} allows any image.{cure}")
