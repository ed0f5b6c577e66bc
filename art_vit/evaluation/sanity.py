"""What an audit notes of a model as a whole."""

from typing import Any

import numpy as np

from art_vit.estimators.inputs import real_classes, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import are_probabilities
from art_vit.estimators.views import Answers
from art_vit.evaluation.intervals import paired_p_value
from art_vit.evaluation.results import Evaluation


def model_warnings(estimator: Any, x: np.ndarray) -> list[str]:
    answers = Answers(estimator)
    found = []
    x = x[:16]
    with full_precision():
        first, *others = (answers(to_tensor(x, answers.device)) for _ in range(5))
    if not all(first.allclose(other, atol=1e-4) for other in others):
        found.append(
            "The model's answers vary between passes. An attack that trusts a single answer therefore overstates "
            "robustness. An attacker can also send the same image again and again, until one answer is wrong."
        )
    if answers.can_be_watched and are_probabilities(first):
        found.append(
            "The model returns probabilities. Our attacks take their logarithm, but ART's gradient attacks are "
            "weakened by it. Remove the final softmax."
        )
    if real_classes(estimator) < 3:
        found.append("There are too few classes for the DLR loss, so APGD-DLR is left out.")
    return found


def masking_warnings(queries: Evaluation, white_box: Evaluation) -> list[str]:
    if queries.robust_accuracy < white_box.robust_accuracy and paired_p_value(queries.held, white_box.held) < 0.05:
        return [
            f"Robust accuracy is {queries.robust_accuracy:.1%} under a query attack, but "
            f"{white_box.robust_accuracy:.1%} under a gradient attack, which should be the stronger. The gradients "
            "mislead the attack, so go by the lower figure."
        ]
    return []
