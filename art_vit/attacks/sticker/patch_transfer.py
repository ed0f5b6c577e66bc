"""Stickers that are made on other models. They withstand shifts and noise, as in Brown et al. 2017.

https://arxiv.org/abs/1712.09665
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.base import pixel_span
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.gradient.gaps import Gaps, Pairs, Quorum, Reading
from art_vit.attacks.settings import CountOrZero, Share, with_settings
from art_vit.attacks.sticker.patch_fool import PatchFool
from art_vit.attacks.sticker.sticker_gaps import StickerGaps

# In logits. A sticker that fools its models by this much is finished.
_FAR = 10.0


class _FarGaps(StickerGaps):
    """The boundary is of no account here, since the target's lies elsewhere."""

    _member_gaps = Gaps._member_gaps

    def confirm(self, pairs: Pairs, points: Tensor) -> Tensor:
        return torch.ones_like(pairs.images, dtype=torch.bool)

    def _reading(self, pairs: Pairs, logits: list[Tensor]) -> Reading:
        gaps = [self._gap(*each, self._goal(pairs)).amax(0) for each in zip(self._members, logits, strict=True)]
        return super()._reading(pairs, logits)._replace(has_crossed=torch.stack(gaps).amax(0) < -_FAR)


class _Disturbed(AttackedModel):
    """A model that sees each batch shifted at random, and under noise."""

    def __init__(self, estimator: Any, attack: "PatchTransfer", generator: torch.Generator) -> None:
        super().__init__(estimator, None, attack.nb_draws)
        self.is_random = True
        self.nb_draws = attack.nb_draws
        self._generator = generator
        self._reach = max(1, round(attack.shift * attack.sticker)) if attack.shift else 0
        self._noise = attack.noise * pixel_span(estimator)
        self._axes = (2, 3) if estimator.channels_first else (1, 2)

    def logits(self, x: Tensor) -> Tensor:
        shifts = torch.randint(-self._reach, self._reach + 1, (2,), generator=self._generator).tolist()
        for axis, shift in zip(self._axes, shifts, strict=True):
            x = x.index_select(axis, (torch.arange(x.shape[axis], device=x.device) + shift).clamp(0, x.shape[axis] - 1))
        # All images get the same noise, which is far cheaper to draw.
        return super().logits(x + self._noise * torch.randn(x.shape[1:], generator=self._generator).to(x.device))


@register_attack("PatchTransfer")
@with_settings
class PatchTransfer(PatchFool):
    """`PatchFool` on surrogates, for a target that it never asks. It fools all of them, and goes far past the boundary.

    :param estimator: A surrogate, a list of them, or an `Ensemble`, whose members count as a list. For a target of
        another size, pass `Ensemble(surrogates, input_shape=target.input_shape)`.
    :param shift: The surrogates see the image shifted by up to this share of the sticker's side, and at least a pixel.
        Set it to 0 where they have the target's own weights.
    :param noise: The standard deviation of the noise that they see, as a share of the pixel range.
    """

    declaration = replace(PatchFool.declaration, needs=("surrogate",))
    _gaps = _FarGaps

    shift: Share = 0.1
    noise: Share = 0.05
    nb_rounds: CountOrZero = 1
    nb_draws: int = 2

    def _member(self, estimator: Any) -> AttackedModel:
        return _Disturbed(estimator, self, self._generator) if self.shift or self.noise else super()._member(estimator)

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        best = self._search(members, clean, labels, None, Quorum(len(members), self.targeted)).best
        tick()
        return best
