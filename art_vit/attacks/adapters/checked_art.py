"""ART's white-box attacks as `white_box` returns them: upstream's loops, with checks around them."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack, evasion
from art.estimators.classification import ClassifierMixin
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import GradientWatch, gradient_errors
from art_vit.attacks.adapters.stock import declaration_of
from art_vit.attacks.base import given_mask, pixel_span, refuse_unknown
from art_vit.attacks.declaration import Cost
from art_vit.checks import check_number
from art_vit.errors import UserError
from art_vit.estimators import VisionClassifier
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.gradients import NonFiniteGradientError, differentiating
from art_vit.estimators.inputs import checked_images
from art_vit.estimators.precision import full_precision
from art_vit.progress import shows_bars
from art_vit.threats.geometry import norm_order


class _Watched(ClassifierMixin):
    """Stands in for an estimator during one `generate`. ART itself would turn a NaN gradient into zero."""

    def __init__(self, estimator: Any, watch: GradientWatch, targeted: bool) -> None:
        self._nb_classes = estimator.nb_classes
        self._estimator = estimator
        self._watch = watch
        self._targeted = targeted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def loss_gradient(self, x: Any, y: Any, **kwargs: Any) -> Any:
        gradient = self._estimator.loss_gradient(x, y, **kwargs)
        flat = _flat_rows(gradient)
        if flat.any():
            points, goals = (_as_array(values)[flat] for values in (x, y))
            agrees = self._estimator.predict(points).argmax(1) == goals.argmax(1)
            self._watch.note(int((agrees != self._targeted).sum()))
        return gradient


class _WatchedWithoutPredictions(_Watched):
    """Skips the predictions that ART's PGD, given labels and one start, makes only for a line in its log."""

    def predict(self, x: np.ndarray, **kwargs: Any) -> np.ndarray:
        return np.zeros((len(x), self._estimator.nb_classes), np.float32)


class _WatchedInUnitRange(_Watched):
    """Shows pixels in 0…1 to ART's L∞ C&W, whose thresholds assume them. It asks for two classes' gradients a step."""

    def __init__(self, estimator: Any, watch: GradientWatch, targeted: bool) -> None:
        super().__init__(estimator, watch, targeted)
        self.span = pixel_span(estimator)
        self.clip_values = None if estimator.clip_values is None else np.asarray(estimator.clip_values) / self.span
        self._first_was_flat: np.ndarray | None = None

    def predict(self, x: np.ndarray, **kwargs: Any) -> np.ndarray:
        return self._estimator.predict(x * self.span, **kwargs)

    def class_gradient(self, x: np.ndarray, **kwargs: Any) -> np.ndarray:
        gradient = self._estimator.class_gradient(x * self.span, **kwargs) * self.span
        flat = _flat_rows(gradient)
        first = self._first_was_flat
        if first is not None:
            self._watch.note(int((flat & first).sum()))
        self._first_was_flat = flat if first is None else None
        return gradient


def _working_copy(attack: Any) -> Any:
    """A copy for one `generate`, which draws ART's bars only where they can be seen as bars."""
    attack = copy.copy(attack)
    attack.verbose = getattr(attack, "verbose", False) and shows_bars()
    return attack


def _as_array(values: np.ndarray | Tensor) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _flat_rows(gradient: np.ndarray | Tensor) -> np.ndarray:
    largest = _as_array(torch.as_tensor(gradient).flatten(1).abs().amax(1))
    if not np.isfinite(largest).all():
        raise NonFiniteGradientError('The gradient holds NaN or infinity. In half precision, try precision="float32".')
    return largest == 0


def art_norm(norm: Any) -> Any:
    """The norm as ART takes it: any number, but no spelling such as `"L2"`."""
    return norm_order(norm) if isinstance(norm, str) and norm != "inf" else norm


