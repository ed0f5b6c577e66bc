"""Reading a model's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from art_vit.errors import UserError

_CALLS_BETWEEN_CHECKS = 64
_unchecked: ContextVar[list[Tensor] | None] = ContextVar("art_vit_unchecked_scores", default=None)


@contextmanager
def checking_scores_later() -> Iterator[None]:
    """Check the scores on a GPU every few calls and at the end of the block, so that the host need not wait at each."""
    maxima: list[Tensor] = []
    token = _unchecked.set(maxima)
    try:
        yield
    finally:
        _unchecked.reset(token)
    _check_maxima(maxima)


def check_scores(scores: Tensor) -> Tensor:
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
        raise FloatingPointError(
            'The model returned NaN or infinity. Check its weights; in half precision, try precision="float32".'
        )
    return scores


def check_one_score_per_class(scores: Tensor) -> Tensor:
    if scores.dim() != 2 or scores.shape[1] < 2:
        raise UserError(
            f"The model returns shape {tuple(scores.shape)}, but this needs one score for each class. "
            "A single score is enough only where `nb_classes` is 2."
        )
    return scores


def are_probabilities(scores: Tensor) -> bool:
    """Whether each row is a distribution, or the top few entries of one with zeros elsewhere."""
    total = scores.sum(1)
    cut_short = (scores == 0).any(1) & (total > 0) & (total < 1) & (scores.shape[1] > 2)
    return bool((scores >= 0).all() & (((total - 1).abs() < 0.01) | cut_short).all())


class AsLogits:
    """Takes the logarithm of one model's outputs, until they turn out not to be probabilities."""

    def __init__(self) -> None:
        self._probabilities = True

    def __call__(self, scores: Tensor) -> Tensor:
        self._probabilities = self._probabilities and are_probabilities(check_one_score_per_class(scores))
        return scores.clamp_min(torch.finfo(torch.float32).tiny).log() if self._probabilities else scores


def margins(logits: Tensor, labels: Tensor, targeted: bool = False, reject_class: int | None = None) -> Tensor:
    """How far each answer is from the attacker's goal; negative once it is reached. A rejection is never the goal."""
    labelled = logits.gather(1, labels[:, None])[:, 0]
    others = logits.scatter(1, labels[:, None], -torch.inf)
    if targeted:
        return others.amax(1) - labelled
    if reject_class is None:
        return labelled - others.amax(1)
    return torch.maximum(labelled, logits[:, reject_class]) - others[:, :reject_class].amax(1)


def goal_reached(answers: Tensor, labels: Tensor, targeted: bool, reject_class: int | None) -> Tensor:
    if targeted:
        return answers == labels
    return (answers != labels) if reject_class is None else (answers != labels) & (answers != reject_class)
