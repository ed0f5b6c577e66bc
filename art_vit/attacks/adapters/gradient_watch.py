"""Noticing gradients that give another library's attack nothing to follow."""

import warnings

from art_vit.plurals import counted


class VanishingGradientWarning(UserWarning):
    """An attack met gradients of exactly zero, so its failures are no evidence of robustness."""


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
