"""Attacking held-out images during training, to keep the best weights and to stop a collapse."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from art_vit.attacks.gradient.rival_descent import RivalDescent
from art_vit.estimators.classifier import VisionClassifier
from art_vit.evaluation import Evaluation, EvaluationWarning, evaluate
from art_vit.threats import Ball
from art_vit.training.checkpoints import Weights, copied_weights


class Effort(NamedTuple):
    runs: int
    draws: int


QUICK = Effort(runs=1, draws=4)
THOROUGH = Effort(runs=3, draws=10)
_STEPS = 10


@dataclass
class Examination:
    """Images that do not train, and the attack on them."""

    x: np.ndarray
    labels: np.ndarray
    eps: float
    norm: float
    batch_size: int
    seed: int

    def of(self, classifier: VisionClassifier, effort: Effort = THOROUGH) -> Evaluation:
        settings: dict[str, Any] = {"max_iter": _STEPS, "nb_draws": effort.draws, "batch_size": self.batch_size}
        attack = RivalDescent(classifier, self.eps, self.norm, effort.runs, **settings)
        with warnings.catch_warnings():
            # A new head starts near chance, for one. The result keeps its warnings, and the last one's are printed.
            warnings.simplefilter("ignore", EvaluationWarning)
            return evaluate(
                classifier, attack, self.x, self.labels, draws=effort.draws, seed=self.seed, batch_size=self.batch_size
            )

    def described(self, classifier: VisionClassifier) -> str:
        runs = min(THOROUGH.runs, classifier.nb_classes - 1)
        rivals = f"each of the {runs} nearest wrong classes" if runs > 1 else "the wrong class"
        averaged = "" if classifier.is_deterministic else f", each step averaging {THOROUGH.draws} gradients"
        defended = ", with the defences on" if classifier.defences else ""
        return f"{_STEPS} steps of PGD towards {rivals}, {Ball(self.eps, self.norm)}{averaged}{defended}"


class Check(NamedTuple):
    """The held-out accuracies after a number of steps."""

    step: int
    clean_accuracy: float
    robust_accuracy: float


class Watch:
    """Keeps the most robust weights. Of two that the held-out images cannot tell apart, it keeps the later."""

    def __init__(self, start: Weights) -> None:
        self.start = self.kept = start
        self.kept_step = 0
        self.checks: list[Check] = []
        self.collapsed = False
        self._peak = np.zeros(0)  # what each image scored in the most robust check

    def note(self, classifier: VisionClassifier, step: int, result: Evaluation) -> None:
        held = result.held
        labels = result.records["label"]
        self.checks.append(Check(step, result.clean_accuracy, result.robust_accuracy))
        # A model that always names the commonest class is robust on that class, and of no use.
        is_useful = result.clean_accuracy > np.bincount(labels).max() / len(labels)
        if is_useful and not result.void and (not len(self._peak) or held.mean() >= self._peak.mean()):
            self._peak = held
        if len(self._peak):
            fall = standard_errors_below(held, self._peak)
            peak = self._peak.mean()
            self.collapsed = bool(fall > 2 and held.mean() < min(peak / 2, peak - 0.1))
            if fall > 1 or not is_useful:
                return
        self.kept = copied_weights(classifier)
        self.kept_step = step

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "checks": list(map(tuple, self.checks)), "_peak": torch.tensor(self._peak)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, checks=[Check(*check) for check in state["checks"]], _peak=state["_peak"].numpy())


def standard_errors_below(held: np.ndarray, reference: np.ndarray) -> float:
    """How clearly `held` is the worse of two results on the same images."""
    losses = reference - held
    return float(losses.sum() / math.sqrt(np.square(losses).sum())) if losses.any() else 0.0
