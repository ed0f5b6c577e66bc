"""Whether an attack that failed on an image had a gradient that it could follow."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.defences.foreign import StandInGradient
from art_vit.estimators import BPDA, Ensemble, GradientAveraging
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.scores import AsLogits, margins
from art_vit.estimators.surrogates import wrapped
from art_vit.estimators.views import as_tensor_classifier
from art_vit.evaluation.faults import SOUND
from art_vit.evaluation.judging import Judge
from art_vit.portable.images import resized
from art_vit.randomness import seeded
from art_vit.threats.changes import Ball, usual_radius
from art_vit.threats.constraint import Constraint
from art_vit.threats.geometry import unit
from art_vit.threats.goal import Goal

_NB_DIRECTIONS = 4
# Cosines: between the measured and the predicted slopes, and between the gradients of two draws.
_SLOPES_AGREE = 0.95
_DRAWS_AGREE = 0.5


@dataclass
class Survivors:
    """A few images on which an attack failed, and its examples."""

    x: np.ndarray
    x_adv: np.ndarray
    goal: Goal
    constraint: Constraint

    @classmethod
    def of(cls, judge: Judge, x_adv: np.ndarray, rows: np.ndarray) -> Self:
        part = judge.only(rows)
        return cls(part.x, part.constraint.project(part.x, x_adv[rows]), part.goal, part.constraint)

    @property
    def pixel_radius(self) -> float:
        """The change of every pixel that uses up the radius. Other kinds of change get probes of the usual one."""
        size = self.constraint.ball.per_pixel(self.x[0].size)
        return size if isinstance(self.constraint.change, Ball) else size * usual_radius(math.inf, self.x.shape[1:])


class Margin:
    """One model's distance from the attacker's goal, in logits. Equal `draw`s give a random model equal draws."""

    def __init__(self, model: TensorClassifier, goal: Goal) -> None:
        self.model = model
        self._goal = goal
        self._as_logits = AsLogits()

    def outputs(self, x: Tensor, draw: int = 0) -> Tensor:
        with seeded(draw, "check"):
            return self.model.logits(resized(x, self.model.input_shape, self.model.channels_first))

    def logits(self, x: Tensor, draw: int = 0) -> Tensor:
        return self._as_logits(self.outputs(x, draw))

    def __call__(self, x: Tensor, draw: int = 0) -> Tensor:
        return self.of_logits(self.logits(x, draw)).to(x.device)

    def of_logits(self, logits: Tensor) -> Tensor:
        classes = torch.tensor(self._goal.classes, device=logits.device)
        return margins(logits, classes, self._goal.targets is not None, self.model.reject_class)

    def varies(self, x: Tensor) -> bool:
        return not self(x).equal(self(x, draw=1))

    def over_the_mean(self, x: Tensor, draw: int = 0) -> Tensor:
        """Unlike the margin, it does not turn to another rival from one draw to the next."""
        logits = self.logits(x, draw)
        return logits[np.arange(len(x)), self._goal.classes] - logits.mean(1)

    def gradient(self, x: Tensor, draw: int = 0, of: Callable[[Tensor, int], Tensor] | None = None) -> Tensor:
        with differentiating():
            x = x.clone().requires_grad_()
            total = (of or self)(x, draw).sum()
            found = torch.autograd.grad(total, x, allow_unused=True)[0] if total.requires_grad else None
        return torch.zeros_like(x) if found is None else found


@torch.no_grad()
def gradient_faults(attack: EvasionAttack, survivors: Survivors) -> np.ndarray:
    """For each image, the first fault found in the estimator that the attack is built on."""
    faults = np.full(len(survivors.x), SOUND, object)

    def note(name: str, found: Tensor) -> None:
        faults[(faults == SOUND) & found.numpy(force=True)] = name

    def note_dead(gradient: Tensor) -> None:
        note("non-finite gradient", ~gradient.flatten(1).isfinite().all(1))
        note("zero gradient", ~gradient.flatten(1).any(1))

    model = tensor_path(attack.estimator)
    if model is None:
        note_dead(_loss_gradient(attack.estimator, survivors))
        return faults
    declaration = declaration_of(attack)
    members = members_of(model)
    for member in members:
        margin = Margin(member, survivors.goal)
        x_adv = to_tensor(survivors.x_adv, member.device)
        note_dead(margin.gradient(x_adv))
        if (faults == SOUND).any():
            by_stand_in = has_stand_in(member) or not margin(x_adv).equal(margin(x_adv))
            note("misleading gradient", (_leads_nowhere if by_stand_in else _contradicts_slopes)(margin, survivors))
    if (faults == SOUND).any() and not declaration.averages_draws(attack):
        for each in members if declaration.sees_members else [model]:
            note("noisy gradient", _varies_by_draw(Margin(each, survivors.goal), survivors))
    return faults


def tensor_path(estimator: BaseEstimator) -> TensorClassifier | None:
    try:
        return as_tensor_classifier(estimator)
    except TypeError:
        return None


def without_averaging(model: TensorClassifier) -> TensorClassifier:
    return without_averaging(next(wrapped(model))) if isinstance(model, GradientAveraging) else model


def members_of(model: TensorClassifier) -> list[TensorClassifier]:
    """The models whose gradients the attack follows. One that hides its own would be lost in an ensemble's sum."""
    model = without_averaging(model)
    if isinstance(model, Ensemble) and not model.preprocessing_operations:
        return [each for member in model.model.estimators for each in members_of(member)]
    return [model]


