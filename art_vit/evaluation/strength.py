"""Choosing a defence's strength, and comparing defences at equal clean accuracy (Gu et al., figures 3 to 8)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from art.attacks import EvasionAttack

from art_vit.checks import check_choice, check_number
from art_vit.defences.building import DefenceKind, RangeLike, build_defence, range_of
from art_vit.defences.foreign import with_gradient
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.inputs import checked_images, class_indices, image_size
from art_vit.estimators.training import Images
from art_vit.evaluation.audits import audit
from art_vit.evaluation.intervals import Share, share
from art_vit.evaluation.judging import drawn_labels
from art_vit.evaluation.results import Evaluation
from art_vit.evaluation.verdicts import evaluate
from art_vit.portable.images import pixel_span
from art_vit.randomness import seeded

_READ_AT_ONCE = 256
MakeAttack = Callable[[VisionClassifier], EvasionAttack]


@dataclass
class Setting:
    """One defence at one strength. `strength` is None for no defence, and `result` is None until it is attacked."""

    kind: DefenceKind
    strength: float | None
    classifier: VisionClassifier
    clean_accuracy: Share
    undefended_accuracy: Share
    result: Evaluation | None = None


def clean_accuracy(
    classifier: Any, x: Images, y: np.ndarray, *, draws: int = 3, seed: int | None = 0, batch_size: int = 64
) -> Share:
    """`x` is read in batches, so it may be larger than memory."""
    labels = class_indices(y, classifier.nb_classes, len(x))
    right = [np.zeros(0)]
    with seeded(seed, "clean accuracy"):
        for start in range(0, len(x), _READ_AT_ONCE):
            indices = np.arange(start, min(start + _READ_AT_ONCE, len(x)))
            answers = drawn_labels(classifier, checked_images(classifier, x[indices]), draws, batch_size)
            right.append((answers == labels[indices]).mean(0))
    return share(np.concatenate(right))


def strongest_setting(
    classifier: VisionClassifier,
    kind: DefenceKind,
    x: Images,
    y: np.ndarray,
    *,
    max_drop: float,
    draws: int = 3,
    seed: int | None = 0,
    strength_range: RangeLike | None = None,
    batch_size: int = 64,
    **options: Any,
) -> Setting:
    """The strongest setting of a defence, such as `PatchDrop`, that costs at most `max_drop` of clean accuracy.

    It bisects over the defence's whole range, and so assumes that accuracy falls with strength.
    If the weakest costs too much, `strength` is None. `options` go to the defence.

    The result's accuracies are those of `x`, on which it was chosen. Give about 2,000 images: with a few hundred,
    the cost on other images can miss `max_drop` by several points.

    :param max_drop: In 0…1, so 0.02 is two points.
    :param strength_range: The weakest and the strongest setting. By default those that the defence declares.
    """
    check_number("max_drop", max_drop, 0, 1, below=True)
    if not len(x):
        raise UserError("There are no images to measure clean accuracy on.")
    ladder = range_of(kind, strength_range).ladder(min(image_size(classifier)), pixel_span(classifier))
    plain = classifier.with_defences(None)
    undefended = clean_accuracy(plain, x, y, draws=draws, seed=seed, batch_size=batch_size)
    best = Setting(kind, None, plain, undefended, undefended)
    low = 0
    high = len(ladder)
    while low < high:
        middle = (low + high) // 2
        defended = _defended(classifier, kind, ladder[middle], **options)
        accuracy = clean_accuracy(defended, x, y, draws=draws, seed=seed, batch_size=batch_size)
        if undefended.value - accuracy.value <= max_drop + 1e-9:
            best = Setting(kind, ladder[middle], defended, accuracy, undefended)
            low = middle + 1
        else:
            high = middle
    return best


def trade_off(
    classifier: VisionClassifier,
    kind: DefenceKind,
    make_attack: MakeAttack | None,
    x: np.ndarray,
    y: np.ndarray,
    *,
    strengths: Sequence[float] | None = None,
    clean: tuple[Images, np.ndarray] | None = None,
    seed: int | None = 0,
    strength_range: RangeLike | None = None,
    **evaluation: Any,
) -> list[Setting]:
    """Clean and robust accuracy with no defence, and at each strength: by default five over its usual range.

    :param kind: A defence's class, or with `strengths` or `strength_range`, any function from a strength to defences.
    :param make_attack: As for `compare_defences`, and so is `evaluation`.
    :param clean: A larger set of images and labels, for clean accuracy.
    """
    curve: list[Setting] = []
    if strengths is None:
        strengths = range_of(kind, strength_range).spread(5, min(image_size(classifier)), pixel_span(classifier))
    elif strength_range is not None:
        raise UserError("Give either a list of `strengths` or a `strength_range`, but not both.")
    for strength in [None, *strengths]:
        defended = classifier.with_defences(None) if strength is None else _defended(classifier, kind, strength)
        accuracy = clean_accuracy(defended, *(clean or (x, y)), seed=seed)
        result = _attacked(defended, make_attack, x, y, seed=seed, **evaluation)
        curve.append(
            Setting(kind, strength, defended, accuracy, curve[0].clean_accuracy if curve else accuracy, result)
        )
    return curve


def compare_defences(
    classifier: VisionClassifier,
    kinds: Sequence[DefenceKind],
    make_attack: MakeAttack | None = None,
    x: np.ndarray | None = None,
    y: np.ndarray | None = None,
    *,
    max_drop: float,
    clean: tuple[Images, np.ndarray] | None = None,
    seed: int | None = 0,
    strength_ranges: Mapping[DefenceKind, RangeLike] | None = None,
    **evaluation: Any,
) -> list[Setting]:
    """Each defence at its `strongest_setting`, the most robust first. Results that failed a check come last.

    :param make_attack: From a defended classifier to the attack to rank by. `evaluation` then goes to `evaluate`. With
        None, the ranking is by the worst case against an attacker who sends queries, and `evaluation` goes to `audit`,
        so give `eps`. Of several `threat_models`, the lowest figure counts.
    :param strength_ranges: For defences that declare none, the weakest and the strongest setting.
    """
    if x is None or y is None:
        raise UserError("Give the images as `x` and their labels as `y`.")
    ranges = {kind: range_of(kind, (strength_ranges or {}).get(kind)) for kind in kinds}
    for kind in strength_ranges or {}:
        check_choice("strength_ranges", kind, kinds)
    ranked = []
    for kind in kinds:
        setting = strongest_setting(
            classifier, kind, *(clean or (x, y)), max_drop=max_drop, seed=seed, strength_range=ranges[kind]
        )
        result = _attacked(setting.classifier, make_attack, x, y, seed=seed, **evaluation)
        ranked.append(((result.failed_a_check, -result.robust_accuracy), replace(setting, result=result)))
    return [setting for _, setting in sorted(ranked, key=lambda pair: pair[0])]


def _attacked(
    classifier: VisionClassifier, make_attack: MakeAttack | None, x: np.ndarray, y: np.ndarray, **settings: Any
) -> Evaluation:
    if make_attack is not None:
        return evaluate(classifier, make_attack(classifier), x, y, **settings)
    found = audit(classifier, x, y, **{"threat_models": ["queries"], "every_attack": False, **settings})
    return min((each.worst_case for each in found.threat_models.values()), key=lambda each: each.robust_accuracy)


def _defended(classifier: VisionClassifier, kind: DefenceKind, strength: float, **options: Any) -> VisionClassifier:
    images = {"clip_values": classifier.clip_values, "channels_first": classifier.channels_first}
    made = build_defence(kind, strength, **images | options)
    steps = made if isinstance(made, list | tuple) else [made]
    return classifier.with_defences([with_gradient(step, classifier.input_shape, classifier.device) for step in steps])
