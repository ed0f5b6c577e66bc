"""The Boundary attack (Brendel, Rauber and Bethge 2018): https://arxiv.org/abs/1712.04248"""

import math
from dataclasses import replace

import torch
from art.attacks.evasion import BoundaryAttack
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import BoundaryWalk
from art_vit.attacks.query.search import LabelSearch
from art_vit.attacks.query.selection import indices_of, put, reads_are_free
from art_vit.attacks.settings import NonNegative, with_settings
from art_vit.threats.geometry import lengths, per_image, unit

_HALVINGS = 6


@register_attack("Boundary")
@with_settings
class Boundary(BoundaryWalk, BoundaryAttack):
    """A random walk along the boundary: sideways on the sphere around the image, then towards the image.

    :param delta: The first sideways step, as a share of the distance.
    :param epsilon: The first step towards the image, as a share of the distance.
    :param step_adapt: Shrinks a step that under 20% of the samples survive, and grows one that over 50% do.
    :param num_trial: The failed tries in a row after which the walk ends.
    :param sample_size: The samples in one step. ART's 20 leave too few steps in a budget of a few thousand queries.
    :param min_epsilon: The walk also ends once `epsilon` is smaller than this.
    """

    declaration = replace(BoundaryWalk.declaration, norms=(2.0,), takes_mask=True)
    presets = {"gu2023": {"max_iter": 5000, "sample_size": 20, "max_queries": 250_000}}
    _upstream = BoundaryAttack

    delta: NonNegative = 0.01
    epsilon: NonNegative = 0.01
    step_adapt: NonNegative = 0.667
    num_trial: int = 25
    sample_size: int = 5
    init_size: int = 100
    min_epsilon: NonNegative = 0.0

    def _group_size(self) -> int:
        return math.ceil(2 * super()._group_size() / self.sample_size)

    def _search(self, search: LabelSearch) -> None:
        search.find_start(self.init_size)
        # The walk's small steps would take hundreds of queries to reach the boundary.
        ids = search.active()
        search.bisect(ids, search.on_segment(ids, search.best[ids]), torch.full_like(ids, _HALVINGS))
        current = search.best.clone()
        delta = torch.full_like(search.distance, self.delta * self.probe_scale)
        epsilon = torch.full_like(delta, self.epsilon)
        failures = torch.zeros_like(search.first_success)
        steps = torch.zeros_like(search.first_success)
        # Images in either phase share a batch. Those with surviving samples are in the second.
        samples = current.new_empty(len(current), self.sample_size, *current.shape[1:])
        survived = torch.zeros(samples.shape[:2], dtype=torch.bool, device=search.device)
        while True:
            search.done |= (failures >= self.num_trial) | (epsilon < self.min_epsilon)
            search.done |= steps >= (math.inf if self.max_iter is None else self.max_iter)
            left = search.left()
            active = ~search.done & (left > 0)
            inward = active & survived.any(1)
            sideways = active & ~inward
            asked = (survived & inward[:, None]) | sideways[:, None]
            ids, drawing, places, moving, short = indices_of(
                active, sideways, asked.flatten(), (asked & inward[:, None]).flatten(), asked.sum(1) > left
            )
            if not len(ids):
                break
            samples[drawing] = self._on_sphere(search, drawing, current[drawing], delta[drawing])
            # `places` and `moving` count through all samples of all images. `position` finds them among `points`.
            points = samples.flatten(0, 1).index_select(0, places)
            position = asked.flatten().cumsum(0) - 1
            owners = moving // self.sample_size
            nearer = points[position[moving]].lerp_(search.clean[owners], per_image(epsilon[owners], points))
            points[position[moving]] = nearer
            hits = torch.zeros_like(asked)
            hits.view(-1)[places] = search.is_adversarial(
                places // self.sample_size, points, within_budget=not len(short)
            )
            ratio = hits.sum(1) / asked.sum(1)
            any_hit = hits.any(1)
            factor = torch.where(ratio < 0.2, self.step_adapt, torch.where(ratio > 0.5, 1 / self.step_adapt, 1.0))
            # Without the caps, a coin flip would grow the steps to infinity.
            delta = torch.where(sideways, (delta * factor).clamp_max(100), delta)
            epsilon = torch.where(inward, (epsilon * factor).clamp_max(0.99), epsilon)
            failures = torch.where(any_hit, 0, failures + active)
            arrived = inward & any_hit
            survived = torch.where(sideways[:, None], hits, survived & ~arrived[:, None])
            steps += arrived
            distance = torch.full(asked.shape, torch.inf, device=search.device)
            distance.view(-1)[moving] = lengths(nearer - search.clean[owners])
            closest = distance.masked_fill_(~hits, torch.inf).argmin(1, keepdim=True)
            chosen = position.view_as(asked).gather(1, closest)[:, 0]
            # Where reading is free, only the images that arrived are copied.
            ids = arrived.nonzero()[:, 0] if reads_are_free(arrived) else ids
            closer = points[chosen[ids]]
            put(current, ids, arrived[ids], closer)
            search.record(ids, closer, arrived[ids])

    def _on_sphere(self, search: LabelSearch, ids: Tensor, points: Tensor, delta: Tensor) -> Tensor:
        """Samples (n, sample_size, C, H, W) at the points' distance from the clean images."""
        clean = search.clean[ids].flatten(1)
        offset = points.flatten(1) - clean
        outward = unit(offset)
        shrink = (1 + delta**2).rsqrt()
        noise = search.normal(len(ids), self.sample_size, clean.shape[1])
        if search.mask is not None:
            noise *= search.mask[ids].flatten(1)[:, None]
        scale = (delta * shrink * lengths(offset))[:, None, None] / noise.norm(dim=2, keepdim=True)
        noise.baddbmm_(noise @ outward[:, :, None], outward[:, None], alpha=-1)
        samples = torch.addcmul((clean + offset * shrink[:, None])[:, None], noise, scale)
        return search.clip(samples.view(len(ids), self.sample_size, *points.shape[1:]))
