"""SAGA with no weights to tune."""

import math
from collections.abc import Callable
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.ensemble_attack import EnsembleAttack, Member
from art_vit.attacks.geometry import per_image, unit
from art_vit.estimators.scores import margins


class BalancedSAGA(EnsembleAttack):
    """Blends the members' margin gradients at unit length, with most weight on the one furthest from being fooled.

    The step falls from `eps` along a cosine, and the result is the iterate whose largest margin is least. Against
    absolute consensus, all members are pushed to the same wrong class, since a disagreement is only a rejection.

    :param attention: As in `SAGA`. Off by default.
    """

    attack_params = [*EnsembleAttack.attack_params, "attention"]

    def __init__(
        self,
        estimator: PyTorchClassifier,
        eps: float = 8 / 255,
        max_iter: int = 10,
        *,
        attention: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.attention = attention
        super().__init__(estimator, eps, max_iter, **kwargs)

    def _perturb(self, members: list[Member], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        margin = self._margin(labels)
        if getattr(self.estimator, "rule", None) == "consensus" and not self.targeted:
            support = torch.stack([member.draws(clean).mean(0).log_softmax(1) for member in members]).sum(0)
            rival = support.scatter(1, labels[:, None], -torch.inf).argmax(1)
            margin = lambda logits: margins(logits, rival, targeted=True)  # noqa: E731
        x = best = clean
        least = clean.new_full((len(clean),), torch.inf)
        for step in range(self.max_iter + 1):
            if step < self.max_iter:
                logits, gradients = zip(
                    *(member.gradient(x, self._objective(margin, labels)) for member in members), strict=True
                )
            else:
                logits = tuple(member.draws(x).mean(0) for member in members)
            member_margins = torch.stack([margin(values) for values in logits])
            largest = member_margins.amax(0)
            best, least = self._keep(x, best, largest < least), torch.minimum(largest, least)
            if step < self.max_iter:
                pairs = zip(self._weights(member_margins), gradients, strict=True)
                blend = torch.stack([per_image(weight, x) * self._scaled(g) for weight, g in pairs]).sum(0)
                x = self._projected(x + self._step_size(step) * blend.sign(), clean)
                tick()
        return best

    def _objective(self, margin: Callable[[Tensor], Tensor], labels: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda logits: -margin(logits)

    def _scaled(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def _weights(self, member_margins: Tensor) -> Tensor:
        return (member_margins / 2).softmax(0)

    def _step_size(self, step: int) -> float:
        return float(self.eps) * (1 + math.cos(math.pi * step / self.max_iter)) / 2

    def _keep(self, x: Tensor, best: Tensor, improved: Tensor) -> Tensor:
        return torch.where(per_image(improved, x), x, best)
