"""A race over pairs of an image and a wrong class, which spends gradients where they can change the figure.

It carries on the idea of Adaptive Auto Attack (Liu et al. 2022, https://arxiv.org/abs/2203.05154), which drops the
images that are hard to attack. Its loss is that of Gowal et al. 2019, https://arxiv.org/abs/1910.09338.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.declaration import Cost, register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.gradient.gaps import ANY_CLASS, Gaps, Pairs, Quorum, Reading
from art_vit.attacks.gradient.quorum_attack import LUCKY_DEVIATIONS, Outcome, QuorumAttack
from art_vit.attacks.settings import Count, with_settings
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.precision import full_precision
from art_vit.threats.geometry import norm_order, per_image, project, steepest


@dataclass(frozen=True)
class Stage:
    """A run of steps for the pairs that may still succeed.

    :param steps: As a share of `max_iter`.
    :param width: The most pairs of one image that take part.
    :param hope: A pair takes part if the gap that is left is at most this share of the gap that it has closed.
    :param leader_hope: The same for the best pair of each image.
    :param draws: The share of `nb_draws` that a step averages.
    :param restarts: Start from a random point, and not from the pair's best one.
    :param any_class: Aim at whichever wrong class is nearest in each draw.
    """

    steps: float
    width: int
    hope: float
    leader_hope: float
    draws: float = 1.0
    restarts: bool = False
    any_class: bool = False


_STAGES = (
    Stage(0.08, width=5, hope=0.7, leader_hope=math.inf),
    Stage(0.3, width=3, hope=0.15, leader_hope=0.3),
    Stage(1.0, width=2, hope=0.04, leader_hope=0.06),
    Stage(0.3, width=2, hope=0.06, leader_hope=0.12, restarts=True),
    Stage(0.3, width=2, hope=0.06, leader_hope=0.12, restarts=True),
)
# Every draw that goes wrong counts, so the best pair goes on while any might.
_RANDOM_STAGES = (
    Stage(0.08, width=3, hope=1.0, leader_hope=math.inf, draws=0.5),
    Stage(0.2, width=1, hope=0.5, leader_hope=0.5, any_class=True),
)
# The plain steps for each image, the first steps of each pair, and the share of `nb_draws` that they average.
_FIRST_STEPS = 2
_FIRST_DRAWS = 0.25
_MOMENTUM = 0.5
# Where the steps close far less than the gradient promised, more may be had. So the closed gap counts as at least this.
_LEAST_CLOSED = 0.5
# A pair also goes on if this many gains like that of its last stage would close its gap.
_STAGES_AHEAD = 3.0
# Late stages have few pairs, so several batches of images race together, as far as their points fit in memory.
_BATCHES_IN_A_GROUP = 8
_VALUES_IN_A_GROUP = 2**26


def _cost(attack: "Race") -> Cost:
    """The most gradients of an image, on one model that repeats its answers. Most images take a small part of it."""
    nb_pairs = 1 + attack.nb_rivals
    later = sum(min(stage.width, nb_pairs) * attack.steps_of(stage) for stage in _STAGES)
    return Cost(gradients=_FIRST_STEPS * nb_pairs + later)


@register_attack("Race")
@with_settings
class Race(QuorumAttack):
    """A white-box attack that gives each image and each wrong class only as many steps as they show promise for.

    Every image gets two plain steps, and is done as soon as it is fooled. Then each of its nearest wrong classes gets
    two steps on the difference between the logits. Longer stages follow for the pairs whose gap is small beside the
    gap that they have closed. Each image is judged by itself, so the batch changes no result.

    On a random model it goes on until all of many draws are wrong. Of an `Ensemble` it fools as many members as the
    rule asks for, and under a vote, with the same class. It stops at the boundary, so its examples transfer badly.

    :param max_iter: The steps of the longest stage. The other stages keep in proportion.
    :param nb_rivals: How many of the nearest wrong classes are tried.
    :param nb_draws: The most gradients of a random model that one step averages.
    """

    declaration = replace(EnsembleAttack.declaration, norms=(math.inf, 2.0), cost=_cost, passes_rejections=True)

    max_iter: int = field(default=100, kw_only=False)
    norm: float | str = np.inf
    nb_rivals: Count = 9
    nb_draws: int = 8

    def steps_of(self, stage: Stage) -> int:
        return max(_FIRST_STEPS, round(stage.steps * self.max_iter))

    def _group_size(self) -> int:
        fitting = _VALUES_IN_A_GROUP // (math.prod(self.estimator.input_shape) * (1 + self.nb_rivals))
        return max(1, min(fitting, _BATCHES_IN_A_GROUP * self.batch_size))

    def _search(
        self, models: Sequence[AttackedModel], clean: Tensor, labels: Tensor, free: Tensor | None, quorum: Quorum
    ) -> "_Run":
        order = norm_order(self.norm)
        gaps = Gaps(models, clean, labels, quorum, eps=float(self.eps), order=order, batch_size=self.batch_size)
        return _Run(self, gaps, clean, labels, free).run()


class _Run(Outcome):
    """One race. Pair `p` belongs to image `p % nb_images`, so the likeliest classes of all images come first."""

    def __init__(self, attack: Race, gaps: Gaps, clean: Tensor, labels: Tensor, free: Tensor | None) -> None:
        super().__init__(gaps, clean)
        self._attack = attack
        self._free = free
        self._order = norm_order(attack.norm)
        self._eps = float(attack.eps)
        self._generator = torch.Generator().manual_seed(0)
        classes = labels[:, None]
        if not attack.targeted:
            classes = gaps.rivals(min(attack.nb_rivals, real_classes(attack.estimator) - 1))
        if not gaps.exclusive and classes.shape[1] > 1:
            classes = torch.cat([torch.full_like(labels[:, None], ANY_CLASS), classes], 1)
        self._pairs = Pairs(self._images.repeat(classes.shape[1]), classes.T.flatten())
        self._points = clean.repeat(classes.shape[1], *[1] * (clean.dim() - 1))
        self._gap = clean.new_full((len(self._points),), torch.inf)
        self._last_gain = torch.zeros_like(self._gap)

    def run(self) -> "_Run":
        nb_images = len(self._clean)
        self._finish_clean(self._pairs)
        # One step at a time, since on a model that is not robust the second gradient is seldom needed.
        for _ in range(_FIRST_STEPS):
            self._advance(self._images, 1, _FIRST_DRAWS)
        self._advance(torch.arange(nb_images, len(self._gap), device=self._gap.device), _FIRST_STEPS, _FIRST_DRAWS)
        for index, stage in enumerate(_RANDOM_STAGES if self._gaps.is_random else _STAGES):
            rows = self._promising(stage)
            before = self._gap.clone()
            if stage.any_class and not self._gaps.exclusive:
                self._pairs.classes.index_fill_(0, rows, ANY_CLASS)
            # Only pairs near the boundary are left after the first stage, and there rounding would decide.
            with full_precision(index > 0 and not self._gaps.is_random):
                self._advance(
                    rows, self._attack.steps_of(stage), stage.draws, self._noise() if stage.restarts else None
                )
            self._last_gain = before - self._gap
        return self

    def _promising(self, stage: Stage) -> Tensor:
        closed = (self._gaps.at_clean(self._pairs).gap - self._gap).clamp_min(_LEAST_CLOSED)
        left = self._gap - LUCKY_DEVIATIONS * self._gaps.noise(self._pairs.images)
        # A random model's last stage must go to the smallest gap, since its end is the result.
        score = self._gap if self._gaps.is_random else left / closed
        rank = score.nan_to_num(torch.inf).view(-1, len(self._clean)).argsort(dim=0, stable=True).argsort(0).flatten()
        hope = torch.where(rank == 0, stage.leader_hope, stage.hope)
        is_hopeful = (left <= hope * closed) | (left <= _STAGES_AHEAD * self._last_gain)
        return (is_hopeful & (rank < stage.width)).nonzero()[:, 0]

    def _noise(self) -> Tensor:
        """A random change as long as the radius. All images get the same, so that none depends on the batch."""
        change = torch.randn(self._clean[:1].shape, generator=self._generator).to(self._clean.device)
        return self._eps * steepest(change, self._order)

    def _advance(self, rows: Tensor, nb_steps: int, draws: float, restart: Tensor | None = None) -> None:
        """Descend from these pairs, a batch at a time."""
        if self._gaps.is_random and nb_steps > _FIRST_STEPS:
            # A lucky reading of an early point must not beat the longer run that went on from it.
            self.least_margin.index_fill_(0, self._pairs.images[rows], torch.inf)
        for batch in self._unbroken_batches(rows, self._pairs.images):
            self._descend(batch, nb_steps, draws, restart)

    def _descend(self, rows: Tensor, nb_steps: int, draws: float, restart: Tensor | None) -> None:
        """Momentum steps that fall from twice the radius along a cosine. The first steps of a pair do not fall."""
        x = self._points[rows]
        if restart is not None:
            images = self._pairs.images[rows]
            x = self._inside(rows, self._clean[images] + restart * (1 if self._free is None else self._free[images]))
        momentum = torch.zeros_like(x)
        log_weights = x.new_zeros(self._gaps.nb_members, len(rows))
        for step in range(nb_steps):
            pairs = self._pairs.only(rows)
            free = None if self._free is None else self._free[pairs.images]
            reading, direction = self._gaps.with_direction(pairs, x, free, draws, log_weights)
            momentum = direction.add_(momentum, alpha=_MOMENTUM)
            # A few draws of a random model cannot tell which point is best.
            if not self._gaps.is_random and self._note(rows, x, reading):
                going = (~self.done[self._pairs.images[rows]]).nonzero()[:, 0]
                if not len(going):
                    return
                rows = rows[going]
                x = x[going]
                momentum = momentum[going]
                log_weights = log_weights[:, going]
            size = self._eps * (1 + (math.cos(math.pi * step / nb_steps) if nb_steps > _FIRST_STEPS else 1))
            x = self._inside(rows, x.add(self._step(x, momentum), alpha=size))
        reading = self._gaps.at(self._pairs.only(rows), x)
        if self._gaps.is_random:
            self._gap.index_fill_(0, rows, torch.inf)
        else:
            # Where the model is flat around the image, a pair's first steps gain little but grow.
            self._last_gain[rows] = nb_steps * (self._gap[rows] - reading.gap)
        self._note(rows, x, reading)

    def _step(self, x: Tensor, momentum: Tensor) -> Tensor:
        if self._order == math.inf:
            return momentum.sign()
        # A pixel at the end of its range would take a share of the step's length, and bring nothing.
        low, high = self._attack.bounds
        return steepest(momentum.masked_fill(torch.where(momentum > 0, x >= high, x <= low), 0), self._order)

    def _inside(self, rows: Tensor, x: Tensor) -> Tensor:
        return project(x, self._clean[self._pairs.images[rows]], self._eps, self._order).clamp_(*self._attack.bounds)

    def _note(self, rows: Tensor, x: Tensor, reading: Reading) -> bool:
        """Keep the best point of each pair and of each image. Return whether an image is newly done."""
        self._points[rows] = torch.where(per_image(reading.gap <= self._gap[rows], x), x, self._points[rows])
        self._gap[rows] = torch.minimum(reading.gap, self._gap[rows])
        return self.note(self._pairs.only(rows), x, reading)
