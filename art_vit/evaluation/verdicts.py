"""`evaluate`: run an attack, and do not take its word."""

import warnings
from typing import Any

import numpy as np
from art.attacks import EvasionAttack, evasion

from art_vit.attacks import BalancedSAGA
from art_vit.attacks.geometry import norm_order
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.checks import check_count, check_number
from art_vit.estimators.inputs import REJECTED, checked_images, class_indices, real_classes
from art_vit.estimators.precision import full_precision
from art_vit.estimators.views import Answers
from art_vit.evaluation.intervals import share
from art_vit.evaluation.results import Evaluation, radius_text
from art_vit.randomness import seeded

_L2_ATTACKS = (evasion.BoundaryAttack, evasion.CarliniL2Method, evasion.DeepFool, evasion.SimBA, evasion.ZooAttack)
_FIXED_STEP_ATTACKS = (evasion.FastGradientMethod, evasion.ProjectedGradientDescent)


class EvaluationWarning(UserWarning):
    """A figure may not mean what it seems to."""


def evaluate(
    estimator: Any,
    attack: EvasionAttack,
    x: np.ndarray,
    y: np.ndarray,
    *,
    eps: float | None = None,
    norm: Any = None,
    draws: int = 10,
    seed: int | None = None,
    targets: np.ndarray | None = None,
    as_png: bool = False,
    batch_size: int = 64,
) -> Evaluation:
    """Run any ART attack, check its examples, and judge them on `estimator`, which need not be the attack's own.

    :param y: The true labels, also for a targeted attack.
    :param eps: The radius. By default the attack's, and required where it has none.
    :param norm: By default the attack's, or else L∞.
    :param draws: The fresh passes over each clean image and each example.
    :param seed: Fixes the defences' draws and the global generators that stock attacks read, for this call alone.
    :param targets: The target classes of a targeted attack.
    :param as_png: Round the examples to 8 bits first, inside the radius, as saving them would.
    """
    x = checked_images(estimator, x)
    labels = class_indices(y, real_classes(estimator), len(x))
    eps, order = _radius(attack, eps, norm)
    check_count("draws", draws)
    check_count("batch_size", batch_size)
    if bool(getattr(attack, "targeted", False)) != (targets is not None):
        raise ValueError("A targeted attack, and no other, needs `targets`. `y` always holds the true labels.")
    if as_png and estimator.clip_values is None:
        raise ValueError("`as_png` needs the estimator's `clip_values`, to know the 256 levels.")
    goals = labels if targets is None else class_indices(targets, real_classes(estimator), len(x))
    # Other libraries' attacks may stop right at the boundary, where half precision is not to be trusted.
    careful = type(attack).__module__.startswith("art_vit.attacks") and not isinstance(attack, evasion.GeoDA)
    exact = not (careful or isinstance(attack, (QueryAttack, *_FIXED_STEP_ATTACKS)))
    one_hot = (goals[:, None] == np.arange(attack.estimator.nb_classes)).astype(np.float32)
    with seeded(seed, "attack"), full_precision(exact):
        x_adv = attack.generate(x.copy(), one_hot) if len(x) else x.copy()
    settings: dict[str, Any] = {"eps": eps, "norm": order, "draws": draws, "seed": seed, "batch_size": batch_size}
    result = judge(estimator, x, x_adv, labels, targets=None if targets is None else goals, as_png=as_png, **settings)
    if isinstance(attack, QueryAttack) and len(x):
        result.records["queries"], result.records["first_success"] = attack.queries, attack.first_success
        if attack.estimator is estimator:
            result.records["attacker_succeeded"] = attack.succeeded & result.records["valid"]
    result.warnings = record_warnings(result, real_classes(estimator), getattr(attack, "eps", None))
    result.warnings += attack_warnings(estimator, attack)
    for text in result.warnings:
        warnings.warn(text, EvaluationWarning, stacklevel=2)
    return result


def judge(
    estimator: Any,
    x: np.ndarray,
    x_adv: np.ndarray,
    y: np.ndarray,
    *,
    eps: float,
    norm: Any = np.inf,
    draws: int = 10,
    seed: int | None = None,
    targets: np.ndarray | None = None,
    as_png: bool = False,
    batch_size: int = 64,
) -> Evaluation:
    """The verdict on examples that exist already.

    The clean image stands in for an example that breaks the radius or the range, and where the clean image is never
    right, since no untargeted attacker would spoil that. The result's `x_adv` holds the images that were judged.
    """
    x, order = checked_images(estimator, x), norm_order(norm)
    labels = class_indices(y, real_classes(estimator), len(x))
    check_number("eps", eps)
    if np.shape(x_adv) != x.shape:
        raise ValueError(f"The examples have shape {np.shape(x_adv)}, but the images have {x.shape}.")
    x_adv = np.array(x_adv, np.float32)
    distance, valid = _measure(estimator, x, x_adv, eps, order)
    if as_png:
        x_adv[valid] = _to_8_bits(estimator, x[valid], x_adv[valid], eps, order)
        distance, valid = _measure(estimator, x, x_adv, eps, order)
    with seeded(seed, "clean"):
        clean_correct = (drawn_labels(estimator, x, draws, batch_size) == labels).sum(0)
    unused = ~valid | ((clean_correct == 0) & (targets is None))
    x_adv[unused] = x[unused]
    with seeded(seed, "verdict"):
        answers = drawn_labels(estimator, x_adv, draws, batch_size)
    held = (answers == labels) | ((answers == REJECTED) & ~unused & (distance > 0))
    held &= unused | (clean_correct > 0)
    records = {
        "label": labels,
        "clean_correct": clean_correct,
        "held": held.sum(0),
        "distance": distance,
        "valid": valid,
    }
    if targets is not None:
        records["target"] = class_indices(targets, real_classes(estimator), len(x))
        records["target_hit"] = (answers == records["target"]).sum(0)
    return Evaluation(records, float(eps), order, draws, x_adv)


