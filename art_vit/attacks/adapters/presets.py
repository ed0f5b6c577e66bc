"""ART's and torchattacks' white-box attacks, with settings that fit the radius (Mahmood et al., table 1)."""

from dataclasses import replace
from functools import partial
from typing import Any

from art.attacks import EvasionAttack, evasion
from art.estimators.classification import PyTorchClassifier

from art_vit.attacks.adapters.stock import STOCK, declaration_of
from art_vit.attacks.adapters.torchattacks_bridge import TorchAttack
from art_vit.attacks.base import OfRange, in_pixels
from art_vit.attacks.declaration import ATTACKS, Cost, NamedAttack
from art_vit.checks import check_choice, check_count, check_number

RADII = {"cifar": OfRange(0.031), "imagenet": OfRange(0.062)}
STEPS = {"FGSM": 1, "MIM": 10, "PGD": 20, "APGD": 100, "CW": 30}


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
    """One of `FGSM`, `MIM`, `PGD`, `APGD` and `CW`, all in L∞. `changes` go to the upstream class.

    :param eps: The radius, or `"cifar"` (0.031) or `"imagenet"` (0.062). C&W has none of its own, so `evaluate`
        judges it at this one.
    """
    check_choice("name", name, STEPS)
    if isinstance(eps, str):
        check_choice("eps", eps, RADII)
        eps = RADII[eps]
    check_number("eps", eps, above=True)
    eps, steps = float(in_pixels(eps, estimator)), STEPS[name] if max_iter is None else max_iter
    check_count("max_iter", steps)
    if name == "CW" and targeted:
        raise ValueError("ART's L∞ C&W discards the examples that reach a target. Use PGD or APGD.")
    common = {"targeted": targeted, "batch_size": batch_size, "verbose": verbose}
    iterative = {**common, "eps": eps, "max_iter": steps}
    kind, settings = {
        "FGSM": (
            evasion.FastGradientMethod,
            {"eps": eps, "eps_step": eps, "targeted": targeted, "batch_size": batch_size},
        ),
        "MIM": (evasion.MomentumIterativeMethod, {**iterative, "eps_step": eps / steps, "decay": 1.0}),
        # ART's default has a step of 0.1 whatever the radius, and no random start.
        "PGD": (
            evasion.ProjectedGradientDescent,
            {**iterative, "eps_step": min(eps, 2.5 * eps / steps), "num_random_init": 1},
        ),
        # torchattacks' needs a third of ART's passes, but has no targeted mode.
        "APGD": (
            (
                evasion.AutoProjectedGradientDescent,
                {**iterative, "eps_step": 2 * eps, "nb_random_init": 1, "loss_type": "cross_entropy"},
            )
            if targeted
            else (TorchAttack, {**common, "attack": "APGD", "eps": eps, "steps": steps})
        ),
        # ART's gradient leaves the constant out, so its sweep over constants would repeat one descent.
        "CW": (
            evasion.CarliniLInfMethod,
            {
                **common,
                "max_iter": steps,
                "confidence": 0.01,
                "learning_rate": eps / 8,
                "initial_const": 1.0,
                "largest_const": 1.5,
                "const_factor": 2.0,
            },
        ),
    }[name]
    attack = kind(estimator, **{**settings, **changes})
    if name == "CW":
        attack.eps, attack.declaration = eps, _CW
    return attack


def _steps(attack: Any) -> Cost:
    return Cost(gradients=attack.max_iter)


_CW = replace(declaration_of(evasion.CarliniLInfMethod), has_radius=True, cost=_steps)
_PGD = declaration_of(evasion.ProjectedGradientDescent)
ATTACKS.update(
    FGSM=NamedAttack(partial(white_box, "FGSM"), declaration_of(evasion.FastGradientMethod)),
    MIM=NamedAttack(partial(white_box, "MIM"), _PGD, ("MI-FGSM",)),
    PGD=NamedAttack(partial(white_box, "PGD"), _PGD),
    APGD=NamedAttack(partial(white_box, "APGD"), STOCK["torchattacks"]["APGD"]),
    CW=NamedAttack(partial(white_box, "CW"), _CW, ("C&W",)),
)
