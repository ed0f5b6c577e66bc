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
from art_vit.checks import check_number
from art_vit.threats.geometry import lengths, norm_order, per_image, unit

_HALVE_AREA_AT = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


@register_attack("Square")
class Square(ScoreAttack, SquareAttack):
    """Redraws one square of the perturbation at a time, and keeps it if the margin falls. One query a step.

    :param p_init: The share of the image that the first squares cover.
    :param nb_restarts: Fresh starts, which share `max_queries`.
    """

    declaration = replace(ScoreAttack.declaration, norms=(math.inf, 2.0))
    attack_params = [*ScoreAttack.attack_params, "norm", "eps", "p_init", "nb_restarts"]
    presets = {"gu2023": {"eps": OfRange(0.03), "max_iter": 100, "p_init": 0.8, "reread": True}}
    _upstream = SquareAttack
    _takes_large_steps = True

    def __init__(
        self,
        estimator: Any,
        *,
        eps: float = DEFAULT_EPS,
        norm: Any = np.inf,
        p_init: float = 0.8,
        nb_restarts: int = 1,
        **kwargs: Any,
    ) -> None:
        self.eps = eps
        self.norm = norm
        self.p_init = p_init
        self.nb_restarts = nb_restarts
        super().__init__(estimator, **kwargs)

    def _search(self, search: ScoreSearch) -> Tensor:
        affordable = ((self.max_queries // self.repeats - 1) // self.nb_restarts - 1) // (1 + self.reread)
        nb_steps = affordable if self.max_iter is None else min(self.max_iter, affordable)
        best = search.clean.clone()
        least = torch.full_like(search.clean_loss, torch.inf)
        for _ in range(min(self.nb_restarts, self.max_queries)):
            current, loss = self._descend(search, nb_steps)
            best = torch.where(per_image(loss < least, best), current, best)
            least = torch.minimum(loss, least)
        return best

    def _descend(self, search: ScoreSearch, nb_steps: int) -> tuple[Tensor, Tensor]:
        H, W = search.clean.shape[2:]
        start, redraw = (_stripes, _redraw_square) if norm_order(self.norm) == math.inf else (_bumps, _move_mass)
        # The perturbation at length 1, before clipping.
        pattern = start(search)
        ids = search.active()
        current = search.clip(search.clean.add(pattern, alpha=search.eps))
        loss = torch.full_like(search.clean_loss, torch.inf)
        loss[ids] = search.attempt(ids, current[ids], within_budget=True)
        for step in range(nb_steps):
            ids = search.active()
            if self.reread:
                loss[ids] = search.attempt(ids, current[ids], within_budget=True)
                ids = search.active()
            if not len(ids):
                break
            area = self.p_init / 2 ** bisect.bisect_left(_HALVE_AREA_AT, step / nb_steps) * H * W
            clean = search.clean.index_select(0, ids)
            used = pattern.index_select(0, ids) if redraw is _redraw_square else (current[ids] - clean) / search.eps
            proposal = redraw(search, used, round(math.sqrt(area)))
            candidates = search.clip(clean.add_(proposal, alpha=search.eps))
            new_loss = search.attempt(ids, candidates, within_budget=True)
            better = new_loss < loss[ids]
            for kept, new in (pattern, proposal), (current, candidates), (loss, new_loss):
                put(kept, ids, better, new)
        return current, loss

    def _check_params(self) -> None:
        super()._check_params()
        check_number("eps", self.eps, above=True)
        check_number("p_init", self.p_init, 0, 1, above=True)


def _stripes(search: ScoreSearch) -> Tensor:
    n, C, H, W = search.clean.shape
    return search.signs(n, C, 1, W).to(torch.int8).repeat(1, 1, H, 1)


def _redraw_square(search: ScoreSearch, pattern: Tensor, side: int) -> Tensor:
    n, C, H, W = pattern.shape
    side = max(1, min(side, H, W))
    rows, columns = (
        torch.arange(size, device=search.device) - search.integers(size - side + 1, n, 1) for size in (H, W)
    )
    down, across = (((each >= 0) & (each < side)).to(torch.int8) for each in (rows, columns))
    inside = down[:, None, :, None] * across[:, None, None, :]
    signs = search.signs(n, C, 1, 1).to(torch.int8)
    change = (signs - pattern).mul_(inside)
    # A square that is there already would ask the last question again, so it is turned round.
    same = change.flatten(1).abs().amax(1) == 0
    if not reads_are_free(same) or same.any():
        change -= 2 * signs * per_image(same, signs) * inside
    return change.add_(pattern)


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
