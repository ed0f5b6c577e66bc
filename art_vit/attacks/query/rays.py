"""RayS, the ray searching attack (Chen and Gu 2020): https://arxiv.org/abs/2006.12792"""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS, OfRange
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.attacks.query.search import LabelSearch
from art_vit.attacks.query.selection import put
from art_vit.attacks.settings import Positive, with_settings, within
from art_vit.threats.geometry import per_image

_GOLDEN_STEP = 633  # of 1024


@register_attack("RayS")
@with_settings
class RayS(QueryAttack):
    """Flips ever smaller blocks of a sign vector, and keeps a flip if the boundary along it is no further. Labels only.

    It draws no random numbers. Where it fails, it returns its best direction at `eps`.

    :param max_iter: The flips to try.
    :param tolerance: Bisection stops at this share of the pixel range.
    """

    declaration = replace(QueryAttack.declaration, probes_leave_radius=True)
    presets = {
        "mahmood2021-cifar": {"eps": OfRange(0.031), "max_queries": 10_000},
        "mahmood2021-imagenet": {"eps": OfRange(0.062), "max_queries": 10_000},
    }
    norm = np.inf

    eps: Positive = DEFAULT_EPS
    tolerance: Annotated[float, within(1e-6, 1)] = 1e-3

    def _search(self, search: LabelSearch) -> Tensor:
        n = len(search.clean)
        size = search.clean[0].numel()
        blocks = _blocks(size, search.device)
        position = torch.arange(size, dtype=torch.int32, device=search.device)
        signs = torch.ones(n, size, dtype=torch.int8, device=search.device)
        # An image bisects while there is a gap between `low` and `radius`; otherwise it tries its next flip.
        radius = search.clean.new_full((n,), max(search.span, search.eps))
        low = radius.clone()
        flips = torch.zeros_like(search.first_success)
        last_kept = torch.zeros_like(search.first_success)
        most_flips = math.inf if self.max_iter is None else self.max_iter
        while True:
            bisecting = (radius - low > self.tolerance * search.span) | (low < search.eps)
            # After a whole round with no gain, the next would ask the same questions.
            spent = (flips - last_kept >= len(blocks)) | (flips >= most_flips)
            search.done |= spent & ~bisecting
            ids = search.active()
            if not len(ids):
                break
            bisecting = bisecting[ids]
            start, end = (blocks[flips[ids] % len(blocks)] * ~bisecting[:, None]).unbind(1)
            flipped = (position >= start[:, None]) & (position < end[:, None])
            trial = signs[ids] * (1 - 2 * flipped.to(torch.int8))
            # Trying `eps` first may end the search at once, and else shortens it.
            middle = torch.where(low[ids] < search.eps, search.eps, (low[ids] + radius[ids]) / 2)
            length = torch.where(bisecting, middle, radius[ids])
            hit = attempt_along(search, ids, trial, length)
            kept = hit & ~bisecting
            put(signs, ids, kept, trial)
            flips[ids] += ~bisecting
            last_kept[ids] = torch.where(hit & bisecting, flips[ids], last_kept[ids])
            low[ids] = torch.where(kept, 0, torch.where(bisecting & ~hit, length, low[ids]))
            radius[ids] = torch.where(hit, length, radius[ids])
            search.done |= search.first_success >= 0
        return finish_along(search, signs)


def attempt_along(search: LabelSearch, ids: Tensor, signs: Tensor, length: Tensor) -> Tensor:
    """Ask about the point at `length` along each image's signs. Inside the radius, only float32 can say yes."""
    points = _along(search, ids, signs, length)
    hit = search.fools(ids, points)
    if search.rounding:
        unconfirmed = hit & (search.distances(ids, points) <= search.eps * 1.001)
        hit &= ~unconfirmed
        rows = search.rows_with_budget(ids, unconfirmed)
        hit[rows] = search.is_adversarial(ids[rows], points[rows], exact=True, within_budget=True)
    search.record(ids, points, hit)
    return hit


def finish_along(search: LabelSearch, signs: Tensor) -> Tensor:
    """Give each image that was not fooled inside the radius its best direction at `eps`."""
    failed = (search.first_success < 0).nonzero()[:, 0]
    search.best[failed] = _along(search, failed, signs[failed], search.distance.new_full(failed.shape, search.eps))
    return search.best


def _along(search: LabelSearch, ids: Tensor, signs: Tensor, length: Tensor) -> Tensor:
    points = search.clean.index_select(0, ids)
    reach = per_image(length, points)
    if search.grain and search.eps >= search.grain:
        # Rounding would move all pixels to the next grey level at once, and hide any smaller gain.
        # Here they move one by one, in an order that the golden ratio spreads over the image.
        turn = (torch.arange(points.shape[1:].numel(), device=search.device) * _GOLDEN_STEP % 1024 + 0.5) / 1024
        reach = (reach / search.grain + turn.view(points.shape[1:])).floor_() * search.grain
    return search.clip(points.addcmul_(signs.view_as(points).float(), reach))


def _blocks(size: int, device: torch.device) -> Tensor:
    """Start and end of each flip: none, then all, halves, quarters and so on down to single values."""
    blocks = [torch.zeros(1, 2, dtype=torch.int32)]
    for level in range(math.ceil(math.log2(size)) + 1):
        length = math.ceil(size / 2**level)
        starts = torch.arange(0, size, length, dtype=torch.int32)
        blocks.append(torch.stack([starts, starts + length], dim=1))
    return torch.cat(blocks).to(device)
