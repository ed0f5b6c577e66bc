"""Reading a model's outputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from art_vit.defences.base import rejections
from art_vit.errors import UserError
from art_vit.estimators.inputs import REJECTED
from art_vit.models.switches import holding

# A share of the largest score. Another batch or another machine moves float32 scores by far less.
ROUNDING = 1e-4
_TINY = torch.finfo(torch.float32).tiny
# The margin of an answer that is certain, once `AsLogits` has taken its logarithm.
_CERTAIN = -math.log(_TINY)
_CALLS_BETWEEN_CHECKS = 64
_unchecked: ContextVar[list[Tensor] | None] = ContextVar("art_vit_unchecked_scores", default=None)


class NonFiniteScoresError(UserError, FloatingPointError):
    """The model's scores hold NaN or infinity."""


@contextmanager
def checking_scores_later() -> Iterator[None]:
    """Check the scores on a GPU every few calls and at the end of the block, so that the host need not wait at each."""
    maxima: list[Tensor] = []
    with holding(_unchecked, maxima):
        yield
    _check_maxima(maxima)


def check_scores(scores: Tensor) -> Tensor:
    """Refuse NaN and infinity."""
    if torch.compiler.is_exporting():
        return scores
    maxima = _unchecked.get()
    if maxima is None or scores.is_cpu or not scores.numel():
        return _checked_now(scores)
    maxima.append(scores.detach().amax())
    if len(maxima) >= _CALLS_BETWEEN_CHECKS:
        _check_maxima(maxima)
    return scores


def _check_maxima(maxima: list[Tensor]) -> None:
    if maxima:
        _checked_now(torch.stack([value.to(maxima[0].device) for value in maxima]))
        maxima.clear()


def _checked_now(scores: Tensor) -> Tensor:
    # The argmax of NaN would read as a class.
    if (scores.isnan() | scores.isposinf()).any():
        raise NonFiniteScoresError(
            "The model returned NaN or infinity. Check the images and the weights; in half precision, try "
            'precision="float32".'
        )
    return scores


def check_one_score_per_class(scores: Tensor) -> Tensor:
    if scores.dim() != 2 or scores.shape[1] < 2:
        raise UserError(
            f"The model returns shape {tuple(scores.shape)}, but this needs one score for each class. "
            "A single score is enough only where `nb_classes` is 2."
        )
    return scores


def top_classes(scores: Tensor) -> Tensor:
    """The class of each row of scores or logits, or `REJECTED` for a row of zeros."""
    return scores.argmax(-1).masked_fill(rejections(scores), REJECTED)


def verdicts(scores: np.ndarray, reject_class: int | None) -> np.ndarray:
    """The class of each row, or `REJECTED` for a row of zeros and for `reject_class`."""
    labels = top_classes(torch.from_numpy(scores)).numpy()
    return np.where(labels == reject_class, REJECTED, labels)


def same_answers(first: Tensor | np.ndarray, second: Tensor | np.ndarray, tolerance: float = ROUNDING) -> Tensor:
    """For each row, whether both name one class, with scores that differ by at most a share of the row's largest."""
    known = torch.as_tensor(first)
    new = torch.as_tensor(second)
    largest = known.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    are_close = (known == new) | ((known - new).abs() <= tolerance * largest)
    return are_close.all(-1) & (top_classes(known) == top_classes(new))


def relative_gap(expected: Tensor, found: Tensor) -> float:
    """The largest difference between two runs, as a share of the largest finite value that was expected."""
    largest = expected.nan_to_num(0, 0, 0).abs().max().clamp_min(_TINY)
    return float((found - expected).masked_fill(found == expected, 0).abs().max() / largest)


def are_labels(scores: np.ndarray) -> bool:
    """Whether the rows only mark a class, and so hide any noise that is too small to change it."""
    return bool(np.isin(scores, (0, 1)).all())


def are_probabilities(scores: Tensor | np.ndarray) -> bool:
    """Whether each row is a distribution, the top few entries of one with zeros elsewhere, or a rejection."""
    scores = torch.as_tensor(scores)
    total = scores.sum(1)
    cut_short = (scores == 0).any(1) & (total < 1) & (scores.shape[1] > 2)
    return bool((scores >= 0).all() & (((total - 1).abs() < 0.01) | cut_short | (total == 0)).all())


class AsLogits:
    """Takes the logarithm of one model's outputs, until they turn out not to be probabilities. Rejections stay zero."""

    def __init__(self) -> None:
        self._probabilities = True

    def __call__(self, scores: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            self._probabilities = self._probabilities and are_probabilities(check_one_score_per_class(scores))
        if not self._probabilities:
            return scores
        return torch.where(rejections(scores)[:, None], scores, scores.clamp_min(_TINY).log())


def margins(logits: Tensor, labels: Tensor, targeted: bool = False, reject_class: int | None = None) -> Tensor:
    """How far each answer is from the attacker's goal; negative once it is reached. A rejection is never the goal."""
    labelled = logits.gather(1, labels[:, None])[:, 0]
    others = logits.scatter(1, labels[:, None], -torch.inf)
    if targeted:
        found = others.amax(1) - labelled
    elif reject_class is None:
        found = labelled - others.amax(1)
    else:
        found = torch.maximum(labelled, logits[:, reject_class]) - others[:, :reject_class].amax(1)
    # A row of zeros would pass for a tie, which is as near to the goal as an answer can be.
    return torch.where(rejections(logits), found + _CERTAIN, found)


def goal_reached(answers: Tensor, labels: Tensor, targeted: bool, reject_class: int | None) -> Tensor:
    """Whether each of the `top_classes` is what the attacker wants."""
    if targeted:
        return answers == labels
    is_wrong = (answers != labels) & (answers != REJECTED)
    return is_wrong if reject_class is None else is_wrong & (answers != reject_class)
