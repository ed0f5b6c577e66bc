"""The Fast Minimum-Norm attack (Pintor et al. 2021), from Foolbox: https://arxiv.org/abs/2102.12827"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import (
    check_limits,
    check_norm,
    checked_mask,
    given_or_predicted_labels,
    pixel_span,
    refuse_unknown,
)
from art_vit.attacks.declaration import Cost, Declaration, register_attack
from art_vit.attacks.gradient.batches import Tick, in_batches
from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.checks import check_choice, check_count, check_number, import_extra
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import checked_images, clip_bounds
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import margins
from art_vit.estimators.views import as_tensor_classifier
from art_vit.threats.geometry import lengths, norm_order, per_image

# An example must pass the boundary by this share of its largest logit, so that another batch's rounding keeps it there.
_ROUNDING = 1e-4
# FMN grows the radius by the estimated distance to the boundary, and can creep towards it for ever without crossing.
# So it aims past the boundary, by this share of the clean image's margin.
_OVERSHOOT = 0.1
# On a random model it must pass by this many standard deviations of the margin, or one lucky draw would end the search.
_DEVIATIONS = 3.0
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
    tick: Callable[[], object]
    _overshoot: Tensor | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    def __call__(self, points: Any) -> Any:
        x = points.raw
        logits, gradient = self.model.gradient(x, self.margin)
        rounding = _ROUNDING * logits.nan_to_num(neginf=0).abs().amax(1).clamp_min(1e-20)
        margin = self.margin(logits) + rounding + _DEVIATIONS * self.noise
        if self._overshoot is None:
            self._overshoot = _OVERSHOOT * margin.abs()
        margin = torch.where(margin >= 0, margin + self._overshoot, margin)
        # A pixel at the end of its range would take a share of each step, and bring nothing.
        gradient.masked_fill_(torch.where(gradient > 0, x <= self.low, x >= self.high), 0)
        margin = margin + ((x - x.detach()) * gradient).flatten(1).sum(1)
        self.tick()
        return type(points)(torch.stack([margin, torch.zeros_like(margin)], dim=1))


@torch.no_grad()
def _noise(model: AttackedModel, margin: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The standard deviation of each image's margin, from draw to draw."""
    return torch.stack([margin(model.logits(x)) for _ in range(_NOISE_DRAWS)]).std(0)


@register_attack("FMN")
class FMN(EvasionAttack):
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
    attack_params = ["norm", "max_iter", "step_size", "nb_draws", "targeted", "batch_size", "verbose"]
    _estimator_requirements = (PyTorchClassifier,)

    def __init__(
        self,
        estimator: PyTorchClassifier,
        *,
        norm: float | str = np.inf,
        max_iter: int = 100,
        step_size: float | None = None,
        nb_draws: int = 1,
        targeted: bool = False,
        batch_size: int = 32,
        verbose: bool = True,
    ) -> None:
        super().__init__(estimator=estimator)
        self.norm = norm
        self.max_iter = max_iter
        self.step_size = step_size
        self.nb_draws = nb_draws
        self.targeted = targeted
        self.batch_size = batch_size
        self.verbose = verbose
        self._check_params()

    @differentiating()
    def generate(
        self, x: np.ndarray, y: np.ndarray | None = None, *, mask: np.ndarray | None = None, **kwargs: Any
    ) -> np.ndarray:
        refuse_unknown(self, kwargs)
        x = checked_images(self.estimator, x)
        free = None if mask is None else checked_mask(mask, x)
        labels = given_or_predicted_labels(self, x, y)
        device = self.estimator.device
        low, high = clip_bounds(self.estimator, device)
        search = self._search(low, high)
        model = AttackedModel(self.estimator, None, self.nb_draws)

        def perturb(clean: Tensor, goals: Tensor, movable: Tensor | None, tick: Tick) -> Tensor:
            model.free = movable
            margin = self._margin(goals)
            noise = _noise(model, margin, clean) if model.is_random else 0.0
            two_classes = _TwoClassModel(model, margin, noise, low, high, tick)
            return search.run(two_classes, clean, torch.zeros_like(goals)).clamp(low, high)

        with full_precision():
            return in_batches(
                self, perturb, x, labels, free, device=device, size=self.batch_size, nb_ticks=self.max_iter
            )

    def _margin(self, goals: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda logits: margins(logits, goals, self.targeted, getattr(self.estimator, "reject_class", None))

    def _search(self, low: Tensor, high: Tensor) -> Any:
        attacks = import_extra("foolbox.attacks", "fmn")
        order = norm_order(self.norm)
        step = self.step_size or _FIRST_STEP[order] * pixel_span(self.estimator)
        kind = attacks.LInfFMNAttack if order == math.inf else attacks.L2FMNAttack
        search = kind(steps=self.max_iter, max_stepsize=float(step))

        # Foolbox's own projection does nothing in L2, and knows no range for each channel.
        def project(x: Any, x0: Any, epsilon: Any) -> Any:
            change = x.raw - x0.raw
            radius = per_image(epsilon.raw, x.raw)
            if order == math.inf:
                change = change.clamp(-radius, radius)
            else:
                change = change * (radius / per_image(lengths(change), change).clamp_min(1e-30)).clamp_max(1)
            return type(x)((x0.raw + change).clamp(low, high))

        search.project = project
        return search

    def _check_params(self) -> None:
        check_norm("FMN", self.norm, self.declaration.norms)
        check_limits({name: getattr(self, name) for name in self.attack_params})
        if self.step_size is not None:
            check_number("step_size", self.step_size, above=True)
        for name in ("max_iter", "nb_draws", "batch_size"):
            check_count(name, getattr(self, name))
        for name in ("targeted", "verbose"):
            check_choice(name, getattr(self, name), (False, True))
        as_tensor_classifier(self.estimator)
        import_extra("foolbox.attacks", "fmn")
