"""The one judge. Every robustness figure of the package comes from its verdicts."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from art.estimators.estimator import BaseEstimator

from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.views import Answers
from art_vit.evaluation.results import Evaluation
from art_vit.threats.constraint import Constraint
from art_vit.threats.goal import Goal

DrawLabels = Callable[[np.ndarray], np.ndarray]


def drawn_labels(estimator: BaseEstimator, x: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
    """Verdicts (draws, N) in float32."""
    check_count("draws", draws)
    check_count("batch_size", batch_size)
    return Answers(estimator).drawn_labels(x, draws, batch_size)


@dataclass
class Verdict:
    """`x_adv` holds the images that were judged, while `distance` and `valid` describe those that were handed in."""

    x_adv: np.ndarray
    distance: np.ndarray
    valid: np.ndarray
    answers: np.ndarray
    held: np.ndarray


class Judge:
    """Judges any number of attacks on the same images, and looks at the clean images once.

    :param draw_labels: From images to the answers (..., draws, N). Leading axes hold several views of one model, such
        as the members of an ensemble and its rules.
    :param as_png: Round the examples to 8 bits, as saving or sending them would.
    """

    def __init__(
        self, draw_labels: DrawLabels, x: np.ndarray, goal: Goal, constraint: Constraint, as_png: bool = False
    ) -> None:
        self.x = x
        self.goal = goal
        self.constraint = constraint
        self._draw_labels = draw_labels
        self._as_png = as_png
        self.clean_correct = goal.correct(draw_labels(x))

    @classmethod
    def of(
        cls,
        estimator: BaseEstimator,
        x: np.ndarray,
        goal: Goal,
        constraint: Constraint,
        *,
        draws: int = 10,
        batch_size: int = 64,
        as_png: bool = False,
    ) -> Self:
        draw_labels = partial(drawn_labels, estimator, draws=draws, batch_size=batch_size)
        return cls(draw_labels, x, goal, constraint, as_png or getattr(estimator, "quantised", False))

    def only(self, rows: np.ndarray) -> Self:
        """The same judge, for some of its images."""
        part = copy.copy(self)
        targets = self.goal.targets
        part.x = self.x[rows]
        part.clean_correct = self.clean_correct[..., rows]
        part.goal = Goal(self.goal.labels[rows], None if targets is None else targets[rows])
        if self.constraint.mask is not None:
            part.constraint = replace(self.constraint, mask=self.constraint.mask_for(self.x)[rows])
        return part

    def verdict(self, x_adv: np.ndarray) -> Verdict:
        """Examples that break the constraint are projected onto it first, since an attacker could do the same."""
        x = self.x
        constraint = self.constraint
        if np.shape(x_adv) != x.shape:
            raise UserError(f"The examples have shape {np.shape(x_adv)}, but the images have {x.shape}.")
        x_adv = np.asarray(x_adv, np.float32)
        distance, valid = constraint.measure(x, x_adv)
        x_adv = constraint.project(x, x_adv)
        if self._as_png:
            x_adv = constraint.round_to_8_bits(x, x_adv)
            distance[valid] = constraint.measure(x, x_adv)[0][valid]
        ever_correct = self.clean_correct.sum(-2, keepdims=True) > 0
        if self.goal.targets is None:
            lost = ~ever_correct.any(tuple(range(ever_correct.ndim - 1)))
            x_adv[lost] = x[lost]
        answers = self._draw_labels(x_adv)
        changed = (x_adv != x).any(tuple(range(1, x.ndim)))
        return Verdict(x_adv, distance, valid, answers, self.goal.held(answers, ever_correct, changed))

    def evaluation(self, x_adv: np.ndarray) -> Evaluation:
        verdict = self.verdict(x_adv)
        goal = self.goal
        records = {
            "label": goal.labels,
            "clean_correct": self.clean_correct.sum(0),
            "held": verdict.held.sum(0),
            "distance": verdict.distance,
            "valid": verdict.valid,
        }
        if goal.targets is not None:
            records |= {"target": goal.targets, "target_hit": goal.reached(verdict.answers).sum(0)}
        return Evaluation(records, self.constraint.eps, self.constraint.norm, len(verdict.answers), verdict.x_adv)
