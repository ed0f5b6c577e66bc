"""Whether an attack's loss stalled. Cross-entropy does where the logits are very large, very small, or probabilities.

Such logits alone prove nothing, so the images in doubt are attacked again, with a loss that no scale upsets.
"""

from collections.abc import Callable

import numpy as np
import torch
from art.attacks import EvasionAttack
from torch import Tensor

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.scores import AsLogits, are_probabilities
from art_vit.evaluation.challenge import OfAllMembers, batches, lost_to_descent, stepped, steps_allowed
from art_vit.evaluation.faults import NB_CHECKED, SOUND, Sample
from art_vit.evaluation.gradient_checks import Margin, Survivors, members_of, tensor_path, without_averaging
from art_vit.evaluation.judging import Judge
from art_vit.threats.goal import Goal

# In float32, a softmax rounds to 1 beyond this margin.
_SATURATED_MARGIN = 15.0
# Counted from chance, a model whose confidence is under this share of its accuracy has logits that were scaled down.
# Adversarial training also lowers confidence, but far less.
_UNDERCONFIDENT = 0.2
# Under this share, or where a softmax saturates on clean images, the loss is blunted though it does not stall.
_SOMEWHAT_UNDERCONFIDENT = 0.85
_SHARE_CHALLENGED = 0.125
_NEARLY_ONE = 0.9


@torch.no_grad()
def loss_faults(
    attack: EvasionAttack, judge: Judge, x_adv: np.ndarray, held: np.ndarray, sample: Sample, batch_size: int
) -> tuple[str, np.ndarray]:
    """The fault, and for each image, by how many images its new example shows the figure to be too high."""
    model = tensor_path(attack.estimator)
    declaration = declaration_of(attack)
    excess = np.zeros(len(held))
    if model is None or not len(sample.rows):
        return SOUND, excess
    nb_steps = steps_allowed(attack)
    scores = _Scores(without_averaging(model), judge, sample.rows[:batch_size], declaration.sees_members)

    def measured(measure: Callable[[Margin, Survivors], Tensor], rows: np.ndarray) -> np.ndarray:
        parts = (Survivors.of(judge, x_adv, part) for part in batches(rows, batch_size))
        return torch.cat([measure(scores.margin(part.goal), part) for part in parts]).numpy(force=True)

    def nearest(rows: np.ndarray, count: int) -> np.ndarray:
        return rows[np.argsort(measured(_predicted_lead, rows))[:count]]

    def in_doubt(rows: np.ndarray) -> np.ndarray:
        # One step makes no claim to be the best, so a slightly better one would not show that it stalled.
        if scores.are_squashed or (nb_steps > 1 and scores.confidence < _UNDERCONFIDENT):
            return np.full(len(rows), True)
        return measured(_lead, rows) > _SATURATED_MARGIN

    doubted = in_doubt(sample.rows)
    rows = np.flatnonzero(held)
    # Attacks on a healthy ensemble differ by much, in how they weigh its members.
    is_single = len(scores.members) == 1
    if scores.are_squashed or (is_single and doubted.any()):
        # The images that are likeliest to fall speak for themselves. Those of the sample speak for all the others.
        fault = "squashed scores" if scores.are_squashed else "flat loss"
        rows = nearest(np.union1d(rows[in_doubt(rows)], sample.rows[doubted]), NB_CHECKED)
        excess[sample.rows[doubted]] = sample.weights[doubted]
    elif doubted.any() or scores.confidence < _UNDERCONFIDENT or (is_single and nb_steps > 1 and scores.are_off_scale):
        # Healthy models come here too, so only the images that are seen to fall count.
        fault = "blunt loss"
        rows = nearest(rows, max(NB_CHECKED, round(_SHARE_CHALLENGED * len(held))))
    else:
        return SOUND, excess
    excess[rows] = held[rows]
    return fault, lost_to_descent(attack, judge, x_adv, excess, scores.margin, batch_size)


class _Scores:
    """What is amiss with the scores of a model, or of any of its members, on a few clean images.

    :param as_logits: Whether the attack takes the logarithm of probabilities itself.
    """

    def __init__(self, model: TensorClassifier, judge: Judge, rows: np.ndarray, as_logits: bool) -> None:
        members = members_of(model)
        clean = judge.only(rows)
        self._model = model
        self.members = members if len(members) > 1 else [model]
        outputs = [Margin(each, clean.goal).outputs(to_tensor(clean.x, each.device)) for each in self.members]
        outputs = [AsLogits()(each) for each in outputs] if as_logits else outputs
        self._kinds = [_BeforeSquashing if _are_squashed(each) else Margin for each in outputs]
        self.are_squashed = _BeforeSquashing in self._kinds
        self.confidence = min(_confidence(each, judge.clean_correct.mean()) for each in outputs)
        # With two classes, the scale of the logits does not turn the gradient.
        are_small = self.confidence < _SOMEWHAT_UNDERCONFIDENT and model.nb_classes > 2
        self.are_off_scale = are_small or any(map(_saturate_often, outputs))

    def margin(self, goal: Goal) -> Margin:
        own = [kind(member, goal) for kind, member in zip(self._kinds, self.members, strict=True)]
        return own[0] if len(own) == 1 else OfAllMembers(self._model, goal, own)


class _BeforeSquashing(Margin):
    """Of what a last sigmoid or tanh was given. Where there is none, the order of the classes still stays."""

    def outputs(self, x: Tensor, draw: int = 0) -> Tensor:
        scores = super().outputs(x, draw)
        return (scores if (scores >= 0).all() else (scores + 1) / 2).clamp(1e-30, 1 - 1e-7).logit()


def _are_squashed(outputs: Tensor) -> bool:
    return bool(_NEARLY_ONE < outputs.abs().max() <= 1) and not are_probabilities(outputs)


def _lead(margin: Margin, survivors: Survivors) -> Tensor:
    points = to_tensor(survivors.x_adv, margin.model.device)
    members = margin.members if isinstance(margin, OfAllMembers) else [margin]
    return torch.stack([member(points) for member in members]).amax(0)


def _predicted_lead(margin: Margin, survivors: Survivors) -> Tensor:
    """The least margin inside the constraint, if the model were linear."""
    points = to_tensor(survivors.x_adv, margin.model.device)
    gradient = margin.gradient(points)
    change = stepped(points, gradient, 2 * survivors.constraint.ball.eps, survivors) - points
    return margin(points) + (gradient * change).flatten(1).sum(1)


def _confidence(outputs: Tensor, accuracy: float) -> float:
    """As a share of the accuracy, both counted from chance. Probabilities that are read as logits have none."""
    confidence = float(outputs.softmax(1).amax(1).mean())
    chance = 1 / outputs.shape[1]
    if are_probabilities(outputs):
        return 0
    return (confidence - chance) / (accuracy - chance) if accuracy > chance else 1


def _saturate_often(outputs: Tensor) -> bool:
    first, second = outputs.topk(2).values.T
    return bool((first - second > _SATURATED_MARGIN).float().mean() >= 0.25)
