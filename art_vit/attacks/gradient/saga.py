"""The Self-Attention Gradient Attack (Mahmood et al. 2021, equations 4 to 6): https://arxiv.org/abs/2104.02610"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack, WhereItApplies
from art_vit.checks import check_number
from art_vit.errors import UserError

_ROLLOUT = WhereItApplies("rollout")


@register_attack("Basic", attention=None)
@register_attack("SAGA")
class SAGA(EnsembleAttack):
    """Steps along the sign of the weighted sum of the members' cross-entropy gradients, each ViT's times its mask.

    With `attention=None` it is the paper's Basic attack, and with one weight above zero as well, PGD on that member.

    :param weights: One for each member. Equal by default.
    :param eps_step: By default `eps / max_iter`.
    :param attention: `"rollout"` as in the authors' code, `"rollout_times_image"` as in equation 6, or `None`.
    """

    attack_params = [*EnsembleAttack.attack_params, "weights", "eps_step", "attention"]

    def __init__(
        self,
        estimator: PyTorchClassifier,
        eps: float = DEFAULT_EPS,
        max_iter: int = 10,
        *,
        weights: Sequence[float] | None = None,
        eps_step: float | None = None,
        attention: str | None = _ROLLOUT,
        **kwargs: Any,
    ) -> None:
        self.weights = weights
        self.eps_step = eps_step
        self.attention = attention
        super().__init__(estimator, eps, max_iter, **kwargs)

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        weights = [1.0] * len(members) if self.weights is None else self.weights
        step = self.eps / self.max_iter if self.eps_step is None else self.eps_step
        x = clean
        for _ in range(self.max_iter):
            blend = torch.zeros_like(x)
            for member, weight in zip(members, weights, strict=True):
                if weight:
                    blend.add_(member.gradient(x, self._cross_entropy(labels))[1], alpha=float(weight))
            x = self._projected(x + float(step) * blend.sign(), clean)
            tick()
        return x

    def _check_params(self) -> None:
        super()._check_params()
        if self.eps_step is not None:
            check_number("eps_step", self.eps_step, above=True)
        if self.weights is not None:
            nb_members = len(self.member_estimators())
            if np.shape(self.weights) != (nb_members,) or not any(self.weights):
                raise UserError(f"`weights` must be {nb_members} numbers, one for each member, not all zero.")
            for weight in self.weights:
                check_number("weights", weight)
