"""A sticker attack that reads labels only.

A label alone cannot say which of two failing stickers is better. So the rest of the image is blended towards one that
gets a wrong answer, and a sticker is better if it needs less of that help. Cheng et al. 2019 make a score of the
distance to the boundary in the same way (https://arxiv.org/abs/1807.04457). The changes are those of `PatchRS`.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from art_vit.attacks.base import StickerAttack
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.confirmation import confirm, confirm_clean
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.attacks.query.search import LabelSearch
from art_vit.attacks.query.selection import put
from art_vit.attacks.settings import Flag, with_settings
from art_vit.attacks.sticker.painter import Painter, steps
from art_vit.threats.geometry import per_image

# Shares of the budget: until the first, random stickers get no help. Until the second, they are still tried.
_ALONE_UNTIL = 0.1
_FRESH_UNTIL = 0.25
# The guides change every so many queries, since each leads to another wrong class. One is tried for every so many.
_QUERIES_FOR_A_GUIDE = 700
_QUERIES_FOR_A_TRY = 80
# The stride is the help that a changed sticker must do without, as a share of the first help. It doubles while an
# unchanged sticker gains, and shrinks after each failure.
_FIRST_STRIDE = 0.1
_LEAST_STRIDE = 0.01
_GROW = 2.0
_SHRINK = 0.9
# So many tries of `random_images` run through all its kinds.
_KINDS_OF_NOISE = 16
_BISECTIONS = 6
# On a random model, a sticker is kept only if so many further answers are wrong too.
_CONFIRMATIONS = 4
_STEPS_BETWEEN_READINGS = 3
_STEPS_BETWEEN_FRESH = 3


@register_attack("LabelPatch")
@with_settings
class LabelPatch(QueryAttack, StickerAttack):
    """Tries random stickers, and then improves one until it needs no help from the rest of the image.

    Its queries change pixels outside the sticker, though its example does not. It blends in other images of the
    batch, and random ones. Pass images that meet the goal to `generate` as `x_adv_init`, where those may not.

    :param sticker: The side of the square, in pixels.
    :param reread: For a random model: ask about the current sticker again every few steps, and go on past the first
        wrong answer until many in a row are wrong.
    """

    declaration = replace(
        QueryAttack.declaration,
        norms=(),
        has_radius=False,
        has_sticker=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: attack.reread,
    )
    _takes_starts = True

    reread: Flag = False

    def _search(self, search: LabelSearch) -> Tensor:
        walk = _Walk(self, search)
        budget = self.max_queries // self.repeats
        nb_legs = math.ceil(budget / _QUERIES_FOR_A_GUIDE)
        nb_begun = 0
        for step, ids, progress in steps(search, self._iterations(), self.max_iter):
            if progress < _ALONE_UNTIL:
                walk.try_alone(ids, *walk.painter.fresh(len(ids)))
            elif nb_begun <= nb_legs * (progress - _ALONE_UNTIL) / (1 - _ALONE_UNTIL):
                walk.take_new_guides(math.ceil(budget / nb_legs / _QUERIES_FOR_A_TRY))
                nb_begun += 1
            else:
                walk.advance(ids, step, progress)
        search.found_no_start = ~walk.has_guide & (search.first_success < 0)
        return walk.painter.canvas.paste(search.everyone, walk.places, walk.pixels)


class _Walk:
    """Each image has a sticker, a guide that gets a wrong answer, and the share of the guide that the sticker needs."""

    def __init__(self, attack: LabelPatch, search: LabelSearch) -> None:
        self._search = search
        self._is_noisy = attack.reread
        self.painter = Painter(search, attack.sticker)
        self.places, self.pixels = self.painter.fresh(len(search.clean))
        self.has_guide = torch.zeros_like(search.done)
        self._towards_guide = torch.zeros_like(search.clean)
        self._help = torch.zeros_like(search.distance)
        self._stride = torch.zeros_like(search.distance)
        self._has_gained = torch.zeros_like(search.done)
        if self._is_noisy:
            confirm_clean(search)

    def try_alone(self, ids: Tensor, places: Tensor, pixels: Tensor) -> None:
        """Ask about stickers that get no help, and finish the images that they fool."""
        search = self._search
        points = self.painter.canvas.paste(ids, places, pixels)
        if self._is_noisy:
            hit = confirm(search, ids, points)
        else:
            hit = search.is_adversarial(ids, points, exact=True, within_budget=True)
            search.record(ids, points, hit)
            search.done[ids] = hit
        put(self.places, ids, hit, places)
        put(self.pixels, ids, hit, pixels)

    def take_new_guides(self, nb_tries: int) -> None:
        """Of other images and random ones, take the guide whose boundary is nearest."""
        search = self._search
        nearest = torch.full_like(self._help, torch.inf)
        for attempt in range(nb_tries):
            ids = search.active()
            if attempt % 2 or len(search.clean) == 1:
                guides = search.random_images(ids, int(search.integers(_KINDS_OF_NOISE, 1)))
            else:
                guides = search.clean[self.painter.others(ids)]
            if not attempt and search.start is not None:
                guides = search.start[ids]
            elif not attempt:
                suited, others = search.starts_among_others(~self.has_guide)
                guides[torch.searchsorted(ids, suited)] = others
            towards = guides - search.clean[ids]
            length = search.distances(ids, guides).clamp_min(1e-12)
            high = (nearest[ids] / length).clamp_max(1)
            rows = search.is_adversarial(ids, self._helped(ids, towards, high)).nonzero()[:, 0]
            ids = ids[rows]
            towards = towards[rows]
            high = high[rows]
            low = torch.zeros_like(high)
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                hit = search.is_adversarial(ids, self._helped(ids, towards, middle))
                low = torch.where(hit, low, middle)
                high = torch.where(hit, middle, high)
            nearest[ids] = high * length[rows]
            self._towards_guide[ids] = towards * per_image(high, towards)
            self._help.index_fill_(0, ids, 1)
            self._stride.index_fill_(0, ids, _FIRST_STRIDE)
            self.has_guide.index_fill_(0, ids, True)

    def advance(self, ids: Tensor, step: int, progress: float) -> None:
        """Change the stickers, and keep those that get a wrong answer with less help."""
        search = self._search
        if progress < _FRESH_UNTIL and not step % _STEPS_BETWEEN_FRESH:
            places, pixels = self.painter.fresh(len(ids))
        else:
            places, pixels = self.painter.changed(ids, self.places, self.pixels, step, progress)
        # A sticker that has just gained may need still less help, so it is asked about unchanged.
        again = self._has_gained[ids]
        places = torch.where(again[:, None], self.places[ids], places)
        pixels = torch.where(per_image(again, pixels), self.pixels[ids], pixels)
        share = self._help[ids] - self._stride[ids]
        share = share if self._is_noisy else share.clamp_min(0)
        points = self._helped(ids, self._towards_guide[ids], share, places, pixels)
        hit = search.fools(ids, points)
        for _ in range(_CONFIRMATIONS if self._is_noisy else 0):
            rows = hit.nonzero()[:, 0]
            hit[rows] = search.is_adversarial(ids[rows], points[rows])
        for kept, new in (self.places, places), (self.pixels, pixels), (self._help, share):
            put(kept, ids, hit, new)
        factor = torch.where(hit, torch.where(again, _GROW, 1), _SHRINK)
        self._stride[ids] = (self._stride[ids] * factor).clamp(_LEAST_STRIDE, 1)
        self._has_gained[ids] = hit
        if self._is_noisy and not step % _STEPS_BETWEEN_READINGS:
            # A lucky draw may have let a sticker through with too little help.
            ids = search.active(self.has_guide)
            holds = ~search.fools(ids, self._helped(ids, self._towards_guide[ids], self._help[ids]))
            self._help[ids] += holds * _GROW * (self._stride[ids] + _LEAST_STRIDE)
        needs_none = self._has_gained & ((self._help <= 0) | ~self.has_guide)
        if len(ids := search.active(needs_none)):
            self.try_alone(ids, self.places[ids], self.pixels[ids])

    def _helped(self, ids: Tensor, towards: Tensor, shares: Tensor, *sticker: Tensor) -> Tensor:
        """The images with a share of the way to their guides, and with these stickers, or else their own."""
        places, pixels = sticker or (self.places[ids], self.pixels[ids])
        canvas = self.painter.canvas
        outside = towards * (1 - canvas.windows(places))
        return self._search.clip(canvas.paste(ids, places, pixels).addcmul_(outside, per_image(shares, outside)))
