"""How far points are from fooling one model or several, and in which direction that gap closes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.estimators.scores import ROUNDING, rejections
from art_vit.threats.geometry import lengths, per_image, unit

ANY_CLASS = -1
# A row of zeros is a rejection, and must not pass for a tie.
_REJECTED_GAP = 100.0
# The gradient follows a soft maximum over classes, at this share of the logits' standard deviation.
_TEMPERATURE = 0.1
# A random model's gap is a mean over this many draws. It is fooled once the gap is this many deviations below zero,
# and all the confirming draws are wrong.
_READING_DRAWS = 16
SAFE_DEVIATIONS = 3.0
_CONFIRMING_DRAWS = 48
# How fast weight moves to the members that lag, for each radius of lag, and the share of it that the next step keeps.
_BALANCING_RATE = 4.0
_BALANCING_MEMORY = 0.9
_LARGEST_LAG = 0.5


class Pairs(NamedTuple):
    """Indices of images, and for each the class to reach, or `ANY_CLASS`."""

    images: Tensor
    classes: Tensor

    def only(self, rows: Tensor) -> "Pairs":
        return Pairs(self.images[rows], self.classes[rows])


class Quorum(NamedTuple):
    """What counts as fooling several models.

    :param size: How many must be fooled. The gap is that of the last of the easiest so many.
    :param exclusive: The pair's class must beat all the others, and not only the label.
    """

    size: int
    exclusive: bool


class Reading(NamedTuple):
    """For each pair: its gap, the gap to the nearest class that would be a success, and whether that is crossed."""

    gap: Tensor
    margin: Tensor
    has_crossed: Tensor


class Gaps:
    """Measures gaps between logits in radii: 1 is what the image's first step would close on a linear model.

    That unit is free of the logits' scale, and makes the members of an ensemble comparable.

    :param labels: The true classes. For a targeted attack, the targets.
    """

    def __init__(
        self,
        members: Sequence[AttackedModel],
        clean: Tensor,
        labels: Tensor,
        quorum: Quorum,
        *,
        eps: float,
        order: float,
        batch_size: int,
    ) -> None:
        self.is_random = any(member.is_random for member in members)
        self.exclusive = quorum.exclusive
        self.nb_members = len(members)
        self.batch_size = batch_size
        self._members = members
        self._labels = labels
        self._eps = eps
        self._dual_order = 1 if order == math.inf else 2
        self._quorum = quorum.size
        self._clean_logits = [torch.cat([_draws(each, x) for x in clean.split(batch_size)], 1) for each in members]
        everyone = Pairs(torch.arange(len(clean), device=clean.device), torch.full_like(labels, ANY_CLASS))
        gaps = [self._gap(*each, everyone) for each in zip(members, self._clean_logits, strict=True)]
        self._noise = torch.stack([each.std(0, correction=0) for each in gaps])
        # Each image's first gradient sets its unit.
        self._units = torch.ones_like(self._noise)
        self._has_unit = torch.zeros_like(labels, dtype=torch.bool)

    def rivals(self, count: int) -> Tensor:
        """The wrong classes (images, count) that the members rank highest on the clean images."""
        means = [logits.mean(0) for logits in self._clean_logits]
        support = torch.stack([unit(logits - logits.mean(1, keepdim=True)) for logits in means]).sum(0)
        return support[:, : self._members[0].nb_classes].scatter(1, self._labels[:, None], -torch.inf).topk(count)[1]

    def noise(self, images: Tensor) -> Tensor:
        """The standard deviation of these images' gaps from draw to draw."""
        return (self._noise / self._units).amax(0)[images]

    def at_clean(self, pairs: Pairs) -> Reading:
        return self._reading(pairs, [logits[:, pairs.images] for logits in self._clean_logits])

    def at(self, pairs: Pairs, points: Tensor) -> Reading:
        return self._reading(pairs, [_draws(member, points) for member in self._members])

    def with_direction(
        self, pairs: Pairs, points: Tensor, free: Tensor | None, share: float, log_weights: Tensor
    ) -> tuple[Reading, Tensor]:
        """Also return the direction of length 1 in which the gap closes.

        :param free: For each pair, the pixels that may change; or None for all.
        :param share: Of a random member's `nb_draws`, to average over.
        :param log_weights: The members' weights (members, pairs) in the last step, which are updated in place.
        """
        logits = []
        gradients = []
        for member, noise in zip(self._members, self._noise[:, pairs.images], strict=True):
            member.free = free
            objective = partial(self._objective, member, pairs, noise)
            mean_logits, gradient = member.gradient(points, objective, nb_draws=math.ceil(share * member.nb_draws))
            logits.append(mean_logits[None])
            gradients.append(gradient)
        self._set_units(pairs.images, gradients)
        reading = self._reading(pairs, logits)
        if len(self._members) == 1:
            return reading, unit_direction(gradients[0])
        lag = self._member_gaps(pairs, logits) - reading.gap
        log_weights.mul_(_BALANCING_MEMORY).add_(lag.clamp(-_LARGEST_LAG, 0), alpha=_BALANCING_RATE)
        weights = log_weights.masked_fill(lag > 0, -torch.inf).softmax(0)
        parts = [
            per_image(weight, each) * unit_direction(each) for weight, each in zip(weights, gradients, strict=True)
        ]
        return reading, unit(torch.stack(parts).sum(0))

    def confirm(self, pairs: Pairs, points: Tensor) -> Tensor:
        """Whether points that have crossed also fool the members as they answer: in float32, and on many draws."""
        if all(member.answers_by_logits for member in self._members):
            return torch.ones_like(pairs.images, dtype=torch.bool)
        goal = self._goal(pairs)
        fooled = [
            self._gap(member, member.answers(points, _CONFIRMING_DRAWS), goal).amax(0) < 0 for member in self._members
        ]
        return torch.stack(fooled).sum(0) >= self._quorum

    def _goal(self, pairs: Pairs) -> Pairs:
        return pairs if self.exclusive else pairs._replace(classes=torch.full_like(pairs.classes, ANY_CLASS))

    def _reading(self, pairs: Pairs, logits: list[Tensor]) -> Reading:
        margins = self._member_gaps(self._goal(pairs), logits)
        largest = torch.stack([each.nan_to_num(neginf=0).abs().amax((0, 2)) for each in logits])
        # So that another batch's rounding keeps the point across the boundary.
        clearance = ROUNDING * largest + SAFE_DEVIATIONS * self._noise[:, pairs.images]
        nb_crossed = (margins < -clearance / self._units[:, pairs.images]).sum(0)
        return Reading(
            self._member_gaps(pairs, logits).sort(0).values[self._quorum - 1],
            margins.sort(0).values[self._quorum - 1],
            nb_crossed >= self._quorum,
        )

    def _member_gaps(self, pairs: Pairs, logits: list[Tensor]) -> Tensor:
        gaps = [self._gap(*each, pairs).mean(0) for each in zip(self._members, logits, strict=True)]
        return torch.stack(gaps) / self._units[:, pairs.images]

    def _gap(self, member: AttackedModel, logits: Tensor, pairs: Pairs) -> Tensor:
        blocking, wanted = self._sides(member, logits, pairs)
        return (blocking.amax(-1) - wanted.amax(-1)).masked_fill(rejections(logits), _REJECTED_GAP)

    def _sides(self, member: AttackedModel, logits: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The logits of the classes to be beaten, and of those that should win. All the others are −∞."""
        columns = torch.arange(logits.shape[-1], device=logits.device)
        is_any = pairs.classes[:, None] == ANY_CLASS
        # A column past the classes stands for a rejection.
        blocks = (columns == self._labels[pairs.images, None]) | (columns >= member.nb_classes)
        is_wanted = torch.where(is_any, ~blocks, columns == pairs.classes[:, None])
        blocks = ~is_wanted if self.exclusive else blocks
        return logits.masked_fill(~blocks, -torch.inf), logits.masked_fill(~is_wanted, -torch.inf)

    def _objective(self, member: AttackedModel, pairs: Pairs, noise: Tensor, logits: Tensor) -> Tensor:
        # A class that the model rules out has the logit −∞.
        is_finite = logits.isfinite()
        logits = torch.where(is_finite, logits, logits.detach().masked_fill(~is_finite, torch.inf).amin(1, True))
        temperature = (_TEMPERATURE * logits.detach().std(1, keepdim=True)).clamp_min(torch.finfo(logits.dtype).eps)
        blocking, wanted = self._sides(member, logits / temperature, pairs)
        gap = temperature[:, 0] * (blocking.logsumexp(1) - wanted.logsumexp(1))
        if not member.is_random:
            return -gap
        # The draws that are well fooled already count for less.
        return -gap * torch.where(noise > 0, F.sigmoid(gap.detach() / noise), 1)

    def _set_units(self, images: Tensor, gradients: list[Tensor]) -> None:
        reach = self._eps * torch.stack([lengths(gradient, self._dual_order) for gradient in gradients])
        is_new = ~self._has_unit[images] & (reach > 0)
        self._units[:, images] = torch.where(is_new, reach, self._units[:, images])
        self._has_unit.index_fill_(0, images, True)


def _draws(member: AttackedModel, points: Tensor) -> Tensor:
    return member.draws(points, _READING_DRAWS if member.is_random else 1)


def unit_direction(gradient: Tensor) -> Tensor:
    # Scaled by the largest entry first, since the squares of a tiny gradient would round to zero.
    return unit(unit(gradient, math.inf))
