"""Noticing that hardening has collapsed, and keeping the weights to go back to."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from art_vit.evaluation import Evaluation, paired_p_value
from art_vit.training.parts import Weights

SIGNIFICANCE = 0.05
_LEAST_FALL = 0.2
_MOST_RETRIES = 2


class Check(NamedTuple):
    """The accuracies on some training images after a number of steps, at the radius that training had reached."""

    step: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass
class Watch:
    """What the checks have found.

    :param start: The weights before training.
    :param kept: The weights at the last check that passed, which was after `kept_step` steps.
    :param peak: The highest robust accuracy of a check at the full radius.
    """

    start: Weights
    kept: Weights
    kept_step: int = 0
    peak: float = 0.0
    nb_collapses: int = 0
    checks: list[Check] = field(default_factory=list)

    @property
    def has_given_up(self) -> bool:
        return self.nb_collapses > _MOST_RETRIES

    def expected(self, robust_accuracy: float, in_training: float) -> float:
        """What a check should have left: as much as an earlier one, or as the short attack leaves `in_training`.

        A model that is not yet robust lies far below the second too. So that counts only once it has stopped gaining,
        and never ends the training.
        """
        passed = [check.robust_accuracy for check in self.checks if check.step == self.kept_step]
        has_stalled = bool(passed) and robust_accuracy <= passed[-1]
        return max(self.peak, in_training) if has_stalled and self.nb_collapses < _MOST_RETRIES else self.peak


def is_clearly_less(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the mean of `first` is lower than chance explains. Both have a score for each of the same images."""
    return bool(first.mean() < second.mean() and paired_p_value(first, second) < SIGNIFICANCE)


def has_collapsed(result: Evaluation, expected: float) -> bool:
    """Whether a full attack leaves far less than `expected`, as the short attack of training or an earlier check had.

    This is catastrophic overfitting. Wong et al. 2020, https://arxiv.org/abs/2001.03994
    """
    robust = result.shares["robust_accuracy"]
    return robust.high < expected and robust.value < min(expected / 2, expected - _LEAST_FALL)


def has_forgotten(result: Evaluation, right_at_first: np.ndarray) -> bool:
    """Whether training has left a model that is no better than one answer for all, which no attack could lower."""
    labels = result.records["label"]
    right = result.records["clean_correct"] / result.draws
    return right.mean() <= np.bincount(labels).max() / len(labels) and is_clearly_less(right, right_at_first)
