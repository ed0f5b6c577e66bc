"""Choosing a defence's strength, and comparing defences at equal clean accuracy (Gu et al., figures 3 to 8)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from art.attacks import EvasionAttack

from art_vit import defences
from art_vit.checks import check_number
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import checked_images, class_indices
from art_vit.estimators.training import Images
from art_vit.evaluation.intervals import Share, share
from art_vit.evaluation.results import Evaluation
from art_vit.evaluation.verdicts import drawn_labels, evaluate
from art_vit.randomness import seeded

MakeAttack = Callable[[VisionClassifier], EvasionAttack]

_RATES = (defences.PatchPermutation, defences.PatchDrop, defences.AttentionPerturbation, defences.PatchShuffle)
_LARGEST_SIGMA = {defences.SmallNoise: 0.1, defences.ActivationNoise: 0.2, defences.RandomFeatureNoise: 0.2}


@dataclass
class Setting:
    """One defence at one strength. `strength` is None for no defence, and `result` is None until it is attacked."""

    kind: type
    strength: float | None
    classifier: VisionClassifier
    clean_accuracy: Share
    undefended_accuracy: Share
    result: Evaluation | None = None


def paper_strengths(kind: type, image_size: int, count: int = 5) -> list[float]:
    """Strengths over the range of Gu et al.'s appendix C, weakest first. R&P's is scaled from 224 px."""
    if kind is defences.RandomResizePad:
        sizes = np.linspace(218, 160, count) * image_size / 224
        return sorted({int(size) for size in sizes}, reverse=True)
    if kind not in (*_RATES, *_LARGEST_SIGMA):
        raise ValueError(f"{getattr(kind, '__name__', kind)} has no known range. Give the class of a random defence.")
    return np.linspace(*((0.01, 0.1) if kind in _RATES else (0.001, _LARGEST_SIGMA[kind])), count).round(5).tolist()


def clean_accuracy(classifier: Any, x: Images, y: np.ndarray, *, draws: int = 3, seed: int | None = 0) -> Share:
    """`x` is read in batches, so it may be larger than memory."""
    labels, right = class_indices(y, classifier.nb_classes, len(x)), [np.zeros(0)]
    with seeded(seed, "clean accuracy"):
        for start in range(0, len(x), 256):
            indices = np.arange(start, min(start + 256, len(x)))
            right.append(
                (drawn_labels(classifier, checked_images(classifier, x[indices]), draws, 64) == labels[indices]).mean(0)
            )
    return share(np.concatenate(right))


def strongest_setting(
    classifier: VisionClassifier,
    kind: type,
    x: Images,
    y: np.ndarray,
    *,
    max_drop: float,
    draws: int = 3,
    seed: int | None = 0,
    **options: Any,
) -> Setting:
    """The strongest setting of a defence, such as `PatchDrop`, that costs at most `max_drop` of clean accuracy.

    It bisects over strengths 7% apart, far past the paper's range, and so assumes that accuracy falls with strength.
    If the weakest costs too much, `strength` is None. `options` go to the defence.

    :param max_drop: In 0…1, so 0.02 is two points.
    """
    check_number("max_drop", max_drop, 0, 1, below=True)
    if not len(x):
        raise ValueError("There are no images to measure clean accuracy on.")
    side = _image_size(classifier)
    paper_strengths(kind, side)
    if kind is defences.RandomResizePad:
        ladder: list[Any] = list(range(side - 1, side // 4, -1))
    else:
        span = 1.0 if classifier.clip_values is None else float(np.ptp(classifier.clip_values))
        limits = (
            (0.002, 0.9) if kind in _RATES else (0.001 * span, span) if kind is defences.SmallNoise else (0.001, 20)
        )
        ladder = [float(f"{value:.3g}") for value in np.exp(np.arange(np.log(limits[0]), np.log(limits[1]), 0.07))]
    plain = classifier.with_defences(None)
    undefended = clean_accuracy(plain, x, y, draws=draws, seed=seed)
    best, low, high = Setting(kind, None, plain, undefended, undefended), 0, len(ladder)
    while low < high:
        middle = (low + high) // 2
        defended = classifier.with_defences(kind(ladder[middle], **options))
        accuracy = clean_accuracy(defended, x, y, draws=draws, seed=seed)
        if undefended.value - accuracy.value <= max_drop + 1e-9:
            best, low = Setting(kind, ladder[middle], defended, accuracy, undefended), middle + 1
        else:
            high = middle
    return best


def trade_off(
    classifier: VisionClassifier,
    kind: type,
    make_attack: MakeAttack,
    x: np.ndarray,
    y: np.ndarray,
    *,
    strengths: Sequence[float] | None = None,
    clean: tuple[Images, np.ndarray] | None = None,
    seed: int | None = 0,
    **evaluation: Any,
) -> list[Setting]:
    """Clean and robust accuracy with no defence, and at each strength: by default over appendix C's range.

    :param kind: A defence's class, or with `strengths`, any function from a strength to defences.
    :param clean: A larger set of images and labels, for clean accuracy. `evaluation` goes to `evaluate`.
    """
    curve: list[Setting] = []
    for strength in [None, *(paper_strengths(kind, _image_size(classifier)) if strengths is None else strengths)]:
        defended = classifier.with_defences(None if strength is None else kind(strength))
        accuracy = clean_accuracy(defended, *(clean or (x, y)), seed=seed)
        result = evaluate(defended, make_attack(defended), x, y, seed=seed, **evaluation)
        curve.append(
            Setting(kind, strength, defended, accuracy, curve[0].clean_accuracy if curve else accuracy, result)
        )
    return curve


def compare_defences(
    classifier: VisionClassifier,
    kinds: Sequence[type],
    make_attack: MakeAttack,
    x: np.ndarray,
    y: np.ndarray,
    *,
    max_drop: float,
    clean: tuple[Images, np.ndarray] | None = None,
    seed: int | None = 0,
    **evaluation: Any,
) -> list[Setting]:
    """Each defence at its `strongest_setting`, under one attack, the most robust first."""
    settings = [strongest_setting(classifier, kind, *(clean or (x, y)), max_drop=max_drop, seed=seed) for kind in kinds]
    for setting in settings:
        setting.result = evaluate(setting.classifier, make_attack(setting.classifier), x, y, seed=seed, **evaluation)
    return sorted(settings, key=lambda setting: -setting.result.robust_accuracy if setting.result else 0)


def _image_size(classifier: VisionClassifier) -> int:
    return min(classifier.input_shape[1:] if classifier.channels_first else classifier.input_shape[:2])
