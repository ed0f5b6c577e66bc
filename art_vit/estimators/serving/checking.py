"""Whether an exported file answers as the classifier does."""

import io
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from art_vit.errors import UserError
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.precision import full_precision
from art_vit.estimators.repeatability import are_drawn_alike
from art_vit.estimators.scores import top_classes
from art_vit.estimators.trial import any_images
from art_vit.plurals import counted

_NB_IMAGES = 6
_NB_DRAWS = 16
_BATCH_SIZE = 32
# Of the largest score. Rounding in float32 stays far below it.
_TOLERANCE = 1e-3
# Two answers of one runtime that lie closer than this share of the largest score are the same draw.
SAME_DRAW = 1e-5
# A defence that rounds, or folds as AAA does, now and then turns a difference in the last digit into a jump.
_MOST_JUMPS = 0.02
# Freshness is asked for where the classifier's own draws differ so often that a right file cannot fail by chance.
_CLEARLY_RANDOM = 0.2


class ExportError(UserError):
    """A model cannot be exported, or its file failed the check."""


@dataclass(frozen=True)
class ExportCheck:
    """What the check of a file saw. The accuracies are there if it had labelled images.

    :ivar is_random: Whether the answers were seen to vary, afresh for each image, each call and each process.
    :ivar largest_difference: Between the file's scores and the classifier's, where those do not vary.
    """

    nb_images: int
    is_random: bool
    largest_difference: float | None = None
    accuracy: float | None = None
    file_accuracy: float | None = None

    def __str__(self) -> str:
        if self.is_random:
            lines = [
                "The file draws afresh for each image, each call and each process, and its scores vary as the model's "
                "do."
            ]
        elif self.largest_difference is None:
            lines = [
                "The file's scores vary as the model's do, but too seldom on these images to check that it makes new "
                "random draws each time."
            ]
        else:
            lines = [
                f"On {counted(self.nb_images, 'image')}, the file's scores are within {self.largest_difference:.1e} of "
                "the model's."
            ]
        if self.accuracy is not None:
            lines += [
                f"Clean accuracy on {counted(self.nb_images, 'image')} is {self.file_accuracy:.1%} for the file and "
                f"{self.accuracy:.1%} for the model."
            ]
        return "\n".join(lines)


def check_file(
    content: bytes, suffix: str, classifier: TensorClassifier, x: np.ndarray | None, y: np.ndarray | None
) -> ExportCheck:
    """Run a file's `content` in new processes, and raise `ExportError` unless it answers as the classifier does."""
    images = any_images(classifier, _NB_IMAGES).numpy(force=True) if x is None else x
    few = images[np.linspace(0, len(images) - 1, _NB_IMAGES).round().astype(int)]
    repeated = [np.repeat(image[None], _NB_DRAWS, axis=0) for image in few]
    with full_precision():
        drawn = np.stack([classifier.predict(batch) for batch in repeated])
        expected = classifier.predict(images, _BATCH_SIZE)
    variety = _share_that_differs(drawn, np.roll(drawn, 1, axis=1))
    # A batch of one is among them, since tracers treat that size apart.
    batches = [images[:1], *np.array_split(images[1:], math.ceil(len(images) / _BATCH_SIZE))]
    batches = [batch for batch in batches if len(batch)]
    answers = _run(content, suffix, [*repeated, *(repeated if variety else []), *batches])
    first = np.stack(answers[:_NB_IMAGES])
    found = np.concatenate(answers[-len(batches) :])
    if first.shape != drawn.shape or found.shape != expected.shape or np.isnan(first).any() or np.isnan(found).any():
        raise ExportError("The file returns NaN, or scores of another shape than the model's.")
    largest = None
    if variety or not classifier.is_deterministic:
        ours, theirs = (np.nan_to_num(each.swapaxes(0, 1), neginf=-_scale(drawn)) for each in (drawn, first))
        if not are_drawn_alike(ours, theirs, _TOLERANCE * _scale(drawn)):
            raise ExportError("The file's scores are not distributed as the model's, so a defence has changed.")
    else:
        largest = _check_equal(expected, found, may_jump=_has_processors(classifier))
        _check_equal(drawn[:, 0], first[:, -1], may_jump=_has_processors(classifier))
    is_random = variety >= _CLEARLY_RANDOM
    if is_random:
        repeats = {
            "image": np.roll(first, 1, axis=1),
            "call": np.stack(answers[_NB_IMAGES : 2 * _NB_IMAGES]),
            "process": np.stack(_run(content, suffix, repeated)),
        }
        for unit, again in repeats.items():
            if _share_that_differs(first, again) < variety / 5:
                raise ExportError(f"The file repeats its draws for each {unit}, where the model draws afresh.")
    right = [] if y is None else [_labels(scores, classifier) == y for scores in (expected, found)]
    accuracies = _checked_accuracies(*right) if right else (None, None)
    return ExportCheck(len(images), is_random, largest, *accuracies)


def _labels(scores: np.ndarray, classifier: TensorClassifier) -> np.ndarray:
    return top_classes(classifier._paired(torch.from_numpy(scores))).numpy()


def _has_processors(classifier: TensorClassifier) -> bool:
    members = vars(classifier.model).get("estimators", [])
    return bool(classifier.preprocessing_defences or classifier.postprocessing_defences or members)


def _run(content: bytes, suffix: str, batches: list[np.ndarray]) -> list[np.ndarray]:
    """All goes through pipes, so that a killed export leaves no file behind."""
    questions = io.BytesIO()
    np.savez(questions, np.frombuffer(content, np.uint8), *batches)
    command = [sys.executable, "-P", str(Path(__file__).with_name("run_file.py")), suffix, str(torch.get_num_threads())]
    process = subprocess.run(command, input=questions.getbuffer(), capture_output=True)
    if process.returncode:
        printed = process.stderr.decode(errors="replace").strip() or f"It ended with status {process.returncode}."
        raise ExportError(f"The file does not run in a new process. {printed.splitlines()[-1]:.400}")
    return list(np.load(io.BytesIO(process.stdout)).values())


def _scale(scores: np.ndarray) -> float:
    return float(np.abs(scores[np.isfinite(scores)]).max(initial=0))


def _share_that_differs(first: np.ndarray, second: np.ndarray) -> float:
    return float((~np.isclose(first, second, 0, SAME_DRAW * _scale(first))).any(-1).mean())


def _check_equal(expected: np.ndarray, found: np.ndarray, may_jump: bool) -> float:
    gaps = np.abs(np.nan_to_num(found).astype(float) - np.nan_to_num(expected)).max(1)
    too_far = int((gaps > _TOLERANCE * _scale(expected)).sum())
    if too_far > (math.ceil(_MOST_JUMPS * (len(gaps) - 1)) if may_jump else 0):
        raise ExportError(f"The file's scores differ from the model's by up to {gaps.max():.3g}.")
    return float(gaps.max())


def _checked_accuracies(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """McNemar's test: only the images that one of the two gets right tell them apart."""
    if abs(int(expected.sum()) - int(found.sum())) > 4 * math.sqrt((expected != found).sum()):
        raise ExportError(f"The file's clean accuracy is {found.mean():.1%}, but the model's {expected.mean():.1%}.")
    return float(expected.mean()), float(found.mean())