def drawn_labels(estimator: Any, x: np.ndarray, draws: int, batch_size: int) -> np.ndarray:
    """Verdicts (draws, N) in float32. One pass stands for all only where the model is certain to repeat itself."""
    check_count("draws", draws)
    answers = Answers(estimator)
    passes = [answers.labels(x, batch_size) for _ in range(1 if answers.is_deterministic else draws)]
    return np.broadcast_to(np.stack(passes), (draws, len(x)))


def attack_warnings(estimator: Any, attack: EvasionAttack) -> list[str]:
    """What speaks against using this attack on this estimator."""
    seeks_agreement = isinstance(attack, QueryAttack | BalancedSAGA) and attack.estimator is estimator
    if getattr(estimator, "reject_class", None) is None or seeks_agreement or getattr(attack, "targeted", False):
        return []
    return [
        "This attack is content with a rejection, which counts as a failure, so it overstates a consensus ensemble's "
        "robustness. Run BalancedSAGA on the ensemble, which pushes all members to one wrong class."
    ]


def record_warnings(result: Evaluation, nb_classes: int, attack_eps: Any) -> list[str]:
    """What the records say against the figures. `attack_eps` is the attack's own radius, if it has one."""
    records, found = result.records, []
    clean = share(records["clean_correct"] / result.draws)
    if clean.count >= 20 and clean.value <= min(2 / nb_classes + 0.02, 1 / nb_classes + 0.1):
        found.append(f"Clean accuracy is {clean.value:.1%}, near chance. Check the labels and the normalisation.")
    # An attack that minimises distance is expected to end outside the radius on robust images.
    if attack_eps is not None and not records["valid"].all():
        found.append(
            f"{(~records['valid']).sum()} of {clean.count} examples break the {radius_text(result.eps, result.norm)} "
            "or the pixel range, and count as failed attacks."
        )
    elif records["distance"].any() and not records["valid"][records["distance"] > 0].any():
        found.append(
            f"No example keeps to the {radius_text(result.eps, result.norm)}, so all count as failed attacks. "
            "Check that this is the attack's norm, and that its budget is enough."
        )
    tried = records["distance"][records["clean_correct"] > 0]
    if len(tried) >= 4 and result.eps > 0 and not tried.any():
        found.append("The attack changed no image. If it needs gradients, they may be zero: try `BPDA` or `Square`.")
    return found


def _radius(attack: EvasionAttack, eps: float | None, norm: Any) -> tuple[float, float]:
    own_norm = norm_order(getattr(attack, "norm", 2 if isinstance(attack, _L2_ATTACKS) else np.inf))
    order = own_norm if norm is None else norm_order(norm)
    if eps is None:
        eps = getattr(attack, "eps", None) if order == own_norm else None
    if eps is None or np.ndim(eps):
        raise ValueError(f"{type(attack).__name__} has no radius of its own in this norm. Pass `eps`, and its `norm`.")
    check_number("eps", eps)
    return float(eps), order


def _measure(
    estimator: Any, x: np.ndarray, x_adv: np.ndarray, eps: float, order: float
) -> tuple[np.ndarray, np.ndarray]:
    pairs = zip(x, x_adv, strict=True)
    distance = np.array([np.linalg.norm((new - old.astype(float)).ravel(), order) for old, new in pairs])
    low, high = (-np.inf, np.inf) if estimator.clip_values is None else estimator.clip_values
    slack = 1e-6 * max(1.0, float(x.max(initial=0)), -float(x.min(initial=0)))
    # The clean image may itself lie a rounding error outside the range.
    in_range = (x_adv >= np.minimum(low, x) - slack) & (x_adv <= np.maximum(high, x) + slack)
    return distance, (distance <= eps * (1 + 1e-5) + slack) & in_range.all(axis=tuple(range(1, x.ndim)))


def _to_8_bits(estimator: Any, x: np.ndarray, x_adv: np.ndarray, eps: float, order: float) -> np.ndarray:
    low, high = estimator.clip_values
    levels = (x_adv.astype(float) - low) / (high - low) * 255
    towards_clean = np.where(x_adv > x, np.floor(levels + 1e-3), np.ceil(levels - 1e-3))
    nearest, safe = (
        (values / 255 * (high - low) + low).astype(np.float32) for values in (levels.round(), towards_clean)
    )
    if order == np.inf:
        return np.where(np.abs(nearest - x) <= eps * (1 + 1e-5), nearest, safe)
    fits = _measure(estimator, x, nearest, eps, order)[1]
    return np.where(fits.reshape(-1, *[1] * (x.ndim - 1)), nearest, safe)
