"""The Square attack (Andriushchenko et al. 2020): https://arxiv.org/abs/1912.00049"""

import bisect
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import SquareAttack
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS, OfRange
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.query.selection import put, reads_are_free
from art_vit.attacks.settings import Positive, PositiveShare, with_settings
from art_vit.threats.geometry import lengths, per_image, unit

_HALVE_AREA_AT = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


@register_attack("Square")
@with_settings
class Square(ScoreAttack, SquareAttack):
    """Redraws one square of the perturbation at a time, and keeps it if the margin falls. One query a step.

    In L∞ and without `reread`, once half of a batch is fooled, the other images take two steps in each call of the
    model, and keep each square that helps. That keeps the batches full.

    :param p_init: The share of the image that the first squares cover.
    :param nb_restarts: Fresh starts, which share `max_queries`.
    """

    declaration = replace(ScoreAttack.declaration, norms=(math.inf, 2.0))
    presets = {"gu2023": {"eps": OfRange(0.03), "max_iter": 100, "p_init": 0.8, "reread": True}}
    _upstream = SquareAttack
    _takes_large_steps = True

    eps: Positive = DEFAULT_EPS
    norm: float | str = np.inf
    p_init: PositiveShare = 0.8
    nb_restarts: int = 1

    def _search(self, search: ScoreSearch) -> Tensor:
        affordable = ((self.max_queries // self.repeats - 1) // self.nb_restarts - 1) // (1 + self.reread)
        nb_steps = affordable if self.max_iter is None else min(self.max_iter, affordable)
        best = search.clean
        least = torch.full_like(search.clean_loss, torch.inf)
        for _ in range(min(self.nb_restarts, self.max_queries)):
            current, loss = self._descend(search, nb_steps)
            best = torch.where(per_image(loss < least, best), current, best)
            least = torch.minimum(loss, least)
        return best

    def _descend(self, search: ScoreSearch, nb_steps: int) -> tuple[Tensor, Tensor]:
        n, C, H, W = search.clean.shape
        is_linf = search.order == math.inf
        redraw = _Squares(search).redraw if is_linf else functools.partial(_redraw_bump, search)
        start = search.signs(n, C, 1, W) if is_linf else _bumps(search)
        current = search.clip(search.clean.add(start, alpha=search.eps)).contiguous()
        loss = torch.full_like(search.clean_loss, torch.inf)
        ids = search.active()
        loss[ids] = search.attempt(ids, current[ids], within_budget=True)
        room = min(n, self.batch_size // self.repeats) if is_linf and not self.reread else 0
        step = 0
        while step < nb_steps:
            tries = min(2 if 2 * len(ids) <= room else 1, nb_steps - step)
            ids = search.active(nb_points=tries)
            if self.reread:
                loss[ids] = search.attempt(ids, current[ids], within_budget=True)
                ids = search.active()
            if not len(ids):
                break
            area = self.p_init / 2 ** bisect.bisect_left(_HALVE_AREA_AT, step / nb_steps) * H * W
            before = loss.index_select(0, ids)
            after = redraw(current, ids, before, round(math.sqrt(area)), tries)
            loss.index_copy_(0, ids, torch.minimum(before, after))
            step += tries
        return current, loss


class _Squares:
    """The steps in L∞. They read and write only the pixels of their squares."""

    def __init__(self, search: ScoreSearch) -> None:
        self._search = search
        self._extremes = search.clip(torch.stack([search.clean - search.eps, search.clean + search.eps]))

    def redraw(self, current: Tensor, ids: Tensor, loss: Tensor, side: int, tries: int) -> Tensor:
        """Try so many squares on each image, keep in `current` those that lower `loss`, and return the least loss."""
        search = self._search
        _, C, H, W = current.shape
        corners, inside = _places((C, H, W), max(1, min(side, H, W)), search.device)
        rows = ids.repeat_interleave(tries)
        in_image = corners.take(search.integers(len(corners), len(rows), 1, 1)) + inside
        in_group = in_image.add(rows.view(-1, 1, 1), alpha=C * H * W)

        def painted(is_up: Tensor) -> Tensor:
            return self._extremes.take(in_group.add(is_up, alpha=current.numel()))

        is_up = search.integers(2, len(rows), C, 1)
        # A square that is there already would ask the last question again, so it is turned round.
        is_up ^= (painted(is_up) == current.take(in_group)).all((1, 2), keepdim=True)
        values = painted(is_up)
        candidates = current.index_select(0, rows)
        candidates.view(len(rows), -1).scatter_(1, in_image.flatten(1), values.flatten(1))
        losses = search.attempt(rows, candidates, within_budget=True, tries=tries).view(-1, tries)
        is_better = (losses < loss[:, None]).view(-1, 1, 1)
        for turn in range(tries):
            places = in_group[turn::tries]
            current.view(-1)[places] = values[turn::tries].where(is_better[turn::tries], current.take(places))
        return losses.amin(1)


@functools.lru_cache(maxsize=32)
def _places(shape: tuple[int, int, int], side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As indices into a flat image: each corner that a square may have, and each channel's pixels from its corner."""
    _, H, W = shape
    indices = torch.arange(math.prod(shape), device=device).view(shape)
    return indices[0, : H - side + 1, : W - side + 1].flatten(), indices[:, :side, :side].flatten(1)


def _redraw_bump(search: ScoreSearch, current: Tensor, ids: Tensor, loss: Tensor, side: int, tries: int) -> Tensor:
    """The step in L2, which has one try."""
    clean = search.clean.index_select(0, ids)
    proposal = _move_mass(search, (current[ids] - clean) / search.eps, side)
    candidates = search.clip(clean.add_(proposal, alpha=search.eps))
    new_loss = search.attempt(ids, candidates, within_budget=True)
    put(current, ids, new_loss < loss, candidates)
    return new_loss


@functools.lru_cache(maxsize=32)
def _two_peaks(side: int, device: torch.device) -> Tensor:
    def peak(height: int) -> Tensor:
        rows, columns = ((torch.arange(size) - size // 2).abs() for size in (height, side))
        ring = torch.maximum(rows[:, None], columns)
        values = (1 / torch.arange(1.0, side // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]
        return values / values.norm()

    return unit(torch.cat([peak(side // 2), -peak(side - side // 2)])[None])[0].to(device)


def _bump(search: ScoreSearch, n: int, side: int) -> Tensor:
    shape = _two_peaks(side, search.device)
    return torch.where(search.signs(n, 1, 1, 1) > 0, shape, shape.T) * search.signs(n, search.clean.shape[1], 1, 1)


def _bumps(search: ScoreSearch) -> Tensor:
    n, _, H, W = search.clean.shape
    side = max(1, min(H, W) // 5)
    pattern = torch.zeros_like(search.clean)
    for top in range(H % side // 2, H - side + 1, side):
        for left in range(W % side // 2, W - side + 1, side):
            pattern[..., top : top + side, left : left + side] = _bump(search, n, side)
    return unit(pattern)


def _window(top: Tensor, left: Tensor, side: int) -> tuple[Any, ...]:
    if reads_are_free(top):
        return ..., slice(int(top), int(top) + side), slice(int(left), int(left) + side)
    offsets = torch.arange(side, device=top.device)
    return ..., (top + offsets)[:, None], left + offsets


def _move_mass(search: ScoreSearch, pattern: Tensor, side: int) -> Tensor:
    """Empty one window, and put its share of the L2 length, and any unused length, into another."""
    n, C, H, W = pattern.shape
    side = min(max(3, side | 1), H, W)
    tops, lefts = (search.integers(size - side + 1, 2) for size in (H, W))
    filled, emptied = (_window(top, left, side) for top, left in zip(tops, lefts, strict=True))
    old = pattern[filled]
    new = _bump(search, n, side) + old / old.norm(dim=(2, 3), keepdim=True).clamp_min(1e-12)
    pattern[filled] = pattern[emptied] = 0
    free = ((1 - lengths(pattern) ** 2).clamp_min(0) / C).sqrt()
    pattern[filled] = new / new.norm(dim=(2, 3), keepdim=True).clamp_min(1e-12) * per_image(free, new)
    return unit(pattern)