def has_stand_in(model: TensorClassifier) -> bool:
    """Whether the backward pass is meant to differ from the forward one."""
    steps = model.preprocessing_operations
    return isinstance(model, BPDA) or any(
        isinstance(step, StandInGradient) or not isinstance(step, PreprocessorPyTorch) for step in steps
    )


def _loss_gradient(estimator: BaseEstimator, survivors: Survivors) -> Tensor:
    with torch.enable_grad():
        return torch.tensor(estimator.loss_gradient(survivors.x_adv, survivors.goal.one_hot(estimator.nb_classes)))


def _inside(survivors: Survivors, room: float, device: torch.device) -> Tensor:
    """The clean images, moved to where a probe of that size stays inside the pixel range."""
    constraint = survivors.constraint
    room = min(room, constraint.span / 2)
    return to_tensor(np.clip(survivors.x, constraint.low + room, constraint.high - room), device)


def _contradicts_slopes(margin: Margin, survivors: Survivors) -> Tensor:
    """Measured along random directions, at a small scale first. A model that rounds its input agrees only at `eps`."""
    device = margin.model.device
    generator = torch.Generator().manual_seed(0)
    span = survivors.constraint.span if math.isfinite(survivors.constraint.span) else max(1.0, np.ptp(survivors.x))
    contradicts = torch.ones(len(survivors.x), dtype=torch.bool, device=device)
    for size in (2e-4 * span, 2e-3 * span, survivors.pixel_radius):
        centre = _inside(survivors, size, device)
        gradient = margin.gradient(centre)
        measured = []
        predicted = []
        for _ in range(_NB_DIRECTIONS):
            change = (size * (torch.randint(2, centre.shape, generator=generator) * 2.0 - 1)).to(device)
            measured.append(margin(centre + change) - margin(centre - change))
            predicted.append((gradient * change).flatten(1).sum(1))
        contradicts &= ~(_cosine(torch.stack(measured, 1), torch.stack(predicted, 1)) >= _SLOPES_AGREE)
        if not contradicts.any():
            break
    return contradicts


def _leads_nowhere(margin: Margin, survivors: Survivors) -> Tensor:
    """Whether going down the gradient does no more than going up it. A useless gradient fails half the time."""
    size = survivors.pixel_radius / 2
    centre = _inside(survivors, size, margin.model.device)
    draws = range(_NB_DIRECTIONS if margin.varies(centre) else 1)
    change = size * margin.gradient(centre).sign()
    fails = torch.stack([margin(centre + change, draw) - margin(centre - change, draw) for draw in draws]).sum(0) <= 0
    return fails & (fails.float().mean() >= 0.25)


def _varies_by_draw(margin: Margin, survivors: Survivors) -> Tensor:
    x_adv = to_tensor(survivors.x_adv, margin.model.device)
    if not margin.varies(x_adv):
        return torch.zeros(len(x_adv), dtype=torch.bool)
    gradients = [margin.gradient(x_adv, draw, margin.over_the_mean) for draw in range(_NB_DIRECTIONS)]
    varies = torch.stack([_cosine(*pair) for pair in itertools.combinations(gradients, 2)]).mean(0) < _DRAWS_AGREE
    return varies & (varies.float().mean() >= 0.25)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    # Scaled by the largest entry first, since the squares of tiny gradients would round to zero.
    return (unit(unit(first, math.inf)) * unit(unit(second, math.inf))).flatten(1).sum(1)
