"""GFCS for a random model: a transferred example, improved by regression over the surrogates' directions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.query.confirmation import confirm
from art_vit.attacks.query.guided_search import GuidedSearch
from art_vit.estimators.precision import full_precision
from art_vit.threats.geometry import lengths, per_image, steepest, unit

MOST_DIRECTIONS = 48
# The label's lead over this many classes is followed apart, since the nearest need not be the easiest to reach.
_NB_RIVALS = 5
# Of every five directions, these are gradients of a surrogate. The rest are colours on a grid of at least this side.
_GRADIENT_PLACES = (0, 2)
_COARSEST_GRID = 4
# As multiples of an example's change: the probes' length, and the noise on the points where gradients are taken.
_PROBE_LENGTH = 2.0
_SCATTER = 2.0
# A model is not linear, so an example gains about this share of what the slopes promise.
_KEPT_PROMISE = 0.7
# The draws of each of two examples that decide between them.
_DUEL_DRAWS = 4
# Below this budget, making sure of an example would cost too much of it.
_BUDGET_TO_STOP_EARLY = 500


class _Trial(NamedTuple):
    """Several draws of one point for each image."""

    loss: Tensor
    hits: Tensor


class GuidedRegression:
    """Each round measures the target's slopes along some directions, and tries the example that they suggest.

    :param is_noisy: Otherwise one answer settles each question.
    """

    def __init__(self, search: GuidedSearch, start: Tensor, *, is_noisy: bool) -> None:
        self._search = search
        self._examples = start.clone()
        self._is_noisy = is_noisy
        others = search.clean_logits.scatter(1, search.labels[:, None], -torch.inf)
        self._rivals = others.topk(min(_NB_RIVALS, search.nb_classes - 1) if search.has_plain_rivals else 0).indices
        self._gradients = start.new_zeros(len(start), max(1, self._rivals.shape[1]), start[0].numel())

    def run(self, rounds: Iterable[int]) -> Tensor:
        """The example of each image."""
        search = self._search
        examples = self._examples
        if not self._is_noisy and len(ids := search.active()):
            search.attempt(ids, examples[ids])
        budget = int((search.left() * ~search.done).max())
        nb_rounds = max(1, math.ceil(budget / (2 * (MOST_DIRECTIONS + _DUEL_DRAWS))))
        draws = min(_DUEL_DRAWS, max(1, budget // 8)) if self._is_noisy else 1
        nb_directions = min(budget // nb_rounds // 2 - draws, examples[0].numel())
        for index in rounds if nb_directions > 0 else ():
            if self._is_noisy and budget >= _BUDGET_TO_STOP_EARLY:
                ids = search.active()
                confirm(search, ids, examples[ids])
            ids = search.active(search.left() >= 2 * (nb_directions + draws))
            if not len(ids):
                break
            challengers = self._challengers(ids, nb_directions, index)
            kept, new = (self._trial(ids, points, draws) for points in (examples[ids], challengers))
            # A defence may bend the scores, but it leaves the labels.
            wins = (new.loss < kept.loss) & (new.hits >= kept.hits)
            examples[ids] = torch.where(per_image(wins, challengers), challengers, examples[ids])
        return examples

    def _challengers(self, ids: Tensor, nb_directions: int, round_index: int) -> Tensor:
        search = self._search
        clean = search.clean[ids]
        directions = self._directions(ids, nb_directions, _COARSEST_GRID * (1 + round_index % 4))
        half_way = (self._examples[ids] - clean) / 2
        leads, slopes = self._measure(ids, clean + half_way, directions)
        gradients = self._gradients[ids]
        # Later rounds measure much the same directions again, so they average.
        gradients += (slopes.mT - gradients @ directions.mT) @ directions / min(round_index + 1, 3)
        self._gradients[ids] = gradients
        at_clean = leads - (gradients @ half_way.flatten(1)[:, :, None])[:, :, 0]
        promise = search.eps * lengths(gradients.flatten(0, 1), 1 if search.order == math.inf else 2).view_as(leads)
        easiest = (at_clean - _KEPT_PROMISE * promise).argmin(1)
        gradient = gradients[torch.arange(len(ids), device=ids.device), easiest].view_as(clean)
        return search.clip(clean.sub_(steepest(gradient, search.order), alpha=search.eps))

    def _directions(self, ids: Tensor, count: int, grid: int) -> Tensor:
        """Orthonormal, (images, count, pixels). The first is the example's own change."""
        search = self._search
        clean = search.clean[ids]
        examples = self._examples[ids]
        directions = clean.new_zeros(len(ids), count, clean[0].numel())
        directions[:, 0] = unit(examples - clean).flatten(1)
        for index in range(1, count):
            cycle, place = divmod(index - 1, 5)
            if place in _GRADIENT_PLACES:
                points = clean.lerp(examples, per_image(search.uniform(len(ids)), clean))
                points.add_(search.uniform(*clean.shape).sub_(0.5), alpha=2 * _SCATTER * search.pixel_eps)
                # With many classes, a mix of them all says little of the few that matter.
                mix = search.random_mix(len(ids)) if place else self._mix_of_rivals(ids)
                proposal = search.gradients(cycle % search.nb_surrogates, ids, search.clip(points), mix)
            else:
                proposal = search.on_free_pixels(ids, self._colour_blocks(len(ids), grid))
            proposal = unit(proposal).flatten(1)[:, None]
            proposal -= proposal @ directions[:, :index].mT @ directions[:, :index]
            # What is left of a direction that was there already is rounding error.
            directions[:, index] = unit(proposal[:, 0]) * (proposal.norm(dim=2) > 1e-3)
        return directions

    def _mix_of_rivals(self, ids: Tensor) -> Tensor:
        """The margin against a class that is drawn by its probability."""
        logits = self._search.clean_logits[ids]
        return self._search.margin_mix(ids, logits - (-self._search.uniform(*logits.shape).log()).log())

    def _colour_blocks(self, count: int, grid: int) -> Tensor:
        """Models mind coarse changes of colour, each in a way of its own that no surrogate foretells."""
        _, C, H, W = self._search.clean.shape
        blocks = self._search.normal(count, C, min(grid, H), min(grid, W))
        return F.interpolate(blocks - blocks.mean(1, keepdim=True) * (C > 1), (H, W))

    def _measure(self, ids: Tensor, centres: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """From pairs of opposite probes: the leads (images, rivals), and their slopes (images, directions, rivals)."""
        search = self._search
        n, count, nb_pixels = directions.shape
        length = _PROBE_LENGTH * search.pixel_eps * math.sqrt(nb_pixels)
        answers: dict[float, list[Tensor]] = {length: [], -length: []}
        for part in torch.arange(n * count, device=ids.device).split(search.batch_size):
            rows = part // count
            changes = directions.flatten(0, 1)[part].view(-1, *centres.shape[1:])
            for step, leads in answers.items():
                leads.append(self._leads(ids[rows], search.clip(centres[rows].add_(changes, alpha=step))))
        plus, minus = (torch.cat(leads).view(n, count, -1).nan_to_num(0, 0, 0) for leads in answers.values())
        return (plus + minus).mean(1) / 2, (plus - minus) / (2 * length)

    def _leads(self, ids: Tensor, points: Tensor) -> Tensor:
        search = self._search
        loss = search.probe(ids, points, within_budget=True)
        if not self._rivals.shape[1]:
            return loss[:, None]
        logits = search.latest_logits
        return logits.gather(1, search.labels[ids, None]) - logits.gather(1, self._rivals[ids])

    def _trial(self, ids: Tensor, points: Tensor, draws: int) -> _Trial:
        if not self._is_noisy:
            loss = self._search.attempt(ids, points)
            return _Trial(loss, loss < 0)
        with full_precision():
            losses = torch.stack([self._search.probe(ids, points, within_budget=True) for _ in range(draws)])
        hits = (losses < 0).sum(0)
        self._search.record(ids, points, hits > 0)
        return _Trial(losses.mean(0), hits)
