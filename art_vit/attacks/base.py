"""What all our attacks share."""

import math
from collections.abc import Mapping
from dataclasses import InitVar, field
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.estimator import BaseEstimator
from numpy.typing import ArrayLike
from torch import Tensor

from art_vit.attacks.settings import Count, Flag, check_settings, with_settings
from art_vit.errors import UserError
from art_vit.estimators.inputs import REJECTED, class_indices, real_classes
from art_vit.estimators.views import Answers
from art_vit.portable.attack import DEFAULT_EPS as DEFAULT_EPS
from art_vit.portable.attack import OfRange as OfRange
from art_vit.portable.images import pixel_span as pixel_span
from art_vit.randomness import derive_seed
from art_vit.threats.geometry import norm_order

LARGEST_COUNT = 10**9
Setting = TypeVar("Setting")
Labels = TypeVar("Labels", np.ndarray, Tensor)


class WrongArgument(UserError, TypeError):
    """A keyword that an attack does not have, or an argument of the wrong type."""


@with_settings
class BaseAttack(EvasionAttack):
    """Checks its settings when it is made, and after each `set_params`. A subclass adds fields `@with_settings`."""

    estimator: InitVar[Any] = field(kw_only=False)
    # An attack with several norms makes this a keyword.
    norm: Any = field(default=np.inf, init=False)
    targeted: Flag = False
    batch_size: Count = 32
    verbose: Flag = True

    def __post_init__(self, estimator: Any) -> None:
        targeted = self.targeted
        # Not the constructor of an ART attack among the bases, which has no `max_iter=None` and may compute from it.
        EvasionAttack.__init__(self, estimator=estimator)
        # ART's constructor has reset it.
        self.targeted = targeted
        self._check_params()

    def _check_other_keyword(self, keyword: str, value: object) -> None:
        """Refuse a keyword that is no setting. An attack with one norm may still be told that norm."""
        name = type(self).__name__
        if keyword != "norm" or not self.declaration.norms:
            raise WrongArgument(f"{name}() got an unexpected keyword argument {keyword!r}")
        check_norm(name, value, (norm_order(self.norm),))

    def _check_params(self) -> None:
        for name in self.attack_params:
            if isinstance(value := getattr(self, name), OfRange):
                setattr(self, name, in_pixels(value, self.estimator))
        check_limits({name: getattr(self, name) for name in self.attack_params})
        # A user's subclass may have a `norm` of its own, which the inherited declaration knows nothing of.
        if self.__dataclass_fields__["norm"].init:
            check_norm(type(self).__name__, self.norm, self.declaration.norms)
        check_settings(self)


# The field's default would hide ART's property of this name.
del BaseAttack.targeted


@with_settings
class StickerAttack(BaseAttack):
    """An attack that paints one square, whose side is `sticker` pixels."""

    sticker: Count = field(default=32, kw_only=False)


def in_pixels(value: Setting, estimator: BaseEstimator) -> Setting | float:
    """A share of the range in the units of the estimator's images. Any other value stays as it is."""
    return value * pixel_span(estimator) if isinstance(value, OfRange) else value


def check_limits(settings: Mapping[str, object]) -> None:
    """Refuse a count of queries, steps or samples that no run could finish."""
    for name, value in settings.items():
        if name != "seed" and isinstance(value, Integral) and int(value) > LARGEST_COUNT:
            raise UserError(f"`{name}` must be at most {LARGEST_COUNT:,}.")


def check_norm(attack_name: str, norm: object, norms: tuple[float, ...]) -> float:
    """Any spelling of one of `norms`, as a number."""
    if not norms:
        raise UserError(f"{attack_name} works in no L1, L2 or L∞ radius, so it takes no `norm`.")
    order = norm_order(norm)
    if order not in norms:
        names = " or ".join('"inf"' if each == math.inf else f"{each:g}" for each in norms)
        asked = "L∞" if order == math.inf else f"L{order:g}"
        raise UserError(f"{attack_name} has no {asked} version: `norm` must be {names}.")
    return order


def broadcast(name: str, value: ArrayLike, x: np.ndarray) -> np.ndarray:
    """An option of `generate`, in the shape of `x`."""
    try:
        return np.broadcast_to(value, x.shape)
    except ValueError:
        raise UserError(f"`{name}` has shape {np.shape(value)}, which does not fit images of {x.shape}.") from None


def given_mask(options: Mapping[str, Any], x: np.ndarray) -> np.ndarray | None:
    """ART's `mask`, which is 0 where a pixel must stay, as booleans of the shape of `x`."""
    if options.get("mask") is None:
        return None
    mask = np.asarray(options["mask"])
    if mask.dtype.kind not in "biuf" or not (mask >= 0).all():
        raise UserError("`mask` must be 0 where a pixel must stay, and above 0 where it may change.")
    return broadcast("mask", mask != 0, x)


def given_labels(attack: EvasionAttack, y: Any, nb_images: int) -> np.ndarray | None:
    if y is None and attack.targeted:
        raise UserError("A targeted attack needs the target classes as `y`.")
    return None if y is None else class_indices(y, real_classes(attack.estimator), nb_images)


def given_or_predicted_labels(attack: EvasionAttack, x: np.ndarray, y: Any, model: BaseEstimator) -> np.ndarray:
    labels = given_labels(attack, y, len(x))
    return known_labels(Answers(model).labels(x, attack.batch_size)) if labels is None else labels


def known_labels(answers: Labels) -> Labels:
    """The model's answers to the clean images, which stand in for labels unless one is a rejection."""
    if (answers == REJECTED).any():
        raise UserError("The model rejects some of the clean images, so their labels are unknown. Pass `y`.")
    return answers


def attack_seed(attack: EvasionAttack) -> int:
    """Derive the seed of one run. An attack with none follows NumPy's global generator, as ART's attacks do."""
    seed = int(np.random.randint(2**31)) if attack.seed is None else attack.seed
    return derive_seed(seed, "attack", type(attack).__name__)


def refuse_unknown(attack: EvasionAttack, options: Mapping[str, Any], **is_taken: bool) -> None:
    """Refuse the options of `generate` that the attack would ignore."""
    for name, value in options.items():
        if value is not None and not is_taken.get(name):
            raise UserError(f"{type(attack).__name__}.generate does not take `{name}`.")
