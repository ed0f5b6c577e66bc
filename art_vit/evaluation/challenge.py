"""Challenging an attack: a short descent of the margin, on images where the attack failed."""

import math
from collections.abc import Callable

import numpy as np
import torch
from art.attacks import EvasionAttack
from torch import Tensor

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import to_tensor
from art_vit.evaluation.gradient_checks import Margin, Survivors
from art_vit.evaluation.judging import Judge
from art_vit.randomness import seeded
from art_vit.threats.geometry import steepest
from art_vit.threats.goal import Goal

_MOST_STEPS = 8


class OfAllMembers(Margin):
    """The members' margins, each in units of the spread of its logits. A member that is fooled counts no further."""

    def __init__(self, ensemble: TensorClassifier, goal: Goal, members: list[Margin]) -> None:
        super().__init__(ensemble, goal)
        self.members = members

    def __call__(self, x: Tensor, draw: int = 0) -> Tensor:
        total = x.new_zeros(len(x))
        for member in self.members:
            logits = member.logits(x, draw)
            spread = logits.detach().std(1).clamp_min(1e-30).to(x.device)
            total = total + (member.of_logits(logits).to(x.device) / spread).clamp_min(-0.1)
        return total


def steps_allowed(attack: EvasionAttack) -> int:
    """No more than the attack took, so that effort alone cannot win."""
    cost = declaration_of(attack).cost
    return min(_MOST_STEPS, round(cost(attack).gradients)) if cost else _MOST_STEPS


def lost_to_descent(
    attack: EvasionAttack,
    judge: Judge,
    x_adv: np.ndarray,
    at_stake: np.ndarray,
    margin_of: Callable[[Goal], Margin],
    batch_size: int,
) -> np.ndarray:
    """For each image, how much of what it has `at_stake` in the figure the descent takes away."""
    lost = at_stake.astype(float)
    for part in batches(np.flatnonzero(at_stake), batch_size):
        survivors = Survivors.of(judge, x_adv, part)
        challenge = _descend(margin_of(survivors.goal), survivors, steps_allowed(attack))
        lost[part] *= _share_lost(judge.only(part), survivors.x_adv, challenge)
    # On a random model some new examples do worse by luck, and as many do better.
    gains = lost.clip(min=0)
    return gains * max(0.0, lost.sum()) / max(gains.sum(), 1e-9)


def batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / batch_size))


def stepped(points: Tensor, gradient: Tensor, size: float, survivors: Survivors) -> Tensor:
    moved = points - size * steepest(gradient.nan_to_num(0, 0, 0), survivors.constraint.ball.norm)
    return to_tensor(survivors.constraint.project(survivors.x, moved.numpy(force=True)), points.device)


def _descend(margin: Margin, survivors: Survivors, nb_steps: int) -> np.ndarray:
    """The points with the least margin, among the attack's own and those of a short descent."""
    model = margin.model
    constraint = survivors.constraint
    points = to_tensor(survivors.x, model.device)
    best = to_tensor(survivors.x_adv, model.device).clone()
    least = margin(best)
    for step in range(nb_steps):
        size = constraint.ball.eps * (1 + math.cos(math.pi * step / nb_steps))
        points = stepped(points, margin.gradient(points, step), size, survivors)
        found = margin(points)
        best[found < least] = points[found < least]
        least = torch.minimum(found, least)
    return best.numpy(force=True)


def _share_lost(judge: Judge, x_adv: np.ndarray, challenge: np.ndarray) -> np.ndarray:
    """Of the draws on which the attack failed. Both are judged on the same draws, so that luck helps neither."""
    held = []
    for examples in (x_adv, challenge):
        with seeded(0, "challenge"):
            held.append(judge.verdict(examples).held.reshape(-1, len(x_adv)).sum(0))
    return (held[0] - held[1]) / np.maximum(np.maximum(*held), 1)
