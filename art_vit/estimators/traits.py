"""What kind of model this is, from asking it. Its class and its name say nothing that can be trusted."""

import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from art_vit.estimators.base import has_own_predict
from art_vit.estimators.consistency import watching
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import clip_bounds, in_batches, real_classes, to_tensor
from art_vit.estimators.interface import Classifier
from art_vit.estimators.precision import full_precision
from art_vit.estimators.repeatability import probe_images
from art_vit.estimators.scores import AsLogits, are_labels, margins, same_answers
from art_vit.estimators.views import Answers, as_tensor_classifier
from art_vit.randomness import seeded

NB_OBSERVED = 16
_REPEATS = 3
_NB_PROBES = 8


@dataclass(frozen=True)
class Traits:
    """What a model was seen to be.

    :param answers: `"top_k"` also stands for scores that are rounded so far that they tie.
    :param probe_classes: The classes that it gives to images of noise.
    :param why_no_gradients: Empty where it has some. Whether they are of any use shows only under attack.
    """

    is_random: bool
    why_no_gradients: str
    answers: Literal["scores", "top_k", "labels"]
    probe_classes: tuple[int, ...]
    seconds_per_pass: float

    @property
    def has_gradients(self) -> bool:
        return not self.why_no_gradients

    def __str__(self) -> str:
        gives = {"scores": "a score for each class", "top_k": "its top or rounded scores", "labels": "only a label"}
        varies = (
            "Its answers vary from call to call"
            if self.is_random
            else "It gave the same answers when it was asked again"
        )
        return (
            f"The model gives {gives[self.answers]}, and has {'' if self.has_gradients else 'no '}gradients. {varies}."
        )


@watching()
def observe(estimator: Classifier, x: np.ndarray) -> Traits:
    """Ask about a few images several times, and about some of noise."""
    answers = Answers(estimator)
    repeats = []
    seconds = []
    low, high = clip_bounds(estimator, torch.device("cpu"))
    with full_precision():
        for _ in range(_REPEATS):
            start = time.perf_counter()
            batches = to_tensor(x, answers.device).split(_NB_PROBES)
            repeats.append(torch.cat([answers(batch) for batch in batches]).numpy(force=True))
            seconds.append(time.perf_counter() - start)
        probes = answers.labels(probe_images(tuple(estimator.input_shape), low, high, _NB_PROBES).numpy(), _NB_PROBES)
    scores = np.stack(repeats)
    varies = not same_answers(scores[0], scores).all()
    return Traits(
        is_random=varies or (answers.can_be_watched and not answers.is_deterministic),
        why_no_gradients=why_only_queries(estimator) or _why_the_gradient_fails(estimator, x[:2]),
        answers=_kind(np.concatenate(repeats), real_classes(estimator), getattr(estimator, "answers", None)),
        probe_classes=tuple(np.unique(probes).tolist()),
        seconds_per_pass=min(seconds) / len(x),
    )


def why_only_queries(estimator: Classifier) -> str:
    """Why the estimator offers no gradients, or an empty string if it does."""
    why = getattr(estimator, "why_no_gradients", None) or ""
    return f"The model can only be queried. {why}".strip() if has_own_predict(estimator) else ""


def _why_the_gradient_fails(estimator: Classifier, x: np.ndarray) -> str:
    view = as_tensor_classifier(estimator)
    try:
        with full_precision(), differentiating(), seeded(0, "gradient"):
            images = to_tensor(x, view.device).clone().requires_grad_()
            logits = view.logits(images)
            # A gradient that is missing or zero is masked, which the attacks find and report.
            if logits.requires_grad:
                torch.autograd.grad(logits.amax(1).sum(), images, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        return (
            "The model's gradient could not be computed, though an attacker may find a way to do so. The error was: "
            f"{error!s:.200}"
        )
    return ""


def _kind(scores: np.ndarray, nb_classes: int, stated: object) -> Literal["scores", "top_k", "labels"]:
    if are_labels(scores):
        return "labels"
    ties = (np.diff(np.sort(scores[:, :nb_classes]), axis=1) == 0).sum(1)
    # Among many classes a few scores tie by chance, and so do those that are too small for a float.
    is_coarse = np.median(ties) >= max(1, nb_classes / 4) or np.array_equal(scores, scores.round(2))
    return "top_k" if is_coarse or stated == "top_k" else "scores"


@torch.no_grad()
def mean_margins(estimator: Classifier, x: np.ndarray, labels: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
    """How far each image is from a wrong answer. Postprocessors are left out where they can be, as they may mislead."""
    answers = Answers(estimator)
    as_logits = AsLogits()
    found = []
    scores = as_tensor_classifier(estimator).logits if answers.can_be_watched else answers
    batched_labels = torch.tensor(labels, device=answers.device).split(batch_size)
    with full_precision():
        for images, classes in zip(in_batches(x, batch_size, answers.device), batched_labels, strict=True):
            drawn = [margins(as_logits(scores(images)), classes, False, answers.reject_class) for _ in range(draws)]
            found.append(torch.stack(drawn).mean(0).cpu())
    return torch.cat(found).numpy()
