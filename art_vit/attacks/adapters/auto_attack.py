"""AutoAttack (Croce and Hein 2020), put together from torchattacks' parts: https://arxiv.org/abs/2003.01690"""

import math
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_vit.attacks.adapters.stock import rand_revision
from art_vit.attacks.adapters.torchattacks_bridge import TorchAttack
from art_vit.attacks.base import DEFAULT_EPS, check_norm, in_pixels
from art_vit.attacks.declaration import Declaration, register_attack
from art_vit.checks import check_choice, check_number


def auto_attack(model: nn.Module, eps: float, norm: str, version: str, n_classes: int, seed: int) -> Any:
    import torchattacks

    from art_vit.attacks.adapters.mended_torchattacks import APGDT, rand_version

    common = {"eps": eps, "norm": norm, "seed": seed}
    if version == "rand":
        attack = rand_version(model, n_classes, steps=100, **common)
    else:
        parts = [
            torchattacks.APGD(model, steps=100, loss="ce", **common),
            APGDT(model, steps=100, n_classes=n_classes, **common),
            torchattacks.FAB(model, steps=100, multi_targeted=True, n_classes=n_classes, **common),
            torchattacks.Square(model, n_queries=5000, p_init=0.8, resc_schedule=False, **common),
        ]
        attack = torchattacks.MultiAttack(parts)
    attack.eps = eps
    attack.norm = norm
    return attack


@register_attack("AutoAttack")
class AutoAttack(TorchAttack):
    """AutoAttack at its authors' settings: 100 steps, where torchattacks' class takes 10, and up to 9 target classes.

    :param version: `"standard"` is APGD-CE, APGD-T, FAB-T and Square. `"rand"`, for random models, is APGD-CE and
        APGD-DLR on means of 20 gradients, and returns the point that is wrong on the most fresh draws.
    """

    declaration = Declaration(
        ("gradients",),
        (math.inf, 2.0),
        draws=lambda attack: 20 if attack.options["version"] == "rand" else 1,
        revision=rand_revision,
    )

    def __init__(
        self,
        estimator: PyTorchClassifier,
        eps: float = DEFAULT_EPS,
        *,
        norm: Any = np.inf,
        version: str = "standard",
        batch_size: int = 32,
        seed: int | None = None,
        verbose: bool = True,
    ) -> None:
        options: dict[str, Any] = {"eps": eps, "norm": norm, "version": version}
        super().__init__(estimator, auto_attack, batch_size=batch_size, seed=seed, verbose=verbose, **options)

    def _check_params(self) -> None:
        eps, norm, version = (self.options.get(name) for name in ("eps", "norm", "version"))
        check_number("eps", eps, above=True)
        check_choice("version", version, ("standard", "rand"))
        norm = "L2" if check_norm("AutoAttack", norm, self.declaration.norms) == 2 else "Linf"
        self.options = {**self.options, "eps": in_pixels(eps, self.estimator), "norm": norm}
        super()._check_params()
