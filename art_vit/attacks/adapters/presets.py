"""ART's and torchattacks' white-box attacks, with settings that fit the radius (Mahmood et al., table 1)."""

from functools import partial
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_vit.attacks.adapters import checked_art
from art_vit.attacks.adapters.stock import STOCK, declaration_of
from art_vit.attacks.adapters.torchattacks_bridge import TorchAttack
from art_vit.attacks.base import OfRange, check_limits, check_norm, in_pixels, pixel_span
from art_vit.attacks.declaration import ATTACKS, NamedAttack
from art_vit.checks import check_choice, check_count, check_number
from art_vit.errors import UserError
from art_vit.estimators.views import with_two_logits

RADII = {"cifar": OfRange(0.031), "imagenet": OfRange(0.062)}
STEPS = {"FGSM": 1, "MIM": 10, "PGD": 20, "APGD": 100, "CW": 30}
_ART_CLASSES: dict[str, type[checked_art.CheckedAttack]] = {
    "FGSM": checked_art.FastGradientMethod,
    "MIM": checked_art.MomentumIterativeMethod,
    "PGD": checked_art.ProjectedGradientDescent,
    "APGD": checked_art.AutoProjectedGradientDescent,
    "CW": checked_art.CarliniLInfMethod,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "FGSM": {},
    "MIM": {"decay": 1.0},
    # ART's default has no random start.
    "PGD": {"num_random_init": 1},
    "APGD": {"nb_random_init": 1, "loss_type": "cross_entropy"},
    # ART's gradient leaves the constant out, so its sweep over constants would repeat one descent.
    "CW": {"confidence": 0.01, "initial_const": 1.0, "largest_const": 1.5, "const_factor": 2.0},
}


def white_box(
    name: str,
    estimator: PyTorchClassifier,
    eps: float | str,
    *,
    max_iter: int | None = None,
    targeted: bool = False,
    batch_size: int = 32,
    verbose: bool = True,
    **changes: Any,
) -> EvasionAttack:
    """One of `FGSM`, `MIM`, `PGD`, `APGD` and `CW`, in L∞ unless `norm` is given. `changes` go to the upstream class.

    :param eps: The radius, or `"cifar"` (0.031) or `"imagenet"` (0.062) of the pixel range. C&W has none of its
        own, so `evaluate` judges it at this one.
    """
    check_choice("name", name, STEPS)
    if isinstance(eps, str):
        check_choice("eps", eps, RADII)
        eps = RADII[eps]
    check_number("eps", eps, above=True)
    eps = float(in_pixels(eps, estimator))
    steps = STEPS[name] if max_iter is None else max_iter
    check_count("max_iter", steps)
    check_limits({"max_iter": steps, **changes})
    common: dict[str, Any] = {"targeted": targeted, "batch_size": batch_size, "verbose": verbose}
    if name == "APGD" and not targeted:
        # torchattacks' needs a third of ART's passes, but has no targeted mode.
        return TorchAttack(estimator, "APGD", **{**common, "eps": eps, "steps": steps, **changes})
    steps_for = partial(_step_sizes, name, pixel_span(estimator))
    derived = steps_for(eps, steps)
    settings = {**common, "eps": eps, "max_iter": steps, **_SETTINGS[name], **derived, **changes}
    attack = _ART_CLASSES[name](with_two_logits(estimator), **_as_art_takes_them(name, estimator, settings))
    attack.eps = eps
    if not derived.keys() & changes.keys():
        attack.steps_for = steps_for
    return attack


def _step_sizes(name: str, span: float, eps: float, steps: int) -> dict[str, float]:
    """The step sizes that suit the radius. ART's default is 0.1 whatever the radius."""
    if name == "CW":
        return {"learning_rate": eps / span / 8}
    return {"eps_step": {"FGSM": eps, "MIM": eps / steps, "PGD": min(eps, 2.5 * eps / steps), "APGD": 2 * eps}[name]}


def _as_art_takes_them(name: str, estimator: PyTorchClassifier, settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses the settings that ART's class would ignore or fail on."""
    if name == "FGSM":
        del settings["verbose"]
        if settings.pop("max_iter") != 1:
            raise UserError("FGSM takes one step, so `max_iter` can only be 1. For more, use PGD or MIM.")
        if settings["eps_step"] != settings["eps"] and not settings.get("minimal"):
            raise UserError("FGSM's one step is `eps` long. It uses `eps_step` only with `minimal=True`.")
    if name == "CW":
        del settings["eps"]
        check_norm("The CW preset", settings.pop("norm", np.inf), (np.inf,))
    if "norm" in settings:
        settings["norm"] = checked_art.art_norm(settings["norm"])
    if settings.get("loss_type") == "difference_logits_ratio" and estimator.nb_classes < 3:
        raise UserError(f"The DLR loss needs at least 3 classes, and the model has {estimator.nb_classes}.")
    return settings


def _named(name: str, *aliases: str) -> NamedAttack:
    declaration = STOCK["torchattacks"]["APGD"] if name == "APGD" else declaration_of(_ART_CLASSES[name])
    return NamedAttack(partial(white_box, name), declaration, aliases)


ATTACKS.update(
    FGSM=_named("FGSM"), MIM=_named("MIM", "MI-FGSM"), PGD=_named("PGD"), APGD=_named("APGD"), CW=_named("CW", "C&W")
)
