"""Auto-SAGA, with the averaging and momentum of AE-SAGA.

https://arxiv.org/abs/2209.03358 and https://arxiv.org/abs/2211.14669
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.declaration import Cost, register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.settings import NonNegative, Positive, Share, with_settings
from art_vit.portable.images import pixel_span


@register_attack("Auto-SAGA")
@with_settings
class AutoSAGA(EnsembleAttack):
    """SAGA that learns a weight for each member and pixel as it goes, at two gradients of each member a step.

    AE-SAGA is `nb_draws=4, decay=0.5`.

    :param eps_step: By default the authors' share of the radius (0.005 of 0.031), or `eps / max_iter` if that is more.
    :param learning_rate: The rate r of the weights.
    :param sharpness: The u in tanh(uG), which stands in for the sign of G.
    :param decay: The momentum.
    :param attention: As in `SAGA`. Off by default, as it is in effect in the authors' code.
    """

    declaration = replace(EnsembleAttack.declaration, cost=lambda attack: Cost(gradients=2 * attack.max_iter))

    eps_step: Positive | None = None
    learning_rate: NonNegative = 10_000.0
    sharpness: Positive = 50.0
    decay: Share = 0.0
    attention: str | None = None

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        step = float(self.eps_step or self.eps * max(0.005 / 0.031, 1 / self.max_iter))
        margin = self._margin(labels)
        span = pixel_span(self.estimator)
        weights = clean.new_ones(len(members), *clean.shape)
        x = clean
        momentum = torch.zeros_like(clean)
        for _ in range(self.max_iter):
            gradients = torch.stack([member.gradient(x, self._cross_entropy(labels))[1] for member in members])
            gradients *= span  # `sharpness` and `learning_rate` are the authors', for pixels in 0…1
            blend = (weights * gradients).sum(0) + momentum
            trial = self._projected(x + step * blend.sign(), clean)
            unfooled = sum(member.gradient(trial, lambda z: margin(z).relu(), masked=False)[1] for member in members)
            sech_squared = 1 - (self.sharpness * blend).tanh() ** 2  # 1 / cosh² would overflow
            weights -= self.learning_rate * self.sharpness * step * unfooled * sech_squared * gradients
            blend = (weights * gradients).sum(0) + momentum
            x = self._projected(x + step * blend.sign(), clean)
            momentum = self.decay * blend
            tick()
        return x
