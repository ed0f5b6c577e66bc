"""SAGA with no weights to tune."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.geometry import per_image, unit
from art_vit.attacks.gradient.ensemble_attack import EnsembleAttack, Member
from art_vit.estimators.scores import margins


class _MostFooled:
    """For each image, the point that has fooled the most members, and each member's summed gradient directions."""

    def __init__(self, clean: Tensor, nb_members: int) -> None:
        self.points = clean.clone()
        self.count = torch.zeros(len(clean), dtype=torch.int64, device=clean.device)
        self.directions = clean.new_zeros(nb_members, *clean.shape)

    def offer(self, x: Tensor, member_margins: Tensor, rows: Tensor | slice = slice(None)) -> None:
        count = (member_margins < 0).sum(0)
        self.points[rows] = torch.where(per_image(count >= self.count[rows], x), x, self.points[rows])
        self.count[rows] = torch.maximum(count, self.count[rows])


@register_attack("BalancedSAGA")
class BalancedSAGA(EnsembleAttack):
    """Blends the members' margin gradients at unit length, with most weight on the one furthest from being fooled.

    The step falls from `eps` along a cosine, and the result is the iterate whose largest margin is least. Against
    absolute consensus, all members are pushed to the same wrong class, since a disagreement is only a rejection.
    Against random selection every fooled member counts, so where not all fall, it is the point that fools the most.

    :param attention: As in `SAGA`. Off by default.
    """

    declaration = replace(EnsembleAttack.declaration, passes_rejections=True)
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
        partial = _MostFooled(clean, len(members))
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
            partial.offer(x, member_margins)
            if step < self.max_iter:
                directions = torch.stack([self._scaled(gradient) for gradient in gradients])
                partial.directions += directions
                pairs = zip(self._weights(member_margins), directions, strict=True)
                blend = torch.stack([per_image(weight, x) * direction for weight, direction in pairs]).sum(0)
                x = self._projected(x + self._step_size(step) * blend.sign(), clean)
                tick()
        rows = (least >= 0).nonzero()[:, 0]
        if getattr(self.estimator, "rule", None) == "random" and len(members) > 1 and len(rows):
            # The blend spends the radius on the hardest member, so try all of it on each member. No gradient is taken.
            margin = self._margin(labels[rows])
            for direction in partial.directions[:, rows]:
                x = self._projected(clean[rows] + float(self.eps) * direction.sign(), clean[rows])
                partial.offer(x, torch.stack([margin(member.draws(x).mean(0)) for member in members]), rows)
            rows = rows[partial.count[rows] > 0]
            best = best.index_copy(0, rows, partial.points[rows])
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
