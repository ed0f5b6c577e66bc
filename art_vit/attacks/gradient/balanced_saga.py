"""SAGA with no weights to tune."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.losses import log_odds
from art_vit.attacks.settings import with_settings
from art_vit.estimators.scores import margins
from art_vit.portable.member import Objective
from art_vit.threats.geometry import per_image, unit

# The most that one correction changes a log-weight, and the most that one may lag behind when the next step starts.
_LOG_WEIGHT_LIMIT = 3.0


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
@with_settings
class BalancedSAGA(EnsembleAttack):
    """Blends the members' gradients at unit length, with the weights that bring all of them to the goal together.

    Each member's direction has a momentum of its own. Before a step is taken, the gradients in hand predict each
    member's margin after it, and weight moves to those that would lag; this costs no pass through a model. The step
    falls from `2 * eps` along a cosine, and the result is the iterate whose largest margin is least. Against
    absolute consensus, all members are pushed to the same wrong class, since a disagreement is only a rejection.
    Against random selection every fooled member counts, so where not all fall, it is the point that fools the most.

    :param attention: As in `SAGA`. Off by default.
    """

    declaration = replace(EnsembleAttack.declaration, passes_rejections=True, revision=1)
    _decay = 0.5
    _nb_corrections = 3

    attention: str | None = None

    def _perturb(self, members: list[AttackedModel], clean: Tensor, labels: Tensor, tick: Callable[[], Any]) -> Tensor:
        goals = labels
        targeted = self.targeted
        if getattr(self.estimator, "rule", None) == "consensus" and not self.targeted:
            support = torch.stack([member.draws(clean).mean(0).log_softmax(1) for member in members]).sum(0)
            goals = support.scatter(1, labels[:, None], -torch.inf).argmax(1)
            targeted = True
        objective = self._objective(goals, targeted)
        x = best = clean
        least = clean.new_full((len(clean),), torch.inf)
        partial = _MostFooled(clean, len(members))
        momenta = torch.zeros_like(partial.directions)
        log_weights = clean.new_zeros(len(members), len(clean))
        for step in range(self.max_iter + 1):
            if step < self.max_iter:
                results = zip(*(member.gradient(x, objective) for member in members), strict=True)
                logits, gradients = map(torch.stack, results)
            else:
                logits = torch.stack([member.draws(x).mean(0) for member in members])
            member_margins = torch.stack([margins(values, goals, targeted) for values in logits])
            largest = member_margins.amax(0)
            best = self._keep(x, best, largest < least)
            least = torch.minimum(largest, least)
            partial.offer(x, member_margins)
            if step < self.max_iter:
                directions = self._scaled(gradients)
                partial.directions += directions
                momenta = directions.add(momenta, alpha=self._decay)
                size = self._step_size(step)
                moved = self._mover(x, clean, self._scaled(momenta), size)
                if step and len(members) > 1:
                    log_weights = self._balanced(log_weights, member_margins, gradients, size, x, moved)
                # The first step crosses the whole radius, which is too far for a prediction.
                x = moved(log_weights if step else self._first_log_weights(member_margins))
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

    def _mover(self, x: Tensor, clean: Tensor, directions: Tensor, size: float) -> Callable[[Tensor], Tensor]:
        """From log-weights (members, B) to the point that a step along their blend reaches."""

        def moved(log_weights: Tensor) -> Tensor:
            blend = (log_weights.softmax(0)[..., None] * directions.flatten(2)).sum(0).view(x.shape)
            return self._projected(x.add(blend.sign_(), alpha=size), clean)

        return moved

    def _balanced(
        self,
        log_weights: Tensor,
        member_margins: Tensor,
        gradients: Tensor,
        size: float,
        x: Tensor,
        moved: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Correct the last step's log-weights, towards a step after which the predicted margins are equal."""
        gradients = gradients.flatten(2)
        reach = (size * gradients.abs().sum(2).mean(0)).clamp_min(1e-30)
        log_weights = (log_weights - log_weights.amax(0)).clamp_min(-_LOG_WEIGHT_LIMIT)
        for _ in range(self._nb_corrections):
            predicted = member_margins - (gradients * (moved(log_weights) - x).flatten(1)).sum(2)
            lag = (predicted - predicted.mean(0)) / reach
            log_weights = log_weights + (2 * lag).clamp(-_LOG_WEIGHT_LIMIT, _LOG_WEIGHT_LIMIT)
        return log_weights

    def _objective(self, goals: Tensor, targeted: bool) -> Objective:
        """The negated margin, made smooth so that all close rivals count."""
        return lambda logits: log_odds(2 * logits, goals) / (2 if targeted else -2)

    def _scaled(self, gradients: Tensor) -> Tensor:
        return unit(gradients.flatten(0, 1)).view(gradients.shape)

    def _first_log_weights(self, member_margins: Tensor) -> Tensor:
        return member_margins / 2

    def _step_size(self, step: int) -> float:
        return float(self.eps) * (1 + math.cos(math.pi * step / self.max_iter))

    def _keep(self, x: Tensor, best: Tensor, improved: Tensor) -> Tensor:
        return torch.where(per_image(improved, x), x, best)
