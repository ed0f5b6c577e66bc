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
    :param clean_answers: The answers to `x`, where they are known already.
    """

    def __init__(
        self,
        draw_labels: DrawLabels,
        x: np.ndarray,
        goal: Goal,
        constraint: Constraint,
        as_png: bool = False,
        clean_answers: np.ndarray | None = None,
    ) -> None:
        self.x = x
        self.goal = goal
        self.constraint = constraint
        self._draw_labels = draw_labels
        self._as_png = as_png
        self.clean_correct = goal.correct(draw_labels(x) if clean_answers is None else clean_answers)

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
        constraint.check_units(x)
        draw_labels = partial(drawn_labels, estimator, draws=draws, batch_size=batch_size)
        return cls(draw_labels, x, goal, constraint, as_png or getattr(estimator, "quantised", False))

    def only(self, rows: np.ndarray) -> Self:
        """The same judge, for some of its images."""
        part = copy.copy(self)
        part.x = self.x[rows]
        part.clean_correct = self.clean_correct[..., rows]
        part.goal = self.goal.only(rows)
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
        if self.goal.targets is None:
            never_correct = ~self.clean_correct.any(tuple(range(self.clean_correct.ndim - 1)))
            x_adv[never_correct] = x[never_correct]
        answers = self._draw_labels(x_adv)
        return Verdict(x_adv, distance, valid, answers, self._held(x_adv, answers))

    def evaluation(self, x_adv: np.ndarray) -> Evaluation:
        verdict = self.verdict(x_adv)
        records = self.records(verdict.x_adv, verdict.answers) | {"distance": verdict.distance, "valid": verdict.valid}
        return Evaluation(records, self.constraint.change, len(verdict.answers), verdict.x_adv)

    def records(self, x_adv: np.ndarray, answers: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of an `Evaluation`, from examples that a verdict has returned and the answers to them."""
        goal = self.goal
        distance, valid = self.constraint.measure(self.x, x_adv)
        records = {
            "label": goal.labels,
            "clean_correct": self.clean_correct.sum(0),
            "held": self._held(x_adv, answers).sum(0),
            "distance": distance,
            "valid": valid,
        }
        if goal.targets is not None:
            records |= {"target": goal.targets, "target_hit": goal.reached(answers).sum(0)}
        return records

    def _held(self, x_adv: np.ndarray, answers: np.ndarray) -> np.ndarray:
        changed = (x_adv != self.x).any(tuple(range(1, x_adv.ndim)))
        return self.goal.held(answers, self.clean_correct.sum(-2, keepdims=True) > 0, np.asarray(changed))


def commonest(answers: np.ndarray) -> np.ndarray:
    """Each image's most frequent answer, from the answers (draws, N)."""
    agreeing = (answers[:, None] == answers[None]).sum(1)
    return answers[agreeing.argmax(0), np.arange(answers.shape[1])]
