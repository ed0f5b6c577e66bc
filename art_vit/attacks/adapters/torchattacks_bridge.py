"""Any torchattacks attack as an ART attack."""

import contextlib
import inspect
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.adapters.stock import stated_declaration
from art_vit.attacks.base import attack_seed, given_or_predicted_labels, refuse_unknown
from art_vit.attacks.declaration import Declaration
from art_vit.checks import check_choice, check_count, check_seed
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.composed import ComposedModule, outputs
from art_vit.estimators.inputs import checked_images, clip_bounds, real_classes, to_tensor
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import AsLogits
from art_vit.estimators.views import as_tensor_classifier
from art_vit.progress import progress
from art_vit.randomness import derive_seed, seeded


class _UnitRangeModule(ComposedModule):
    """The estimator as torchattacks expects it: channels first, pixels in 0…1, logits out."""

    def __init__(self, estimator: TensorClassifier) -> None:
        super().__init__([estimator])
        self.low, self.high = clip_bounds(estimator, estimator.device)
        self._as_logits = AsLogits()

    def from_estimator(self, x: Tensor) -> Tensor:
        x = ((x - self.low) / (self.high - self.low)).clamp(0, 1)
        return x if self.estimators[0].channels_first else x.movedim(3, 1).contiguous()

    def to_estimator(self, x: Tensor) -> Tensor:
        return torch.addcmul(
            self.low, x if self.estimators[0].channels_first else x.movedim(1, 3), self.high - self.low
        )

    def forward(self, x: Tensor) -> Tensor:
        estimator = self.estimators[0]
        logits = self._as_logits(outputs(estimator, self.to_estimator(x)))
        # torchattacks' CW needs logits above zero, and its Square writes into them.
        return logits - (logits.detach().amin(1, keepdim=True) - 1).clamp(-1e4, 0)


class TorchAttack(EvasionAttack):
    """Runs a torchattacks attack through the whole estimator, with its preprocessors, defences and precision.

    :param attack: A class's name, such as `"PGD"`, or anything that makes the attack from a module and `options`.
    :param options: The attack's own arguments. `eps` and `alpha` are in the units of the images. The default
        `alpha` grows and shrinks with `eps`.
    """

    # That of the class in torchattacks takes its place, where the table of stock classes has one.
    declaration = Declaration(("gradients",), (np.inf, 2.0, 1.0))
    attack_params = ["attack", "options", "targeted", "batch_size", "seed", "verbose"]
    _estimator_requirements = (PyTorchClassifier,)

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
        super().__init__(estimator=estimator)
        self.attack = attack
        self.options = options
        self.targeted = targeted
        self.batch_size = batch_size
        self.seed = seed
        self.verbose = verbose
        self._check_params()

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs)
        x = checked_images(self.estimator, x)
        labels = given_or_predicted_labels(self, x, y)
        module, seed = _UnitRangeModule(as_tensor_classifier(self.estimator)), attack_seed(self)
        device, x_adv = self.estimator.device, np.empty_like(x)
        exact = not self.declaration.half_precision
        for start in progress(range(0, len(x), self.batch_size), self._name, verbose=self.verbose):
            batch = slice(start, start + self.batch_size)
            images, batch_labels = module.from_estimator(to_tensor(x[batch], device)), torch.tensor(labels[batch])
            with seeded(seed, start, private=False), torch.enable_grad(), full_precision(exact):
                attack, batch_labels = self._build(module, derive_seed(seed, start) % 2**31), batch_labels.to(device)
                if self.targeted:
                    # Beside the targets, torchattacks wants the classes to get away from.
                    self._aim(attack, batch_labels)
                    batch_labels = module(images).argmax(1)
                result = attack(images, batch_labels)
            x_adv[batch] = module.to_estimator(result.detach()).clamp(module.low, module.high).numpy(force=True)
        return x_adv

    def _build(self, module: _UnitRangeModule, seed: int) -> Any:
        import torchattacks

        make = self.attack
        if isinstance(make, str):
            check_choice("attack", make, [name for name in dir(torchattacks) if name[0].isupper()])
            make = getattr(torchattacks, make)
        accepted = inspect.signature(make).parameters
        # The reference's AutoAttack tries at most 9 other classes.
        known = {"seed": seed, "n_classes": min(10, real_classes(self.estimator))}
        options = {**{name: value for name, value in known.items() if name in accepted}, **self.options}
        span = self._span(module)
        options.update({name: float(options[name]) / span for name in ("eps", "alpha") if name in options})
        if "eps" in options and "alpha" in accepted and isinstance(accepted["alpha"].default, float):
            # Upstream's step is absolute, and would not reach a radius much larger than its default.
            options.setdefault("alpha", accepted["alpha"].default * options["eps"] / accepted["eps"].default)
        try:
            return make(module, **options)
        except TypeError as error:
            raise ValueError(f"{self._name} does not take these options: {error}") from error

    def _aim(self, attack: Any, targets: Tensor) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            attack.set_mode_targeted_by_function(lambda images, labels: targets)

    def _span(self, module: _UnitRangeModule) -> float:
        span = module.high - module.low
        if not span.isfinite().all() or span.min() != span.max():
            raise ValueError("torchattacks needs one pixel range for all channels. Give the estimator `clip_values`.")
        return float(span.max())

    def _check_params(self) -> None:
        check_count("batch_size", self.batch_size)
        for name in ("targeted", "verbose"):
            check_choice(name, getattr(self, name), (False, True))
        check_seed(self.seed)
        self._name = self.attack if isinstance(self.attack, str) else getattr(self.attack, "__name__", "torchattacks")
        module = _UnitRangeModule(as_tensor_classifier(self.estimator))
        built = self._build(module, 0)
        if self.targeted and "targeted" not in built.supported_mode:
            raise ValueError(f"torchattacks' {self._name} has no targeted mode.")
        if self.targeted and type(built).__name__ in ("CW", "FAB"):
            raise ValueError(f"torchattacks' targeted {self._name} may settle for any wrong class. Use PGD or PGDL2.")
        self.eps = built.eps * self._span(module) if getattr(built, "eps", None) is not None else None
        self.settings = {name: value for name, value in vars(built).items() if isinstance(value, int | float | str)}
        if stock := stated_declaration(built):
            self.declaration = stock
        self.norm = getattr(built, "norm", next(iter(self.declaration.norms), None))
