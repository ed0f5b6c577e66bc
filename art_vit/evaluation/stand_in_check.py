"""Whether an attack through `BPDA` would have done better with the model's own gradient."""

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_vit.estimators import BPDA
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.surrogates import wrapped
from art_vit.evaluation.challenge import OfAllMembers, lost_to_descent
from art_vit.evaluation.gradient_checks import Margin, members_of, tensor_path, without_averaging
from art_vit.evaluation.judging import Judge
from art_vit.threats.goal import Goal

_NB_TRIED = 4


@torch.no_grad()
def stand_in_excess(
    attack: EvasionAttack, judge: Judge, x_adv: np.ndarray, held: np.ndarray, batch_size: int
) -> np.ndarray:
    """For each image, how much of `held` a short attack without the stand-in takes away."""
    model = tensor_path(attack.estimator)
    if model is None or not held.any():
        return np.zeros(len(held))
    attacked = members_of(model)
    own = [_without_stand_in(member, judge) for member in attacked]
    if own == attacked:
        return np.zeros(len(held))
    own = [each for member in own for each in members_of(member)]

    def margin_of(goal: Goal) -> Margin:
        margins = [Margin(member, goal) for member in own]
        return margins[0] if len(own) == 1 else OfAllMembers(without_averaging(model), goal, margins)

    return lost_to_descent(attack, judge, x_adv, held, margin_of, batch_size)


def _without_stand_in(model: TensorClassifier, judge: Judge) -> TensorClassifier:
    """A model that has no gradient of its own keeps its stand-in."""
    if not isinstance(model, BPDA):
        return model
    *_, true = wrapped(model)
    few = judge.only(np.arange(min(_NB_TRIED, len(judge.x))))
    try:
        gradient = Margin(true, few.goal).gradient(to_tensor(few.x, true.device))
    except RuntimeError:  # as from a model that leaves torch for NumPy
        return model
    return true if gradient.nan_to_num(0).any() else model
