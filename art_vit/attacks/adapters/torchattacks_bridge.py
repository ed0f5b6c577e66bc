"""Any torchattacks attack as an ART attack."""

import contextlib
import inspect
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import GradientWatch, gradient_errors
from art_vit.attacks.adapters.stock import stated_declaration
from art_vit.attacks.adapters.unit_range import UnitRangeModule, WatchedBatch
from art_vit.attacks.base import (
    BaseAttack,
    attack_seed,
    check_limits,
    check_norm,
    given_or_predicted_labels,
    in_pixels,
    refuse_unknown,
)
from art_vit.attacks.declaration import Declaration
from art_vit.checks import check_choice, check_number, check_seed
from art_vit.errors import UserError
from art_vit.estimators.gradients import NonFiniteGradientError
from art_vit.estimators.inputs import checked_images, real_classes, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.views import as_tensor_classifier
from art_vit.progress import progress
from art_vit.randomness import derive_seed, seeded

_NORM_NAMES = {np.inf: "Linf", 2: "L2", 1: "L1"}


class TorchAttack(BaseAttack):
    """Runs a torchattacks attack through the whole estimator, with its preprocessors, defences and precision.

    :param attack: A class's name, such as `"PGD"`, or anything that makes the attack from a module and `options`.
    :param options: The attack's own arguments. `eps` and `alpha` are in the units of the images. The default
        `alpha` grows and shrinks with `eps`. `set_params` changes them by name.
    """

    # That of the class in torchattacks takes its place, where the table of stock classes has one.
    declaration = Declaration(("gradients",), (np.inf, 2.0, 1.0))
    attack_params = ["attack", "options", "targeted", "batch_size", "seed", "verbose"]
    _estimator_requirements = (PyTorchClassifier,)
    # That of the wrapped attack, once it is built.
    norm = None

    def __init__(
        self,
        estimator: PyTorchClassifier,
        attack: str | Callable[..., Any],
        *,
        targeted: bool = False,
        batch_size: int = 32,
        seed: int | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        self.attack = attack
        self.options = options
        self.seed = seed
        super().__init__(estimator, targeted=targeted, batch_size=batch_size, verbose=verbose)

    def set_params(self, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name) for name in list(kwargs) if name in self.attack_params}
        if kwargs:
            own["options"] = {**own.get("options", self.options), **kwargs}
        before = vars(self).copy()
        try:
            super().set_params(**own)
        except ValueError:
            self.__dict__.update(before)
            raise

    @torch.inference_mode(False)
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs)
        x = checked_images(self.estimator, x)
        labels = given_or_predicted_labels(self, x, y, self.estimator)
        module = UnitRangeModule(as_tensor_classifier(self.estimator))
        seed = attack_seed(self)
        device = self.estimator.device
        x_adv = np.empty_like(x)
        exact = not self.declaration.half_precision
        watch = GradientWatch()
        for start in progress(range(0, len(x), self.batch_size), self._name, verbose=self.verbose):
            batch = slice(start, start + self.batch_size)
            images = module.from_estimator(to_tensor(x[batch], device))
            batch_labels = torch.tensor(labels[batch])
            with seeded(seed, start, private=False), torch.enable_grad(), full_precision(exact):
                attack = self._build(module, derive_seed(seed, start) % 2**31)
                batch_labels = batch_labels.to(device)
                module.watched = WatchedBatch(watch, images, batch_labels, self.targeted)
                if self.targeted:
                    # Beside the targets, torchattacks wants the classes to get away from.
                    self._aim(attack, batch_labels)
                    batch_labels = module(images).argmax(1)
                with gradient_errors(self, x[batch]):
                    result = attack(images, batch_labels)
                module.watched.end_pass()
            x_adv[batch] = module.to_estimator(result.detach()).clamp(module.low, module.high).numpy(force=True)
        watch.warn(self._name, len(x))
        if not np.isfinite(x_adv).all():
            raise NonFiniteGradientError(f"{self._name} returned NaN, as it may when it divides by a gradient of zero.")
        return x_adv

    def _build(self, module: UnitRangeModule, seed: int) -> Any:
        import torchattacks

        from art_vit.attacks.adapters.mended_torchattacks import MENDED

        make = self.attack
        if isinstance(make, str):
            check_choice("attack", make, [name for name in dir(torchattacks) if name[0].isupper()])
            make = getattr(torchattacks, make)
        accepted = inspect.signature(make).parameters
        # The reference's AutoAttack tries at most 9 other classes.
        known = {"seed": seed, "n_classes": min(10, real_classes(self.estimator))}
        options = {**{name: value for name, value in known.items() if name in accepted}, **self.options}
        span = module.span
        for name in ("eps", "alpha"):
            if options.get(name) is not None:
                check_number(name, options[name])
                options[name] = float(in_pixels(options[name], self.estimator)) / span
        if "norm" in options:
            stock = stated_declaration(make)
            options["norm"] = _NORM_NAMES[
                check_norm(self._name, options["norm"], (stock or type(self).declaration).norms)
            ]
            if stock and "norm" not in accepted:
                del options["norm"]
        if "eps" in options and "alpha" in accepted and isinstance(accepted["alpha"].default, float):
            # Upstream's step is absolute, and would not reach a radius much larger than its default.
            options.setdefault("alpha", accepted["alpha"].default * options["eps"] / accepted["eps"].default)
        try:
            return MENDED.get(make, make)(module, **options)
        except TypeError as error:
            raise UserError(f"{self._name} does not take these options: {error}") from error

    def _aim(self, attack: Any, targets: Tensor) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            attack.set_mode_targeted_by_function(lambda images, labels: targets)

    def _check_classes(self, built: Any) -> None:
        name = type(built).__name__
        nb_classes = self.estimator.nb_classes
        aims = name == "APGDT" or (name == "AutoAttack" and built.version != "rand")
        uses_dlr = aims or getattr(built, "loss", None) == "dlr"
        needed = 4 if aims or self.targeted else 3
        if uses_dlr and nb_classes < needed:
            raise UserError(
                f"{self._name}'s DLR loss needs at least {needed} classes, and the model has {nb_classes}. "
                "Use APGD with its default loss, or art_vit's `AutoAttack`."
            )
        if self.options.get("n_classes", 0) > nb_classes:
            raise UserError(f"`n_classes` is {self.options['n_classes']}, but the model has {nb_classes} classes.")

    def _check_params(self) -> None:
        super()._check_params()
        check_seed(self.seed)
        check_limits(self.options)
        self._name = self.attack if isinstance(self.attack, str) else getattr(self.attack, "__name__", "torchattacks")
        module = UnitRangeModule(as_tensor_classifier(self.estimator))
        built = self._build(module, 0)
        self._check_classes(built)
        if type(built).__name__ == "APGD":
            check_choice("loss", built.loss, ("ce", "dlr"))
        if self.targeted and "targeted" not in built.supported_mode:
            raise UserError(f"torchattacks' {self._name} has no targeted mode.")
        if self.targeted and type(built).__name__ in ("CW", "FAB"):
            raise UserError(f"torchattacks' targeted {self._name} may settle for any wrong class. Use PGD or PGDL2.")
        self.eps = built.eps * module.span if getattr(built, "eps", None) is not None else None
        self.settings = {name: value for name, value in vars(built).items() if isinstance(value, int | float | str)}
        self.declaration = stated_declaration(built) or type(self).declaration
        self.norm = getattr(built, "norm", next(iter(self.declaration.norms), None))
