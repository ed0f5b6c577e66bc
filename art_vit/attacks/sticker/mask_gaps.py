"""How far stickers are from fooling a `PatchCleanser` (Xiang et al. 2022, https://arxiv.org/abs/2108.09135).

A mask that hides the sticker votes as it does on the clean image. If no second mask changes that vote, it decides. So a
sticker must lie where each mask that hides it is in a pair that fails. From there it has two routes:

- It wins the majority of the single masks.
- It makes one mask, the partner in such a pair, give that pair's wrong class under every second mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.gradient.gaps import ANY_CLASS, Pairs, Quorum, Reading, unit_direction
from art_vit.attacks.sticker.canvas import Canvas
from art_vit.attacks.sticker.sticker_gaps import StickerGaps
from art_vit.estimators import PatchCleanser
from art_vit.estimators.gradients import input_gradient
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import ROUNDING, AsLogits, goal_reached, margins, top_classes

# Round by round: the rank of the partner that is tried at each place, or None for the majority.
_PARTNERS = (0, None, 1, 2)
# The views that an estimate reads.
_NB_ESTIMATED = 2
# In standard deviations of the logits: a view counts for half as much once it is fooled by this much.
_SOFTNESS = 0.25


class MaskGaps(StickerGaps):
    """An aim is a class for the majority, or `ANY_CLASS`. The aim K·(1 + m) + c is the class c under mask m.

    An aim has a view for each mask: that mask alone, or together with m. A step follows a random few of them.
    """

    def __init__(
        self,
        cleanser: PatchCleanser,
        member: AttackedModel,
        canvas: Canvas,
        labels: Tensor,
        generator: torch.Generator,
        *,
        targeted: bool,
        nb_views: int,
        batch_size: int,
    ) -> None:
        super().__init__([member], canvas, labels, Quorum(1, targeted), targeted=targeted, batch_size=batch_size)
        self.is_sampled = True
        self._cleanser = cleanser
        self._generator = generator
        self._nb_views = nb_views
        self._as_logits = AsLogits()
        self._nb_classes = member.nb_classes
        masks = cleanser.masks.to(labels.device)
        self._masks = torch.arange(len(masks), device=labels.device)
        self._hidden = masks.flatten(1).float()
        # For each mask, the places at which it hides the whole sticker.
        shown = F.max_pool2d(F.max_pool2d((~masks).float(), (canvas.side, 1), 1), (1, canvas.side), 1)
        self._covers = shown == 0
        self._table = self._under_all_pairs(canvas.clean)
        self._answers = top_classes(self._table)
        is_useful = goal_reached(self._answers, labels[:, None, None], targeted, None)
        # A mask that has one vote under all second masks decides the answer.
        decides = (self._answers == self._answers[:, :, :1]).all(2) & ~is_useful[:, :, 0]
        self.open_places = (decides.float() @ self._covers.flatten(1).float() == 0).unflatten(1, canvas.nb_places)
        # For a partner and a mask that hides the sticker: how far all the partner's views are from their pair's class.
        chosen = self._table.gather(3, self._answers.clamp_min(0)[:, :, None].expand(-1, -1, len(masks), -1))
        leads = self._table.amax(3, keepdim=True) - chosen
        self._distances = (leads.amax(2) + leads.mean(2)).masked_fill(~is_useful, torch.inf)

    def rival(self, turn: int) -> Tensor:
        """The class of the nearest partner, in the rounds that try partners."""
        if _PARTNERS[turn % len(_PARTNERS)] is None:
            return super().rival(turn // len(_PARTNERS))
        distances, pairs = self._distances.flatten(1).min(1)
        classes = self._answers.flatten(1).gather(1, pairs[:, None])[:, 0]
        aims = self._nb_classes * (1 + pairs // len(self._masks)) + classes
        return torch.where(distances.isfinite(), aims, super().rival(0))

    def aims(self, turn: int) -> Tensor:
        return self._labels if self._targeted else torch.full_like(self._labels, ANY_CLASS)

    def aims_at(self, images: Tensor, places: Tensor, turn: int) -> Tensor:
        """A partner suits a place if it gives one wrong class with all the masks that hide the sticker there."""
        majority = self.aims(turn)[images]
        rank = _PARTNERS[turn % len(_PARTNERS)]
        if rank is None:
            return majority
        covers = self._covers[:, *places.T].T
        first = covers.int().argmax(1)
        classes = self._answers[images, :, first]
        disagree = ((self._answers[images] != classes[:, :, None]) & covers[:, None]).any(2)
        distances, partners = (
            self._distances[images, :, first].masked_fill(disagree, torch.inf).sort(dim=1, stable=True)
        )
        nb_suited = distances.isfinite().sum(1, keepdim=True)
        partner = partners.gather(1, rank % nb_suited.clamp_min(1))
        return torch.where(
            nb_suited > 0, self._nb_classes * (1 + partner) + classes.gather(1, partner), majority[:, None]
        )[:, 0]

    def at(self, pairs: Pairs, points: Tensor) -> Reading:
        views = self._masks.expand(len(points), -1)
        with torch.no_grad():
            logits = self._logits(pairs, points, views)
        leads = self._leads(pairs, logits)
        has_partner = self._decoded(pairs)[0] >= 0
        won = leads < -ROUNDING * logits.nan_to_num(neginf=0).abs().amax(2)
        # The majority may be less than half, where the other votes are split.
        has_crossed = torch.where(has_partner, won.all(1), 3 * won.sum(1) > len(self._masks))
        gap = self._summed(pairs, leads)
        return Reading(gap, gap, has_crossed)

    def estimate(self, pairs: Pairs, points: Tensor, windows: Tensor) -> Reading:
        views = self._views(pairs, windows, _NB_ESTIMATED)
        with torch.no_grad():
            return self._estimated(pairs, views, self._logits(pairs, points, views))

    @torch.enable_grad()
    def with_direction(
        self, pairs: Pairs, points: Tensor, free: Tensor | None, share: float, log_weights: Tensor
    ) -> tuple[Reading, Tensor]:
        views = self._views(pairs, free, math.ceil(share * self._nb_views))
        total = torch.zeros_like(points)
        drawn = []
        for view in views.split(1, dim=1):
            x = points.detach().requires_grad_()
            logits = self._logits(pairs, x, view)
            leads = self._leads(pairs, logits)
            # The views that are well fooled already count for less.
            scale = logits.detach().nan_to_num(neginf=0).std(2).clamp_min(torch.finfo(logits.dtype).eps)
            total -= input_gradient((leads * F.sigmoid(1 + leads.detach() / (_SOFTNESS * scale))).sum(), x)
            drawn.append(logits.detach())
        self._members[0].gradients_taken += views.numel()
        return self._estimated(pairs, views, torch.cat(drawn, 1)), unit_direction(
            total if free is None else total * free
        )

    def confirm(self, pairs: Pairs, points: Tensor) -> Tensor:
        answers = top_classes(self._members[0].answers(points, 1)[0])
        return goal_reached(answers, self._labels[pairs.images], self._targeted, None)

    @torch.no_grad()
    @full_precision()
    def _under_all_pairs(self, clean: Tensor) -> Tensor:
        """The logits (images, M, M, K) of the clean images."""
        table = clean.new_empty(len(clean), len(self._masks), len(self._masks), self._nb_classes)
        mask_pairs = torch.combinations(self._masks, with_replacement=True)
        for numbers in torch.arange(len(clean) * len(mask_pairs), device=clean.device).split(self.batch_size):
            images = numbers % len(clean)
            masks = mask_pairs[numbers // len(clean)]
            logits = self._as_logits(self._cleanser.masked_logits(clean[images], masks))
            table[images, masks[:, 0], masks[:, 1]] = logits
            table[images, masks[:, 1], masks[:, 0]] = logits
        return table

    def _decoded(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """Each aim's partner, which is negative for the majority, and its class."""
        classes = torch.where(pairs.classes == ANY_CLASS, ANY_CLASS, pairs.classes % self._nb_classes)
        return pairs.classes // self._nb_classes - 1, classes

    def _second_masks(self, pairs: Pairs, views: Tensor) -> Tensor:
        partners = self._decoded(pairs)[0][:, None]
        return torch.where(partners < 0, views, partners)

    def _clean_views(self, pairs: Pairs) -> Tensor:
        return self._table[pairs.images[:, None], self._masks, self._second_masks(pairs, self._masks[None])]

    def _views(self, pairs: Pairs, windows: Tensor | None, count: int) -> Tensor:
        """Random masks (pairs, count), of those that hide least of the sticker."""
        priority = torch.rand(len(pairs.images), len(self._masks), generator=self._generator).to(self._hidden.device)
        if windows is not None:
            plane = windows.amax(1 if self._cleanser.channels_first else 3).flatten(1)
            priority -= plane @ self._hidden.T / self._canvas.side**2
        return priority.topk(min(count, len(self._masks))).indices

    def _logits(self, pairs: Pairs, points: Tensor, views: Tensor) -> Tensor:
        """The logits (pairs, views, K)."""
        masks = torch.stack([views, self._second_masks(pairs, views)], 2)
        return torch.stack([self._as_logits(self._cleanser.masked_logits(points, each)) for each in masks.unbind(1)], 1)

    def _leads(self, pairs: Pairs, logits: Tensor) -> Tensor:
        """By how much the aim's class loses each view. For `ANY_CLASS` it is the wrong class that they favour most."""
        favourite = logits.detach().mean(1).scatter(1, self._labels[pairs.images, None], -torch.inf).argmax(1)
        classes = self._decoded(pairs)[1]
        classes = torch.where(classes == ANY_CLASS, favourite, classes).repeat_interleave(logits.shape[1])
        return margins(logits.flatten(0, 1), classes, targeted=True).view(logits.shape[:2])

    def _summed(self, pairs: Pairs, leads: Tensor) -> Tensor:
        """The lead in the last view that must be won, and the mean lead in all that are not won yet."""
        last = torch.where(self._decoded(pairs)[0] < 0, leads.quantile(0.5, 1, interpolation="higher"), leads.amax(1))
        return last.relu() + leads.relu().mean(1)

    def _estimated(self, pairs: Pairs, views: Tensor, logits: Tensor) -> Reading:
        """As if the sticker moved the logits of all views as it moves those that were read."""
        clean = self._clean_views(pairs)
        shift = (logits - clean.take_along_dim(views[:, :, None], 1)).nan_to_num(0, 0, 0).mean(1, keepdim=True)
        leads = self._leads(pairs, clean + shift)
        # Without the lower bound of `_summed`, so that stickers which seem to succeed are ranked too.
        gap = self._summed(pairs, leads) + leads.amax(1).clamp_max(0)
        return Reading(gap, gap, torch.zeros_like(gap, dtype=torch.bool))
