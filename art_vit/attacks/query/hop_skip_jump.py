"""HopSkipJump (Chen, Jordan and Wainwright 2020): https://arxiv.org/abs/1904.02144"""

import math
from dataclasses import replace

import torch
from art.attacks import evasion
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import BoundaryWalk
from art_vit.attacks.query.search import LabelSearch
from art_vit.attacks.query.selection import add_rows, probe_batches, put
from art_vit.attacks.settings import with_settings
from art_vit.threats.geometry import lengths, per_image, steepest

_MOST_HALVINGS = 15


@register_attack("HSJA", "HopSkipJump")
@with_settings
class HopSkipJump(BoundaryWalk, evasion.HopSkipJump):
    """Estimates the boundary's normal from probes, steps along it, and bisects back towards the image.

    Probes have ART's radius: a tenth of the pixel range at first, then 1% of the distance. `generate` also takes
    ART's `x_adv_init` and `mask`.

    :param init_eval: The probes of the first step. Step t takes √t times as many, up to `max_eval`.
    :param init_size: The random images to try as a start.
    """

    declaration = replace(BoundaryWalk.declaration, takes_mask=True)
    presets = {"gu2023": {"max_iter": 20, "max_eval": 10_000, "init_eval": 100, "init_size": 100}}
    _upstream = evasion.HopSkipJump

    norm: float | str = 2
    max_eval: int = 10_000
    init_eval: int = 100
    init_size: int = 100

    def _search(self, search: LabelSearch) -> None:
        size = search.clean[0].numel()
        halvings = math.ceil(math.log2(100 * (math.sqrt(size) if self.norm == 2 else size)))
        search.find_start(self.init_size)
        current = search.best.clone()
        ids = search.active()
        current[ids] = self._to_boundary(search, ids, current[ids], halvings)
        radius = torch.full_like(search.distance, 0.1 * search.span)
        for step in self._iterations():
            wanted = min(int(self.init_eval * math.sqrt(step + 1)), self.max_eval)
            # Leave enough for the step and the way back, or the probes would be wasted.
            counts = (search.left() - halvings - 3).clamp_max(wanted)
            ids = search.active(counts > 1)
            if not len(ids):
                break
            floor = max(2 * search.rounding * search.span, search.grain) * math.sqrt(size)
            probes = (self.probe_scale * radius[ids]).clamp_min(floor)
            direction = steepest(self._normal(search, ids, current[ids], probes, counts[ids]), search.order)
            length = search.distances(ids, current[ids]) / math.sqrt(step + 1)
            stepped = self._step(search, ids, current[ids], direction * per_image(length, direction))
            radius[ids] = 0.01 * search.distances(ids, stepped)
            current[ids] = self._to_boundary(search, ids, stepped, halvings)

    def _to_boundary(self, search: LabelSearch, ids: Tensor, far: Tensor, halvings: int) -> Tensor:
        steps = torch.full_like(ids, halvings)
        if self.norm == 2:
            return search.bisect(ids, search.on_segment(ids, far), steps)
        clean = search.clean[ids]
        reach = search.distances(ids, far)

        def in_box(rows: Tensor, shares: Tensor) -> Tensor:
            half_side = per_image(shares * reach[rows], far)
            return far[rows].clamp_(clean[rows] - half_side, clean[rows] + half_side)

        return search.bisect(ids, in_box, steps)

    def _normal(self, search: LabelSearch, ids: Tensor, points: Tensor, radius: Tensor, counts: Tensor) -> Tensor:
        signed = torch.zeros_like(points)
        plain = torch.zeros_like(points)
        balance = torch.zeros_like(radius)
        for rows in probe_batches(counts, self.batch_size):
            shape = (len(rows), *points.shape[1:])
            noise = search.normal(*shape) if self.norm == 2 else search.uniform(*shape).sub_(0.5)
            search.on_free_pixels(ids[rows], noise)
            centres = points[rows]
            scale = per_image(radius[rows] / lengths(noise).clamp_min(1e-30), noise)
            probes = search.clip(centres.addcmul(noise, scale))
            sides = search.fools(ids[rows], probes) * 2.0 - 1
            offsets = torch.sub(probes, centres, out=noise)
            add_rows(signed, rows, sides, offsets)
            add_rows(plain, rows, torch.ones_like(sides), offsets)
            balance.index_add_(0, rows, sides)
        baseline = torch.where(balance.abs() == counts, 0, balance / counts)
        return signed - per_image(baseline, plain) * plain

    def _step(self, search: LabelSearch, ids: Tensor, points: Tensor, step: Tensor) -> Tensor:
        """Halve the step until it stays adversarial. On a random model it may never, and then the point stays."""
        pending = torch.ones_like(ids, dtype=torch.bool)
        for halving in range(_MOST_HALVINGS):
            rows = search.rows_with_budget(ids, pending)
            if not len(rows):
                break
            candidates = search.clip(points[rows].add_(step[rows], alpha=0.5**halving))
            hit = search.attempt(ids[rows], candidates, within_budget=True)
            put(points, rows, hit, candidates)
            pending[rows] = ~hit
        return points
