"""Whether an attack's loss stalled. Cross-entropy does where the logits are very large, very small, or probabilities.

Such logits alone prove nothing, so the images in doubt are attacked again, with a loss that no scale upsets.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from art.attacks import EvasionAttack
from torch import Tensor

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.attacks.geometry import steepest
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.scores import are_probabilities
from art_vit.evaluation.faults import NB_CHECKED, Sample
from art_vit.evaluation.gradient_checks import Margin, Survivors, tensor_path, without_averaging
from art_vit.evaluation.judging import Judge
from art_vit.randomness import seeded

# In float32, a softmax rounds to 1 beyond this margin.
_SATURATED_MARGIN = 15.0
# Counted from chance, a model whose confidence is under this share of its accuracy has logits that were scaled down.
# Adversarial training also lowers confidence, but far less.
_UNDERCONFIDENT = 0.2
_MOST_STEPS = 8


@torch.no_grad()
def stalled_images(
    attack: EvasionAttack, judge: Judge, x_adv: np.ndarray, held: np.ndarray, sample: Sample, batch_size: int
) -> np.ndarray:
    """For each image, by how many images its new example shows the figure to be too high."""
    model, declaration, excess = tensor_path(attack.estimator), declaration_of(attack), np.zeros(len(held))
    if model is None or declaration.sees_members or not len(sample.rows):
        return excess
    model = without_averaging(model)
    # No more steps than the attack took, so that effort alone cannot win.
    nb_steps = min(_MOST_STEPS, round(declaration.cost(attack).gradients)) if declaration.cost else _MOST_STEPS

    def measured(measure: Callable[[Margin, Survivors], Tensor], rows: np.ndarray) -> np.ndarray:
        parts = (Survivors.of(judge, x_adv, part) for part in _batches(rows, batch_size))
        return torch.cat([measure(Margin(model, part.goal), part) for part in parts]).numpy(force=True)

    # One step makes no claim to be the best, so a better one would not show that it stalled.
    whole_model = nb_steps > 1 and _has_flat_outputs(model, judge, sample.rows[:batch_size])

    def in_doubt(rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), True) if whole_model else measured(_lead, rows) > _SATURATED_MARGIN

    doubted = in_doubt(sample.rows)
    if not doubted.any():
        return excess
    # The images that are likeliest to fall speak for themselves. Those of the sample speak for all the others.
    rows = np.flatnonzero(held)
    rows = np.union1d(rows[in_doubt(rows)], sample.rows[doubted])
    nearest = rows[np.argsort(measured(_predicted_lead, rows))[:NB_CHECKED]]
    excess[sample.rows[doubted]], excess[nearest] = sample.weights[doubted], held[nearest]
    for part in _batches(np.flatnonzero(excess), batch_size):
        survivors = Survivors.of(judge, x_adv, part)
        excess[part] *= _share_lost(judge.only(part), survivors.x_adv, _descend(model, survivors, nb_steps))
    # On a random model some new examples do worse by luck, and as many do better.
    gains = excess.clip(min=0)
    return gains * max(0.0, excess.sum()) / max(gains.sum(), 1e-9)


def _batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / batch_size))


def _lead(margin: Margin, survivors: Survivors) -> Tensor:
    return margin(to_tensor(survivors.x_adv, margin.model.device))


def _predicted_lead(margin: Margin, survivors: Survivors) -> Tensor:
    """The least margin inside the constraint, if the model were linear."""
    points = to_tensor(survivors.x_adv, margin.model.device)
    gradient = margin.gradient(points)
    change = _stepped(points, gradient, 2 * survivors.constraint.eps, survivors) - points
    return margin(points) + (gradient * change).flatten(1).sum(1)


def _stepped(points: Tensor, gradient: Tensor, size: float, survivors: Survivors) -> Tensor:
    moved = points - size * steepest(gradient.nan_to_num(0, 0, 0), survivors.constraint.norm)
    return to_tensor(survivors.constraint.project(survivors.x, moved.numpy(force=True)), points.device)


def _has_flat_outputs(model: TensorClassifier, judge: Judge, rows: np.ndarray) -> bool:
    part = judge.only(rows)
    outputs = Margin(model, part.goal).outputs(to_tensor(part.x, model.device))
    confidence, chance = float(outputs.softmax(1).amax(1).mean()), 1 / outputs.shape[1]
    return are_probabilities(outputs) or confidence - chance < _UNDERCONFIDENT * (judge.clean_correct.mean() - chance)


def _descend(model: TensorClassifier, survivors: Survivors, nb_steps: int) -> np.ndarray:
    """The points with the least margin, among the attack's own and those of a short descent."""
    margin, constraint = Margin(model, survivors.goal), survivors.constraint
    points, best = to_tensor(survivors.x, model.device), to_tensor(survivors.x_adv, model.device).clone()
    least = margin(best)
    for step in range(nb_steps):
        size = constraint.eps * (1 + math.cos(math.pi * step / nb_steps))
        points = _stepped(points, margin.gradient(points, step), size, survivors)
        found = margin(points)
        best[found < least], least = points[found < least], torch.minimum(found, least)
    return best.numpy(force=True)


def _share_lost(judge: Judge, x_adv: np.ndarray, challenge: np.ndarray) -> np.ndarray:
    """Of the draws on which the attack failed. Both are judged on the same draws, so that luck helps neither."""
    held = []
    for examples in (x_adv, challenge):
        with seeded(0, "challenge"):
            held.append(judge.verdict(examples).held.reshape(-1, len(x_adv)).sum(0))
    return (held[0] - held[1]) / np.maximum(np.maximum(*held), 1)
