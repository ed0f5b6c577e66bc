"""Noticing gradients that give another library's attack nothing to follow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.errors import UserError
from art_vit.estimators.gradients import MissingGradientError, NonFiniteGradientError, differentiating
from art_vit.plurals import counted


class VanishingGradientWarning(UserWarning):
    """An attack met gradients of exactly zero, so its failures are no evidence of robustness."""


@contextmanager
def gradient_errors(attack: EvasionAttack, x: np.ndarray) -> Iterator[None]:
    """Turn the failure of an attack on `x` into a `GradientError`, if the model answers but gives no gradient.

    ART and torch raise plain errors for that, so the cause is found by asking the model for one gradient.
    """
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError) as error:
        if not declaration_of(attack).takes_gradients:
            raise
        estimator = attack.estimator
        answer = estimator.predict(x[:1]).argmax(1)
        try:
            with differentiating():
                gradient = estimator.loss_gradient(x[:1], np.eye(1, estimator.nb_classes, answer[0], np.float32))
        except (RuntimeError, ValueError) as cause:
            raise MissingGradientError(
                f"The model answers, but gives no gradient of its input. Wrap it in `BPDA`. The cause: {cause}"
            ) from error
        if not np.isfinite(gradient).all():
            raise NonFiniteGradientError("The gradient holds NaN or infinity.") from error
        raise


class GradientWatch:
    """Remembers the most images of one pass that were not yet fooled and had no gradient."""

    def __init__(self) -> None:
        self._most_stuck = 0

    def note(self, nb_stuck: int) -> None:
        self._most_stuck = max(self._most_stuck, nb_stuck)

    def warn(self, attack_name: str, nb_images: int) -> None:
        if self._most_stuck:
            warnings.warn(
                f"{attack_name} met a gradient of exactly zero on at least {self._most_stuck} of "
                f"{counted(nb_images, 'image')}, so its failures say nothing about robustness. If the logits are "
                "large, use `BalancedSAGA`, whose loss does not saturate. If the model rounds its input, attack it "
                "through `BPDA`, or use `Square`.",
                VanishingGradientWarning,
                stacklevel=4,
            )
