"""AutoAttack (Croce and Hein 2020), put together from torchattacks' parts."""

import math
import warnings
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_vit.attacks.adapters.torchattacks_bridge import TorchAttack
from art_vit.attacks.declaration import Declaration, register_attack
from art_vit.attacks.geometry import norm_order
from art_vit.checks import check_choice, check_number


def auto_attack(model: nn.Module, eps: float, norm: str, version: str, n_classes: int, seed: int) -> Any:
    import torchattacks

    common = {"eps": eps, "norm": norm, "seed": seed}
    if version == "rand":
        losses = ["ce", "dlr"] if n_classes >= 3 else ["ce"]
        parts = [torchattacks.APGD(model, steps=100, loss=loss, eot_iter=20, **common) for loss in losses]
    else:
        parts = [
            torchattacks.APGD(model, steps=100, loss="ce", **common),
            *([torchattacks.APGDT(model, steps=100, n_classes=n_classes, **common)] if n_classes >= 4 else []),
            torchattacks.FAB(model, steps=100, multi_targeted=True, n_classes=n_classes, **common),
            torchattacks.Square(model, n_queries=5000, p_init=0.8, resc_schedule=False, **common),
        ]
    attack = torchattacks.MultiAttack(parts)
    attack.eps, attack.norm = eps, norm
    return attack


@register_attack("AutoAttack")
class AutoAttack(TorchAttack):
    """At the reference's settings: 100 steps, where torchattacks' own class takes 10, and up to 9 target classes.

    :param version: `"standard"` is APGD-CE, APGD-T, FAB-T and Square. `"rand"`, for random models, is APGD-CE and
        APGD-DLR on means of 20 gradients.
    """

    declaration = Declaration(
        ("gradients",), (math.inf, 2.0), draws=lambda attack: 20 if attack.options["version"] == "rand" else 1
    )

    def __init__(
        self,
        estimator: PyTorchClassifier,
        eps: float = 8 / 255,
        *,
        norm: Any = np.inf,
        version: str = "standard",
        batch_size: int = 32,
        seed: int | None = None,
        verbose: bool = True,
    ) -> None:
        check_number("eps", eps, above=True)
        check_choice("version", version, ("standard", "rand"))
        check_choice("norm", norm_order(norm), (np.inf, 2))
        options: dict[str, Any] = {"eps": eps, "norm": "L2" if norm_order(norm) == 2 else "Linf", "version": version}
        super().__init__(estimator, auto_attack, batch_size=batch_size, seed=seed, verbose=verbose, **options)
        if estimator.nb_classes < (3 if version == "rand" else 4):
            warnings.warn(
                "There are too few classes for the DLR loss, so AutoAttack leaves that part out.", stacklevel=2
            )
