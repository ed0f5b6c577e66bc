"""A score attack on a defence that draws from a small set, whose state the scores give away."""

import statistics
from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.confirmation import confirm, confirm_clean
from art_vit.attacks.query.score_regression import ScoreRegression
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.query.smooth_basis import SmoothBasis
from art_vit.attacks.query.states import count_states, sort_by_state
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import rejections
from art_vit.threats.geometry import steepest

# The probes' root mean square, as a share of the pixel range: the least that survives rounding to 8 bits.
_PROBE_SIZE = 1 / 255
_NB_RIVALS = 9
# Each round spends one answer of each state on its mean, so a state needs a few in a round, and does well with more.
_LEAST_PER_STATE = 3
_AMPLE_PER_STATE = 8
_LEAST_ROUNDS = 2
_MOST_ROUNDS = 4
_LEAST_PROBES = 32
_MOST_PROBES = 2048
# The share of the budget that may go into counting the states.
_COUNTING_SHARE = 0.04
# The variance of what the basis cannot explain, over that of what it can: the states' gradients differ.
_RIDGE = 3.0
# The method is given up if, on its first images, it foretells less than this share of the answers' variance.
_TRIAL_IMAGES = 3
_LEAST_EXPLAINED = 0.1


@register_attack("StateRegression")
class StateRegression(ScoreRegression):
    """Takes a defence's noise out of the scores, where it draws from a few states: shifts, flips, or several models.

    The answers to probes of one grey level form a tight cluster for each state. With each cluster's mean taken off,
    a ridge regression gives the gradients of all near classes at once. The attack moves to the example for the most
    promising class, and probes again from there.

    It first sends the clean images a few times, on at most 4% of the queries. If equal answers show no such states, or
    if small probes foretell nothing, it is `ScoreRegression`, whose arguments it takes.

    :ivar nb_states: How many states the last `generate` counted. Infinite where it used `ScoreRegression`.
    """

    nb_states = float("inf")

    def _search(self, search: ScoreSearch) -> Tensor:
        budget = int(search.left().min())
        most_states = budget / (_LEAST_ROUNDS * _LEAST_PER_STATE)
        if budget >= _LEAST_ROUNDS * (_LEAST_PROBES + 1) / (1 - _COUNTING_SHARE):
            # Rounding to half precision would drown such small probes.
            with full_precision():
                ask = partial(search.probe, search.everyone, search.clean, within_budget=True)
                self.nb_states = count_states(ask, most_states, int(_COUNTING_SHARE * budget))
                if 1 < self.nb_states <= most_states:
                    examples = self._by_state(search, self._iterations())
                    if examples is not None:
                        return examples
        self.nb_states = float("inf")
        return super()._search(search)

    def _by_state(self, search: ScoreSearch, rounds: Iterable[int]) -> Tensor | None:
        """The example of each image, or None if the first images show that the method does not suit the model."""
        confirm_clean(search)
        ample = max(_LEAST_PROBES, _AMPLE_PER_STATE * self.nb_states)
        nb_rounds = min(max(int(int(search.left().max()) / ample), _LEAST_ROUNDS), _MOST_ROUNDS)
        fits = [_Fit(search, image, self.nb_states) for image in range(len(search.clean))]
        examples = search.clean.clone()
        explained = []
        for index, _ in zip(range(nb_rounds), rounds, strict=False):
            # One query is kept for asking about the example.
            counts = (search.left() // (nb_rounds - index) - 1).clamp_max(_MOST_PROBES)
            ids = search.active(counts >= _LEAST_PROBES // 2)
            for image, count in zip(ids.tolist(), counts[ids].tolist(), strict=True):
                examples[image] = fits[image].improve(count)
                explained.append(fits[image].explained)
                is_trial_over = not index and len(explained) == min(_TRIAL_IMAGES, len(ids))
                if is_trial_over and statistics.median(explained) < _LEAST_EXPLAINED:
                    return None
            confirm(search, ids, examples[ids])
        return examples


class _Fit:
    """One image's regression, over all its rounds. A gain is how far a wrong class is ahead of the label.

    :ivar explained: The share of the first round's variance within the states that it would foretell on new probes.
    """

    def __init__(self, search: ScoreSearch, image: int, nb_states: float) -> None:
        self._nb_states = nb_states
        self._search = search
        self._id = torch.tensor([image], device=search.device)
        self._clean = search.clean[image]
        self._centre = self._clean
        self._rivals: Tensor | None = None
        # The normal equations, and the number of answers in them less the number of means taken off.
        self._gram: Tensor | float = 0.0
        self._moments: Tensor | float = 0.0
        self._freedom = 0
        self.explained = 0.0

    def improve(self, nb_probes: int) -> Tensor:
        """Probe around the last example, and return the best one by all the answers so far."""
        search = self._search
        basis = SmoothBasis(self._clean)
        products, logits = self._probe(basis, nb_probes)
        gains = self._gains(logits)

        states = F.one_hot(sort_by_state(logits, self._nb_states)).float()
        averaging = states.T / states.sum(0)[:, None]
        levels = states @ (averaging @ gains)
        self._freedom += nb_probes - states.shape[1]
        # The states that are well fooled already count for less.
        best_levels = levels.amax(1)
        spread = best_levels.std().clamp_min(1e-12)
        weights = torch.sigmoid(-best_levels / spread).clamp_min(1e-6)
        slopes = self._solve(products - states @ (averaging @ products), gains - levels, weights / weights.mean())

        directions = search.on_free_pixels(self._id, basis.pixels(slopes.T))
        examples = search.clip(self._clean + search.eps * steepest(directions, search.order))
        foretold = (levels + (basis.products(examples - self._centre) @ slopes)[:, None]).amax(2)
        best = F.softplus(-foretold / spread).mean(1).argmin(0, keepdim=True)
        self._centre = examples[best][0]
        return self._centre

    def _probe(self, basis: SmoothBasis, count: int) -> tuple[Tensor, Tensor]:
        """Return the probes' products with the basis, as the range and the mask have left them, and the answers."""
        search = self._search
        products = []
        logits = []
        for coefficients in search.signs(count, len(basis)).split(search.batch_size):
            change = search.on_free_pixels(self._id, basis.pixels(coefficients * (_PROBE_SIZE * search.span)))
            points = search.clip(change.add_(self._centre))
            logits.append(search.logits(self._id.repeat(len(points)), points))
            products.append(basis.products(points - self._centre))
        return torch.cat(products), torch.cat(logits)

    def _gains(self, logits: Tensor) -> Tensor:
        search = self._search
        if not search.has_plain_rivals:
            return -search.loss(self._id.repeat(len(logits)), logits)[:, None]
        label = search.labels[self._id]
        if self._rivals is None:
            others = logits.mean(0).index_fill(0, label, -torch.inf)
            self._rivals = others.topk(min(_NB_RIVALS, len(others) - 1)).indices
        gains = logits[:, self._rivals] - logits[:, label]
        # A row of zeros would pass for a tie.
        return torch.where(rejections(logits)[:, None], gains.amin(), gains)

    def _solve(self, products: Tensor, gains: Tensor, weights: Tensor) -> Tensor:
        """Add a round to the ridge regression, and return each gain's coefficients in the basis."""
        self._gram = self._gram + products.T @ products
        self._moments = self._moments + products.T @ (gains * weights[:, None])
        ridge = (_RIDGE * self._gram.trace() / max(1, self._freedom)).clamp_min(1e-20)
        inverse = torch.linalg.inv(self._gram + ridge * torch.eye(len(self._gram), device=ridge.device))
        # Generalised cross-validation: the residuals, enlarged by the freedom that the fit has used up.
        residuals = gains - products @ (inverse @ (products.T @ gains))
        used = (inverse * self._gram).sum() / max(1, self._freedom)
        self.explained = float((1 - residuals.square().sum() / gains.square().sum() / (1 - used) ** 2).nan_to_num(0))
        return inverse @ self._moments
