"""Gradient estimation by natural evolution strategies (Ilyas et al. 2018): https://arxiv.org/abs/1804.08598"""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS, OfRange
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.query.selection import add_rows, probe_batches, put
from art_vit.attacks.settings import Count, Flag, Positive, Share, with_settings
from art_vit.checks import check_count
from art_vit.errors import UserError
from art_vit.estimators.repeatability import watching_draws
from art_vit.estimators.views import Answers
from art_vit.threats.geometry import per_image, project, steepest, unit


@register_attack("NES")
@with_settings
class NES(ScoreAttack):
    """PGD on a gradient that is estimated from pairs of opposite Gaussian probes. Each step reads its point afresh.

    :param nb_samples: The probes in one step.
    :param sigma: Their standard deviation. In half precision, at least four rounding steps of the pixel range.
    :param tile: Probes are constant on squares of this many pixels, so there are fewer unknowns.
    :param eps_step: By default a quarter of `eps`.
    :param decay: The momentum.
    :param reread: Always true.
    """

    declaration = replace(
        ScoreAttack.declaration,
        norms=(math.inf, 2.0),
        takes_mask=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: attack.sigma >= attack.eps / 2 and attack.margin > 0,
    )
    presets = {
        "gu2023": {
            "eps": OfRange(0.05),
            "max_iter": 1000,
            "nb_samples": 100,
            "sigma": OfRange(0.001),
            "max_queries": 102_000,
        }
    }

    eps: Positive = DEFAULT_EPS
    norm: float | str = np.inf
    nb_samples: Annotated[int, partial(check_count, low=2)] = 50
    sigma: Positive = OfRange(0.001)
    tile: Count = 1
    eps_step: Positive | None = None
    decay: Share = 0.9
    reread: Flag = True

    def _search(self, search: ScoreSearch) -> Tensor:
        n, C, H, W = search.clean.shape
        order = search.order
        sigma = max(self.sigma, 4 * search.rounding * search.span, search.grain)
        current = search.clean.clone()
        best = search.clean.clone()
        lowest = search.clean_loss.clone()
        momentum = current.new_zeros(n, C, math.ceil(H / self.tile), math.ceil(W / self.tile))
        watch = None
        for _ in self._iterations():
            # One query for the new point, and in half precision one to confirm it.
            pairs = ((search.left() - (2 if search.rounding else 1)) // 2).clamp_max(self.nb_samples // 2)
            ids = search.active(pairs > 0)
            if not len(ids):
                break
            gradient = torch.zeros_like(momentum[ids])
            for rows in probe_batches(pairs[ids], max(1, self.batch_size // 2)):
                noise = search.normal(len(rows), *momentum.shape[1:])
                points = current[ids[rows]]
                offset = self._enlarged(search, ids[rows], noise)
                probes = torch.stack([points.add(offset, alpha=sigma), points.sub(offset, alpha=sigma)], dim=1)
                losses = search.probe(
                    ids[rows].repeat_interleave(2), search.clip(probes.flatten(0, 1)), within_budget=True
                )
                add_rows(gradient, rows, (losses[::2] - losses[1::2]).nan_to_num(0, 0, 0), noise)
            momentum[ids] = self.decay * momentum[ids] + unit(gradient)
            step = (self.eps_step or search.eps / 4) * steepest(self._enlarged(search, ids, momentum[ids]), order)
            current[ids] = stepped = search.clip(project(current[ids] - step, search.clean[ids], search.eps, order))
            # Asking `is_deterministic` would spend queries, so the first attempt is watched instead.
            with watching_draws(self.estimator) if watch is None else nullcontext(watch) as watch:
                loss = search.attempt(ids, stepped, within_budget=True)
            put(best, ids, loss < lowest[ids], stepped)
            lowest[ids] = torch.minimum(loss, lowest[ids])
        # On a random model the lowest loss may be a lucky draw.
        repeats = watch is not None and not watch.drew and Answers(self.estimator).can_be_watched
        use_best = (search.first_success >= 0) & repeats
        return torch.where(per_image(use_best, current), best, current)

    def _enlarged(self, search: ScoreSearch, ids: Tensor, tiles: Tensor) -> Tensor:
        """Values on tiles as a change of the free pixels."""
        H, W = search.clean.shape[2:]
        pixels = tiles if self.tile == 1 else F.interpolate(tiles, scale_factor=self.tile)[..., :H, :W]
        return search.on_free_pixels(ids, pixels)

    def _check_params(self) -> None:
        super()._check_params()
        if not self.reread:
            raise UserError("NES keeps no answer from one step to the next, so `reread` can only be True.")
