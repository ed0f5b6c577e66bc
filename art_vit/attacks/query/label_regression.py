"""A label-only attack that withstands a random defence."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.regression import LARGEST_SIZE, Regression, RegressionAttack
from art_vit.attacks.query.search import LabelSearch
from art_vit.threats.geometry import per_image

# The share of wrong answers to aim for, first and last. A label says most near one half. Above it, the attack works
# on the draws that are hardest to fool, such as the stronger member of a random ensemble.
_FIRST_SHARE = 0.4
_LAST_SHARE = 0.7
_LEAST_REACH = 0.5
# Between these reaches, the centre moves over to the image's start, if it has one.
_LEAVE_FOR_START = 2.0
_AT_START = 6.0
# The limits of the centre: in radii behind the image, and as a share of the pixel range in front of it.
_FURTHEST_BACK = -1
_FURTHEST_CHANGE = 0.3
# Errors in the share of wrong answers. A clear one on each side in turn is an overshoot, which slows the centre down.
_CLEAR_ERROR = 0.2
_LARGE_ERROR = 0.35
_SLOW_DOWN = 0.5
_SPEED_UP = 1.2
_SPEEDS = (0.1, 1.5)
# A round's factors on the probes' width. `_NARROW` is for an error of 1, and `_RELAX` draws the width back to 1.
_WIDEN = 1.5
_NARROW = 4.0
_RELAX = 0.05
_LEAST_WIDTH = 0.05
# The share of the budget that a targeted attack may spend on random starts.
_START_SHARE = 0.1
# By then the probes are as wide as they get. An image that none has fooled starts from another image.
_MOST_ROUNDS_WITHOUT_START = 5


@register_attack("LabelRegression")
class LabelRegression(RegressionAttack):
    """Regresses wrong and right answers on large probes, around a point where about half of them are wrong.

    Probes seldom meet one given class by chance, so a targeted attack walks in from an image of that class. Pass such
    images to `generate` as `x_adv_init`. Otherwise it looks for them among the other images, and among random ones
    on at most a tenth of the queries. An untargeted attack looks among the other images after five rounds with no
    wrong answer. The arguments are those of `RegressionAttack`.
    """

    declaration = replace(
        RegressionAttack.declaration,
        norms=(math.inf, 2.0),
        takes_mask=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: True,
        revision=1,
    )
    _takes_starts = True

    def _search(self, search: LabelSearch) -> Tensor:
        regression = _OnLabels(self, search)
        if search.start is not None:
            regression.start_from(search.everyone, search.start)
        elif self.targeted:
            regression.look_for_starts()
        examples = regression.run(self._iterations())
        search.found_no_start = ~regression.has_hit & (search.first_success < 0)
        return examples


class _OnLabels(Regression):
    """Each image has a reach, which is how many radii out its probes are centred, and a width, which scales them."""

    search: LabelSearch

    def __init__(self, attack: LabelRegression, search: LabelSearch) -> None:
        super().__init__(attack, search)
        self.has_hit = torch.zeros_like(search.done)
        self._reach = torch.ones_like(search.distance)
        self._width = torch.ones_like(search.distance)
        self._speed = torch.ones_like(search.distance)
        self._last_error = torch.zeros_like(self._reach)
        self._starts: Tensor | None = None
        self._has_start = torch.zeros_like(search.done)
        # A budget has about as many rounds as each has probes.
        self._rounds_without_start = min(_MOST_ROUNDS_WITHOUT_START, math.isqrt(self.budget) // 2)

    def start_from(self, ids: Tensor, starts: Tensor) -> None:
        """Have these images walk in from points that meet the goal."""
        if self._starts is None:
            self._starts = self.search.clean.clone()
        self._starts[ids] = starts
        self._has_start.index_fill_(0, ids, True)
        self._reach.index_fill_(0, ids, (_LEAVE_FOR_START + _AT_START) / 2)
        self._width.index_fill_(0, ids, 1)

    def look_for_starts(self) -> None:
        """Try the other images, and then random ones."""
        search = self.search
        self._try_starts(*search.starts_among_others(~self._has_start))
        for attempt in range(int(_START_SHARE * self.budget)):
            ids = search.active(~self._has_start)
            if not len(ids):
                break
            change = search.on_free_pixels(ids, search.random_images(ids, attempt) - search.clean[ids])
            self._try_starts(ids, search.clean[ids] + change)

    def _try_starts(self, ids: Tensor, points: Tensor) -> None:
        rows = self.search.fools(ids, points).nonzero()[:, 0]
        if len(rows):
            self.has_hit.index_fill_(0, ids[rows], True)
            self.start_from(ids[rows], points[rows])

    def _before_round(self, index: int) -> None:
        if index == self._rounds_without_start:
            self._try_starts(*self.search.starts_among_others(~self.has_hit & ~self._has_start))

    def _responses(self, ids: Tensor, changes: Tensor, progress: float) -> Tensor:
        centres = self._centres(ids)
        hits = self._answers(self.search.fools, ids, centres, changes, self._width[ids]).float()
        share = hits.mean(1)
        self.has_hit[ids] |= share > 0
        self._steer(ids, _FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * progress - share)
        return 2 * (hits - share[:, None])

    def _centres(self, ids: Tensor) -> Tensor:
        search = self.search
        clean = search.clean[ids]
        reach = self._reach[ids]
        along = torch.where(self._has_start[ids], reach.clamp_max(_LEAVE_FOR_START), reach)
        offsets = self._offsets(ids) * per_image(along, clean)
        if self._starts is not None:
            blend = per_image((reach - along) / (_AT_START - _LEAVE_FOR_START), clean)
            offsets.lerp_(search.on_free_pixels(ids, self._starts[ids] - clean), blend)
        return offsets.add_(clean)

    def _steer(self, ids: Tensor, error: Tensor) -> None:
        """Move outwards by `error`, the share of wrong answers that was missing, and widen or narrow the probes."""
        span = self.search.span
        reach = self._reach[ids]
        width = self._width[ids]
        overshot = error * self._last_error[ids] < -(_CLEAR_ERROR**2)
        self._speed[ids] = (self._speed[ids] * torch.where(overshot, _SLOW_DOWN, _SPEED_UP)).clamp(*_SPEEDS)
        self._last_error[ids] = error
        without_start = max(_LEAVE_FOR_START, _FURTHEST_CHANGE * span / self.search.pixel_eps)
        furthest = torch.where(self._has_start[ids], _AT_START, without_start)
        move = self._speed[ids] * error * reach.abs().clamp_min(_LEAST_REACH)
        moved = (reach + move).clamp_min(_FURTHEST_BACK).minimum(furthest)
        # Where the example goes further than the centre and still gets a right answer, the probes do the damage.
        too_wide = ((moved < _LEAST_REACH) & (error < 0) & ~self.example_fools[ids]) | (moved == _FURTHEST_BACK)
        too_narrow = ~self.has_hit[ids] | ((moved == furthest) & ~self._has_start[ids] & (error > _LARGE_ERROR))
        widening = torch.where(too_narrow, _WIDEN, width**-_RELAX)
        width = width * torch.where(too_wide, _NARROW**error, widening)
        self._reach[ids] = torch.where(too_wide, moved.clamp_min(0), moved)
        self._width[ids] = width.clamp(_LEAST_WIDTH, LARGEST_SIZE * span / self.size)
