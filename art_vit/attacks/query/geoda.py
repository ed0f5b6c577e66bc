"""GeoDA, the geometric decision-based attack (Rahmati et al. 2020): https://arxiv.org/abs/2003.06468"""

import math
from dataclasses import replace

import numpy as np
import torch
from art.attacks import evasion
from torch import Tensor

from art_vit.attacks.dct import cosine_waves
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import BoundaryWalk
from art_vit.attacks.query.search import LabelSearch
from art_vit.attacks.query.selection import add_rows, probe_batches
from art_vit.attacks.settings import Positive, with_settings
from art_vit.errors import UserError
from art_vit.threats.geometry import lengths, per_image, steepest

_LINE_SEARCH_QUERIES = 20
_LEAST_PROBES = 50
_MOST_ROUNDS = 10_000
_NOISY_STARTS = 25
_START_TRIES = 100


@register_attack("GeoDA")
@with_settings
class GeoDA(BoundaryWalk, evasion.GeoDA):
    """Estimates the boundary's normal among low frequencies, and looks for the boundary along it from the image.

    :param sub_dim: The frequencies along each axis.
    :param max_iter: As in ART, about a number of queries.
    :param bin_search_tol: The L2 length at which bisection stops. ART's 0.1 leaves all probes on one side.
    :param lambda_param: Each round takes `lambda_param ** (-2/3)` times the probes of the last.
    :param sigma: The probes' standard deviation, as a share of the pixel range.
    """

    declaration = replace(BoundaryWalk.declaration, norms=(2.0, math.inf, 1.0), takes_mask=True)
    presets = {"gu2023": {"sub_dim": 20, "max_iter": 4000, "bin_search_tol": 1e-4, "lambda_param": 0.6, "sigma": 2e-4}}
    _upstream = evasion.GeoDA

    norm: float | str = 2
    sub_dim: int = 10
    bin_search_tol: Positive = 1e-4
    lambda_param: Positive = 0.6
    sigma: Positive = 2e-4

    def _search(self, search: LabelSearch) -> None:
        n, C, H, W = search.clean.shape
        rows, columns = (cosine_waves(size, search.device)[: self.sub_dim] for size in (H, W))
        sigma = search.span * max(self.sigma * self.probe_scale, 8 * search.rounding)
        # A probe is spread over all pixels, and must move them by about a grey level to be seen at all.
        sigma = max(sigma, search.grain * math.sqrt(H * W / (len(rows) * len(columns))))

        def ever_noisier(ids: Tensor, attempt: int) -> Tensor:
            if attempt >= _NOISY_STARTS:
                return search.random_images(ids, attempt)
            size = 0.02 * (attempt + 1) * search.span
            return search.clip(search.clean[ids] + size * search.normal(len(ids), C, H, W))

        search.find_start(_START_TRIES, ever_noisier, others_after=_NOISY_STARTS)
        current = search.best.clone()
        ids = search.active()
        current[ids] = self._to_boundary(search, ids, current[ids])
        normal = current.new_zeros(n, C, len(rows), len(columns))
        for wanted in self._schedule():
            counts = (search.left() - _LINE_SEARCH_QUERIES).clamp_max(wanted)
            ids = search.active(counts > 0)
            for batch in probe_batches(counts[ids], self.batch_size):
                owners = ids[batch]
                noise = search.normal(len(batch), *normal.shape[1:])
                offsets = search.on_free_pixels(owners, rows.T @ noise @ columns)
                probes = search.clip(current[owners].add_(offsets, alpha=sigma))
                sides = search.fools(owners, probes) * 2.0 - 1
                add_rows(normal, owners, sides / counts[owners], noise)
            direction = steepest(search.on_free_pixels(ids, rows.T @ normal[ids] @ columns), search.order)
            ids, crossed = self._cross(search, ids, direction)
            current[ids] = self._to_boundary(search, ids, crossed)

    def _schedule(self) -> list[int]:
        """The probes of each round: as many rounds as leave the first at least 50."""
        budget = self.max_queries // self.repeats
        budget = budget if self.max_iter is None else min(budget, self.max_iter)
        plan = np.array([max(0, budget - _LINE_SEARCH_QUERIES)])
        for nb_rounds in range(2, min(budget // _LEAST_PROBES, _MOST_ROUNDS)):
            growth = self.lambda_param ** (-2 / 3 * np.arange(nb_rounds))
            counts = (budget - (nb_rounds + 1) * _LINE_SEARCH_QUERIES) * growth / growth.sum()
            if counts.min() < _LEAST_PROBES:
                break
            plan = counts
        return plan.round().astype(int).tolist()

    def _cross(self, search: LabelSearch, ids: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Go further and further from the clean images, and return those that cross the boundary, and where."""
        points = search.clean[ids]
        crossed = torch.zeros_like(ids, dtype=torch.bool)
        for doubling in range(1, 8):
            rows = search.rows_with_budget(ids, ~crossed)
            if not len(rows):
                break
            length = per_image(search.distance[ids[rows]] * 2 ** (doubling - 0.5), points)
            points[rows] = search.clip(search.clean[ids[rows]].addcmul_(direction[rows], length))
            crossed[rows] = search.attempt(ids[rows], points[rows], within_budget=True)
        rows = crossed.nonzero()[:, 0]
        return ids[rows], points[rows]

    def _to_boundary(self, search: LabelSearch, ids: Tensor, far: Tensor) -> Tensor:
        tolerance = search.span * max(self.bin_search_tol, search.rounding)
        halvings = (lengths(far - search.clean[ids]) / tolerance).log2().ceil().clamp(0, 24)
        return search.bisect(ids, search.on_segment(ids, far), halvings)

    def _check_params(self) -> None:
        super()._check_params()
        if self.targeted:
            raise UserError("GeoDA has no targeted version. Use HopSkipJump or Boundary.")
