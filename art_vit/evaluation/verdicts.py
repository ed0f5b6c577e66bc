"""`evaluate`: run an attack, and do not take its word."""

import math
import warnings

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.estimator import BaseEstimator
from numpy.typing import ArrayLike

from art_vit.attacks import QueryAttack
from art_vit.attacks.adapters.checked_art import plain_progress
from art_vit.attacks.adapters.stock import declaration_of, stated_declaration
from art_vit.errors import UserError
from art_vit.estimators.inputs import checked_images, real_classes
from art_vit.estimators.precision import full_precision
from art_vit.evaluation.attack_checks import check_attack
from art_vit.evaluation.faults import void_reasons
from art_vit.evaluation.intervals import is_near_chance
from art_vit.evaluation.judging import Judge
from art_vit.evaluation.judging import drawn_labels as drawn_labels
from art_vit.evaluation.results import Evaluation
from art_vit.plurals import counted
from art_vit.randomness import seeded
from art_vit.threats.constraint import GREY_LEVELS, Constraint, radius_text
from art_vit.threats.geometry import norm_order
from art_vit.threats.goal import Goal

_LARGEST_NORMALISED = 32


class EvaluationWarning(UserWarning):
    """A figure may not mean what it seems to."""


def evaluate(
    estimator: BaseEstimator,
    attack: EvasionAttack,
    x: np.ndarray,
    y: ArrayLike,
    *,
    eps: float | None = None,
    norm: object = None,
    draws: int = 10,
    seed: int | None = None,
    targets: ArrayLike | None = None,
    as_png: bool = False,
    batch_size: int = 64,
    mask: ArrayLike | None = None,
) -> Evaluation:
    """Run any ART attack, and judge its examples on `estimator`, which need not be the attack's own.

    A few images on which the attack failed are then checked. Where it failed for a reason that another attacker would
    get around, the result's `void` says so.

    :param y: The true labels, also for a targeted attack.
    :param eps: The radius. By default the attack's, and required where it has none.
    :param norm: By default the attack's.
    :param draws: The fresh passes over each clean image and each example.
    :param seed: Fixes the defences' draws and the global generators that stock attacks read, for this call alone.
    :param targets: The target classes of a targeted attack.
    :param as_png: Round the examples to 8 bits first, inside the radius, as saving them would.
    :param mask: Non-zero where pixels may change, for one image or for each.
    """
    x = checked_images(estimator, x)
    goal = Goal.of(estimator, len(x), y, targets)
    constraint = constraint_of(attack, estimator, eps, norm, mask)
    if bool(getattr(attack, "targeted", False)) != (targets is not None):
        raise UserError(
            "Pass `targets` if the attack is targeted, and leave it out if it is not. `y` always holds the true labels."
        )
    with seeded(seed, "clean"):
        bench = Judge.of(estimator, x, goal, constraint, draws=draws, batch_size=batch_size, as_png=as_png)
    with seeded(seed, "attack"):
        x_adv = craft(attack, bench, batch_size)
    with seeded(seed, "verdict"):
        result = bench.evaluation(x_adv)
    result.records |= check_attack(attack, bench, x_adv, result.held, batch_size)
    if isinstance(attack, QueryAttack) and len(x):
        result.records["queries"] = attack.queries
        result.records["first_success"] = attack.first_success
        if attack.estimator is estimator:
            result.records["attacker_succeeded"] = attack.succeeded & result.records["valid"]
    review(result, real_classes(estimator), own_radius(attack))
    result.warnings += attack_warnings(estimator, attack) + radius_warnings(constraint, x)
    for text in result.warnings:
        warnings.warn(text, EvaluationWarning, stacklevel=2)
    return result


def judge(
    estimator: BaseEstimator,
    x: np.ndarray,
    x_adv: np.ndarray,
    y: ArrayLike,
    *,
    eps: float,
    norm: object = np.inf,
    draws: int = 10,
    seed: int | None = None,
    targets: ArrayLike | None = None,
    as_png: bool = False,
    batch_size: int = 64,
    mask: ArrayLike | None = None,
) -> Evaluation:
    """The verdict on examples that exist already. It cannot check the attack that made them, as `evaluate` does.

    An example that breaks the radius, the range or the mask is projected back first. Where the clean image is never
    right it stands in for the example, since no untargeted attacker would spoil that. The result's `x_adv` holds the
    images that were judged.
    """
    x = checked_images(estimator, x)
    goal = Goal.of(estimator, len(x), y, targets)
    constraint = Constraint.of(estimator, eps, norm, mask)
    with seeded(seed, "clean"):
        bench = Judge.of(estimator, x, goal, constraint, draws=draws, batch_size=batch_size, as_png=as_png)
    with seeded(seed, "verdict"):
        result = review(bench.evaluation(x_adv), real_classes(estimator), eps)
    result.warnings += radius_warnings(constraint, x)
    return result


