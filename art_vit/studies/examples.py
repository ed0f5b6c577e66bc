"""The picture that a cell keeps for the report."""

import contextlib

import numpy as np

from art_vit.estimators import VisionClassifier
from art_vit.estimators.interface import Classifier
from art_vit.estimators.views import Answers
from art_vit.evaluation import Evaluation
from art_vit.models import UnsupportedModelError


def best_example(
    estimator: Classifier, x: np.ndarray, indices: np.ndarray, result: Evaluation
) -> dict[str, np.ndarray]:
    """The image on which the attack did most. `indices` are the images' places in the data."""
    assert result.x_adv is not None
    row = int(np.argmax(result.records["clean_correct"] - result.records["held"]))
    pair = np.stack([x[row], result.x_adv[row]])
    example = {"row": np.array(row), "image": indices[row], "clean": pair[0].astype(np.float16)}
    example |= {"change": (pair[1] - pair[0]).astype(np.float16), "answers": Answers(estimator).labels(pair, 1)}
    if isinstance(estimator, VisionClassifier) and estimator.has_attention:
        # A transformer of no known family has results all the same, only no map.
        with contextlib.suppress(UnsupportedModelError):
            example["rollout"] = estimator.attention_rollout(pair, 1).astype(np.float16)
    return example