class CheckedAttack(EvasionAttack):
    """Checks the images and the gradients of the ART class that follows it among the bases.

    :ivar steps_for: From the attack's `eps` and `max_iter` to the settings that follow them.
    """

    steps_for: Callable[[float, int], dict[str, float]] | None = None

    @differentiating()
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        x = checked_images(self.estimator, x)
        declaration = declaration_of(self)
        watch = GradientWatch()
        refuse_unknown(self, kwargs, mask=declaration.takes_mask)
        mask = {} if (free := given_mask(kwargs, x)) is None else {"mask": free.astype(np.float32)}
        with full_precision(not declaration.half_precision), gradient_errors(self, x):
            x_adv = self._generate_watched(watch, x, y, **mask)
        watch.warn(type(self).__name__, len(x))
        return x_adv

    def set_params(self, **kwargs: Any) -> None:
        if "norm" in kwargs:
            kwargs["norm"] = art_norm(kwargs["norm"])
        eps, steps = (kwargs.get(name, getattr(self, name, 1)) for name in ("eps", "max_iter"))
        if self.steps_for is not None and kwargs.keys() & {"eps", "max_iter"} and np.isscalar(eps):
            check_number("eps", eps)
            kwargs = {**self.steps_for(float(eps), max(1, steps)), **kwargs}  # type: ignore[arg-type]
        elif kwargs.keys() & {"eps_step", "learning_rate"}:
            self.steps_for = None
        super().set_params(**kwargs)

    def _generate_watched(self, watch: GradientWatch, x: np.ndarray, y: Any, **kwargs: Any) -> np.ndarray:
        attack = _working_copy(self)
        attack._estimator = _Watched(self.estimator, watch, self.targeted)
        return super(CheckedAttack, attack).generate(x, y, **kwargs)


class FastGradientMethod(CheckedAttack, evasion.FastGradientMethod):
    pass


class _Projected(CheckedAttack):
    def _generate_watched(self, watch: GradientWatch, x: np.ndarray, y: Any, **kwargs: Any) -> np.ndarray:
        loop = _working_copy(self._attack)
        loop._estimator = _Watched(self.estimator, watch, self.targeted)
        if isinstance(loop, evasion.ProjectedGradientDescentPyTorch):
            # Upstream would send the radius to the device as float64, which Apple's GPUs lack.
            loop._projection = lambda values, eps, norm: self._attack._projection(values, np.float32(eps), norm)
            is_logged = logging.getLogger(evasion.ProjectedGradientDescentPyTorch.__module__).isEnabledFor(logging.INFO)
            is_large = isinstance(self.estimator, VisionClassifier) and self.estimator.model.is_large(x.shape[1:])
            if is_large and y is not None and loop.num_random_init <= 1 and not is_logged:
                loop._estimator = _WatchedWithoutPredictions(self.estimator, watch, self.targeted)
        return loop.generate(x=x, y=y, **kwargs)


class ProjectedGradientDescent(_Projected, evasion.ProjectedGradientDescent):
    pass


class MomentumIterativeMethod(_Projected, evasion.MomentumIterativeMethod):
    pass


class AutoProjectedGradientDescent(CheckedAttack, evasion.AutoProjectedGradientDescent):
    def __init__(self, estimator: Any, **settings: Any) -> None:
        super().__init__(estimator, **settings)
        if isinstance(estimator, TensorClassifier) and self.estimator is not estimator:
            # ART has built a classifier of its own, whose wrapper would clear the `.grad` of the user's weights.
            self.estimator._model = estimator._model


class CarliniLInfMethod(CheckedAttack, evasion.CarliniLInfMethod):
    """ART's L∞ C&W, with the radius `eps` at which it is judged."""

    declaration = replace(
        declaration_of(evasion.CarliniLInfMethod), has_radius=True, cost=lambda attack: Cost(gradients=attack.max_iter)
    )
    attack_params = [*evasion.CarliniLInfMethod.attack_params, "eps"]

    def _generate_watched(self, watch: GradientWatch, x: np.ndarray, y: Any, **kwargs: Any) -> np.ndarray:
        attack = _working_copy(self)
        attack._estimator = view = _WatchedInUnitRange(self.estimator, watch, self.targeted)
        scaled = (x / view.span).astype(np.float32)
        found = evasion.CarliniLInfMethod.generate(attack, scaled, y)
        return np.where(found == scaled, x, found * view.span).astype(np.float32)

    def _check_params(self) -> None:
        super()._check_params()
        if self.targeted:
            raise UserError("ART's L∞ C&W discards the examples that reach a target. Use PGD or APGD.")
