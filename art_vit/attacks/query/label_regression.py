"""A label-only attack that withstands a random defence."""

import math
import warnings
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.regression import LARGEST_SIZE, Regression, RegressionAttack
from art_vit.attacks.query.search import LabelSearch, Search, SearchProblem
from art_vit.estimators.oracle import Oracle
from art_vit.plurals import counted
from art_vit.threats.geometry import per_image

# The share of wrong answers to aim for, first and last. A label says most near one half. Above it, the attack works
# on the draws that are hardest to fool, such as the stronger member of a random ensemble.
_FIRST_SHARE = 0.4
_LAST_SHARE = 0.7
_LEAST_REACH = 0.5
# Between these reaches, the centre moves over to the image's start, if it has one.
_LEAVE_FOR_START = 2.0
_AT_START = 6.0


@register_attack("LabelRegression")
class LabelRegression(RegressionAttack):
    """Regresses wrong and right answers on large probes, around a point where about half of them are wrong.

    Probes seldom meet one given class by chance, so a targeted attack walks in from an image of that class. Pass such
    images to `generate` as `x_adv_init`. Otherwise it looks for them among the other images, and among random ones.
    The arguments are those of `RegressionAttack`.
    """

    declaration = replace(
        RegressionAttack.declaration,
        norms=(math.inf, 2.0),
        takes_mask=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: True,
    )
    _per_image_options: ClassVar[tuple[str, ...]] = ("x_adv_init",)

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        self._nb_unexplored = 0
        return super().generate(x, y, **kwargs)

    def _run(self, oracle: Oracle, problem: SearchProblem, **options: Tensor) -> Search:
        search = LabelSearch(oracle, problem)
        search.mask = options.get("mask")
        regression = _OnLabels(self, search)
        if "x_adv_init" in options:
            regression.start_from(options["x_adv_init"])
        elif self.targeted:
            regression.look_for_starts()
        search.best = regression.run(self._iterations())
        self._nb_unexplored += int((~regression.has_hit & (search.first_success < 0)).sum())
        return search

    def _warn(self) -> None:
        if self._nb_unexplored:
            warnings.warn(
                f"LabelRegression found no adversarial point at any distance for {self._nb_unexplored} of "
                f"{counted(len(self.succeeded), 'image')}, which says little about their robustness. Attack more "
                "images of several classes together, or in Python pass misclassified starts as `x_adv_init`.",
                stacklevel=4,
            )


class _OnLabels(Regression):
    """Each image has a reach, which is how many radii out its probes are centred, and a width, which scales them."""

    search: LabelSearch

    def __init__(self, attack: LabelRegression, search: LabelSearch) -> None:
        super().__init__(attack, search)
        self.has_hit = torch.zeros_like(search.done)
        self._reach, self._width, self._speed = search.clean.new_ones(3, len(search.clean))
        self._last_error = torch.zeros_like(self._reach)
        self._starts: Tensor | None = None
        self._has_start = torch.zeros_like(search.done)

    def start_from(self, starts: Tensor, found: Tensor | bool = True) -> None:
        self._starts = starts
        self._has_start |= found
        self._reach.masked_fill_(self._has_start, (_LEAVE_FOR_START + _AT_START) / 2)

    def look_for_starts(self) -> None:
        search = self.search
        n = len(self.search.clean)
        starts = search.clean.clone()
        found = torch.zeros_like(search.done)
        for attempt in range(self.budget // 10):
            ids = search.active(~found)
            if not len(ids):
                break
            points = search.clean[(ids + attempt + 1) % n] if attempt < n - 1 else search.random_images(ids, attempt)
            starts[ids] = search.on_free_pixels(ids, points - search.clean[ids]) + search.clean[ids]
            found[ids] = self._fools(ids, starts[ids])
        self.start_from(starts, found)

    def _fools(self, ids: Tensor, points: Tensor) -> Tensor:
        return self.search.is_adversarial(ids, points, within_budget=True)

    def _responses(self, ids: Tensor, changes: Tensor, progress: float) -> Tensor:
        hits = self._answers(self._fools, ids, self._centres(ids), changes, self._width[ids]).float()
        share = hits.mean(1)
        self.has_hit[ids] |= share > 0
        self._steer(ids, _FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * progress - share)
        return 2 * (hits - share[:, None])

    def _centres(self, ids: Tensor) -> Tensor:
        search = self.search
        clean = self.search.clean[ids]
        reach = self._reach[ids]
        along = torch.where(self._has_start[ids], reach.clamp_max(_LEAVE_FOR_START), reach)
        offsets = self._offsets(ids) * per_image(along, clean)
        if self._starts is not None:
            blend = per_image((reach - along) / (_AT_START - _LEAVE_FOR_START), clean)
            offsets.lerp_(search.on_free_pixels(ids, self._starts[ids] - clean), blend)
        return offsets.add_(clean)

    def _steer(self, ids: Tensor, error: Tensor) -> None:
        """Move outwards by `error`, the share of wrong answers that was missing. An overshoot halves the speed."""
        span = self.search.span
        reach = self._reach[ids]
        width = self._width[ids]
        overshot = error * self._last_error[ids] < -0.04
        self._speed[ids] = (self._speed[ids] * torch.where(overshot, 0.5, 1.2)).clamp(0.1, 1.5)
        self._last_error[ids] = error
        furthest = torch.where(self._has_start[ids], _AT_START, max(2.0, 0.3 * span / self.pixel_eps))
        moved = (reach + self._speed[ids] * error * reach.abs().clamp_min(0.5)).clamp_min(-1).minimum(furthest)
        # Where the example goes further than the centre and still gets a right answer, the probes do the damage.
        too_wide = ((moved < _LEAST_REACH) & (error < 0) & ~self.example_fools[ids]) | (moved == -1)
        too_narrow = ~self.has_hit[ids] | ((moved == furthest) & ~self._has_start[ids] & (error > 0.35))
        width = width * torch.where(too_wide, 2 ** (2 * error), torch.where(too_narrow, 1.5, width**-0.05))
        self._reach[ids] = torch.where(too_wide, moved.clamp_min(0), moved)
        self._width[ids] = width.clamp(0.05, LARGEST_SIZE * span / self.size)