def constraint_of(
    attack: EvasionAttack, estimator: BaseEstimator, eps: float | None, norm: object, mask: ArrayLike | None = None
) -> Constraint:
    """The attack's own norm and radius, where the caller gives none."""
    name = type(attack).__name__
    declaration = declaration_of(attack)
    if not declaration.norms and norm is None:
        raise UserError(
            f"{name} changes a few pixels or moves the image (L0, or no norm at all), so an L∞, L2 or L1 radius does "
            "not describe it. To judge its examples inside such a radius anyway, pass `eps` and `norm`."
        )
    if mask is not None and stated_declaration(attack) and not declaration.takes_mask:
        raise UserError(f"{name} does not obey a `mask`. Use an attack that does, such as PGD.")
    own_norm = norm_order(getattr(attack, "norm", declaration.norms[0])) if declaration.norms else None
    order = own_norm if norm is None else norm_order(norm)
    if eps is None and order == own_norm:
        eps = own_radius(attack)
    if eps is None or np.ndim(eps):
        raise UserError(
            f"{name} has no radius of its own in this norm. Pass the radius as `eps`, and its norm as `norm`."
        )
    return Constraint.of(estimator, eps, order, mask)


def own_radius(attack: EvasionAttack) -> float | None:
    return getattr(attack, "eps", None) if declaration_of(attack).has_radius else None


def craft(attack: EvasionAttack, bench: Judge, batch_size: int) -> np.ndarray:
    """The attack's examples. Where it breaks down for want of a gradient, the images, which the checks then void."""
    x = bench.x
    declaration = declaration_of(attack)
    constraint = bench.constraint
    options = {} if constraint.mask is None else {"mask": constraint.mask_for(x).astype(np.float32)}
    if not len(x):
        return x.copy()
    try:
        with full_precision(not declaration.half_precision), plain_progress():
            return np.asarray(attack.generate(x.copy(), bench.goal.one_hot(attack.estimator.nb_classes), **options))
    except (ValueError, FloatingPointError, RuntimeError) as error:
        if declaration.takes_gradients and "grad" in str(error).lower():
            held = bench.clean_correct.reshape(-1, len(x)).mean(0)
            if void_reasons(check_attack(attack, bench, x, held, batch_size)):
                return x.copy()
        raise


def review(result: Evaluation, nb_classes: int, attack_eps: float | None) -> Evaluation:
    """Fill in `void` and `warnings` from the records. `attack_eps` is the attack's own radius, if it has one."""
    result.void = void_reasons(result.records)
    result.warnings = [*void_warnings(result.void), *record_warnings(result, nb_classes, attack_eps)]
    return result


def void_warnings(reasons: list[str]) -> list[str]:
    return [f"This figure is void, so do not quote it. {reason}" for reason in reasons]


def attack_warnings(estimator: BaseEstimator, attack: EvasionAttack) -> list[str]:
    """What speaks against using this attack on this estimator."""
    seeks_agreement = declaration_of(attack).passes_rejections and attack.estimator is estimator
    if getattr(estimator, "reject_class", None) is None or seeks_agreement or getattr(attack, "targeted", False):
        return []
    return [
        "This attack stops once the members of the ensemble disagree. The ensemble then rejects the image, and a "
        "rejection counts as a failed attack, so robust accuracy is too high. Run BalancedSAGA on the ensemble, which "
        "pushes all members to one wrong class."
    ]


def radius_warnings(constraint: Constraint, x: np.ndarray | None = None) -> list[str]:
    """Whether the radius seems to be in other units than the pixels. `x` shows them where no range is stated."""
    span = constraint.span
    eps = constraint.eps
    if not math.isfinite(span) and x is not None and np.abs(x).max(initial=0) > _LARGEST_NORMALISED:
        span = float(GREY_LEVELS)
    level = span / GREY_LEVELS
    is_spread_thin = x is not None and span > 1 and eps / math.prod(x.shape[1:]) ** (1 / constraint.norm) < level / 10
    if (
        not math.isfinite(level)
        or not eps
        or not (eps < level * (1 - 1e-5) or (is_spread_thin and constraint.norm == 2))
    ):
        return []
    return [
        f"The {constraint} is {'' if eps < level else 'for each pixel '}less than one grey level, which is {level:.4g} "
        f"for these pixels. A radius is in the units of the images. If you meant {eps:.4g} of the pixel range, pass "
        f"{eps * span:.4g}."
        if span > 1
        else f"The {constraint} is less than one grey level, so the examples would not survive saving in 8 bits."
    ]


def warn_of_radius(constraint: Constraint, x: np.ndarray) -> None:
    for text in radius_warnings(constraint, x):
        warnings.warn(text, EvaluationWarning, stacklevel=3)


def record_warnings(result: Evaluation, nb_classes: int, attack_eps: float | None) -> list[str]:
    """What the records say against the figures."""
    records = result.records
    found = []
    radius = radius_text(result.eps, result.norm)
    clean = result.shares["clean_accuracy"]
    if is_near_chance(clean.value, clean.count, nb_classes):
        found.append(f"Clean accuracy is {clean.value:.1%}, near chance. Check the labels and the normalisation.")
    # An attack that minimises distance is expected to end outside the radius on robust images.
    if attack_eps is not None and result.nb_projected:
        found.append(
            f"{result.nb_projected} of {counted(clean.count, 'example')} lay outside the {radius}, the pixel range or "
            "the mask. Such examples are projected back inside before they are judged."
        )
    elif records["distance"].any() and not records["valid"][records["distance"] > 0].any():
        found.append(
            f"No example lies within the {radius}, so all were projected onto it. Check that the attack works in this "
            "norm, and that it has enough queries or steps."
        )
    tried = records["distance"][records["clean_correct"] > 0]
    if len(tried) >= 4 and result.eps > 0 and not tried.any():
        found.append("The attack changed no image. Check its settings, and try another attack, such as `Square`.")
    return found
