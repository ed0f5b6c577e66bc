"""The Fast Minimum-Norm attack (Pintor et al. 2021), from Foolbox: https://arxiv.org/abs/2102.12827"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.base import pixel_span
from art_vit.attacks.declaration import Cost, Declaration, register_attack
from art_vit.attacks.gradient.batches import BatchedAttack, Perturb, Tick
from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.gradient.gaps import SAFE_DEVIATIONS
from art_vit.attacks.settings import Count, Positive, with_settings
from art_vit.checks import import_extra
from art_vit.estimators.inputs import clip_bounds
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import ROUNDING, margins
from art_vit.threats.geometry import norm_order, per_image, project

# FMN grows the radius by the estimated distance to the boundary, and can creep towards it for ever without crossing.
# So it aims past the boundary, by this share of the clean image's margin.
_OVERSHOOT = 0.1
_NOISE_DRAWS = 8
# The L2 length of the first step for pixels in 0…1, by norm.
_FIRST_STEP = {math.inf: 3.0, 2.0: 1.0}


@dataclass
class _TwoClassModel:
    """The estimator as Foolbox sees it: class 0 wins until the goal is reached, and has the margin's gradient.

    So one search serves targets, rejections, masks and averaged draws, and no gradient of a weight is computed.
    """

    model: AttackedModel
    margin: Callable[[Tensor], Tensor]
    noise: Tensor | float
    low: Tensor
    high: Tensor
    tick: Tick
    _overshoot: Tensor | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    def __call__(self, points: Any) -> Any:
        x = points.raw
        logits, gradient = self.model.gradient(x, self.margin)
        # Neither another batch's rounding nor one lucky draw of a random model may decide.
        rounding = ROUNDING * logits.nan_to_num(neginf=0).abs().amax(1).clamp_min(1e-20)
        margin = self.margin(logits) + rounding + SAFE_DEVIATIONS * self.noise
        if self._overshoot is None:
            self._overshoot = _OVERSHOOT * margin.abs()
        margin = torch.where(margin >= 0, margin + self._overshoot, margin)
        # A pixel at the end of its range would take a share of each step, and bring nothing.
        gradient.masked_fill_(torch.where(gradient > 0, x <= self.low, x >= self.high), 0)
        margin = margin + ((x - x.detach()) * gradient).flatten(1).sum(1)
        self.tick()
        return type(points)(torch.stack([margin, torch.zeros_like(margin)], dim=1))


@register_attack("FMN")
@with_settings
class FMN(BatchedAttack):
    """Looks for the closest example, with no radius. An image for which it finds none is returned as it is.

    On a random model it looks for the closest example that works on most draws. It needs the `fmn` extra.

    :param step_size: The L2 length of the first step, in the units of the images. The last is a hundredth of it. By
        default it is 3 in L∞ and 1 in L2, times the width of the pixel range.
    :param nb_draws: Average this many gradients of a random model.
    """

    declaration = Declaration(
        ("gradients",),
        norms=(math.inf, 2.0),
        has_radius=False,
        cost=lambda attack: Cost(gradients=attack.max_iter),
        takes_mask=True,
        passes_rejections=True,
        draws=lambda attack: attack.nb_draws,
    )

    norm: float | str = np.inf
    max_iter: Count = 100
    step_size: Positive | None = None
    nb_draws: Count = 1

    def _perturb_function(self, tick: Tick) -> Perturb:
        low, high = clip_bounds(self.estimator, self.estimator.device)
        search = self._search(low, high)
        model = AttackedModel(self.estimator, None, self.nb_draws)
        reject_class = getattr(self.estimator, "reject_class", None)

        @full_precision()
        def perturb(clean: Tensor, goals: Tensor, movable: Tensor | None) -> Tensor:
            model.free = movable
            margin = partial(margins, labels=goals, targeted=self.targeted, reject_class=reject_class)
            # The standard deviation of each image's margin, from draw to draw.
            noise = torch.stack([*map(margin, model.draws(clean, _NOISE_DRAWS))]).std(0) if model.is_random else 0.0
            two_classes = _TwoClassModel(model, margin, noise, low, high, tick)
            return search.run(two_classes, clean, torch.zeros_like(goals)).clamp(low, high)

        return perturb

    def _search(self, low: Tensor, high: Tensor) -> Any:
        attacks = import_extra("foolbox.attacks", "fmn")
        order = norm_order(self.norm)
        step = self.step_size or _FIRST_STEP[order] * pixel_span(self.estimator)
        kind = attacks.LInfFMNAttack if order == math.inf else attacks.L2FMNAttack
        search = kind(steps=self.max_iter, max_stepsize=float(step))

        # Foolbox's own projection does nothing in L2, and knows no range for each channel.
        def projected(x: Any, x0: Any, epsilon: Any) -> Any:
            radius: Any = per_image(epsilon.raw, x.raw) if order == math.inf else epsilon.raw
            return type(x)(project(x.raw, x0.raw, radius, order).clamp(low, high))

        search.project = projected
        return search

    def _check_params(self) -> None:
        super()._check_params()
        import_extra("foolbox.attacks", "fmn")
