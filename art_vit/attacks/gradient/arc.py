"""ARC, the attack on randomised ensembles (Dbouk and Shanbhag 2022): https://arxiv.org/abs/2206.06737"""

import math
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.declaration import Cost, register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.settings import Count, with_settings
from art_vit.errors import UserError
from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.scores import goal_reached, top_classes
from art_vit.threats.geometry import lengths, per_image, unit

# A step aims past a boundary by this share of the radius.
_OVERSHOOT = 0.05


@register_attack("ARC")
@with_settings
class ARC(EnsembleAttack):
    """Bends each step towards one member's nearest boundary after another, and never lets expected accuracy rise.

    :param nb_rivals: The classes whose boundaries are compared. Each costs a gradient of each member a step.
    """

    declaration = replace(
        EnsembleAttack.declaration, cost=lambda attack: Cost(gradients=attack.nb_rivals * attack.max_iter)
    )

    max_iter: int = field(default=20, kw_only=False)
    nb_rivals: Count = 2

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        def expected_success(points: Tensor) -> Tensor:
            answers = [top_classes(member.draws(points)) for member in members]
            return torch.stack([goal_reached(a, labels, self.targeted, None).float().mean(0) for a in answers]).mean(0)

        eps = float(self.eps)
        x = clean
        success = expected_success(clean)
        for _ in range(self.max_iter):
            step = torch.zeros_like(x)
            for position, member in enumerate(members):
                normal, distance = self._nearest_boundary(member, x, labels)
                left = (distance + (unit(normal, 1) * step).flatten(1).sum(1)).abs()
                reachable = (distance < eps) & (position > 0)
                push = torch.where(reachable, eps / (eps - distance) * left + _OVERSHOOT * eps, eps)
                trial = eps * unit(step - per_image(push, x) * normal.sign(), math.inf)
                trial_success = expected_success(self._projected(x + trial, clean))
                step = torch.where(per_image(trial_success >= success, x), trial, step)
                success = torch.maximum(trial_success, success)
            # Each kept part was tested at this very point, so the whole step needs no test of its own.
            x = self._projected(x + step, clean)
            tick()
        return x

    @torch.enable_grad()
    def _nearest_boundary(self, member: AttackedModel, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the logit gap that closes first, and its L∞ distance in the linearised member."""
        x = x.detach().requires_grad_()
        logits = torch.stack([member.logits(x) for _ in range(member.nb_draws)]).mean(0)
        nb_rivals = 1 if self.targeted else min(self.nb_rivals, logits.shape[1] - 1)
        rivals = logits.scatter(1, labels[:, None], -torch.inf).topk(nb_rivals, dim=1).values
        gaps = (logits.gather(1, labels[:, None]) - rivals) * (-1 if self.targeted else 1)
        gradients = (input_gradient(gap.sum(), x, retain_graph=True) for gap in gaps.unbind(1))
        normals = torch.stack([member.on_free_pixels(gradient) for gradient in gradients], dim=1)
        member.gradients_taken += nb_rivals * member.nb_draws * len(x)
        distances = gaps.detach() / lengths(normals.flatten(0, 1), 1).view_as(gaps).clamp_min(1e-30)
        distance, nearest = distances.min(1)
        return normals[torch.arange(len(x)), nearest], distance.clamp_min(0)

    def _check_params(self) -> None:
        super()._check_params()
        if self.targeted and self.nb_rivals > 2:
            raise UserError("A targeted ARC follows one boundary, the target's. Leave `nb_rivals` out.")
