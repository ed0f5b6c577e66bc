"""The state of a query attack on one group of images: what it may ask, and the best that it has found."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from art_vit.attacks.base import known_labels
from art_vit.attacks.losses import log_odds
from art_vit.attacks.query.selection import put, reads_are_free
from art_vit.defences.aaa import mirror_margin
from art_vit.estimators.inputs import REJECTED
from art_vit.estimators.oracle import Oracle
from art_vit.estimators.scores import goal_reached, margins, rejections, top_classes
from art_vit.threats.geometry import lengths, per_image, within_radius

# Shares of its distance by which a point on the boundary is moved outwards, until float32 confirms it.
CLEARANCES = (0.001, 0.004, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
_WHITE_NOISE_TRIES = 3


@dataclass
class SearchProblem:
    """Images are (n, C, H, W) here, whatever the estimator's layout."""

    clean: Tensor
    labels: Tensor | None
    targeted: bool
    reject_class: int | None
    low: Tensor
    high: Tensor
    order: float
    eps: float | None
    rounding: float  # the model's relative rounding error; 0 in float32
    checkpoints: Tensor
    generator: torch.Generator
    batch_size: int
    mask: Tensor | None  # 1 where a pixel may change
    start: Tensor | None  # the caller's `x_adv_init`
    grain: float  # the grey level to which the model rounds its images, if it does
    noise_drowns_rounding: bool  # whether a defence's noise lets the queries run in bfloat16


class Search(ABC):
    """Opens with one query of each clean image, which gives its label if there is none, and may finish it at once.

    `ids` are sorted indices of images. Pass `within_budget=True` where they are sure to have enough queries `left`, as
    those from `active` have for one point each: the host then need not wait for a GPU to tell.
    """

    def __init__(self, oracle: Oracle, problem: SearchProblem) -> None:
        self._oracle = oracle
        self._problem = problem
        self.clean = problem.clean
        self.device = problem.clean.device
        self.rounding = problem.rounding
        self.span = float((problem.high - problem.low).max())
        self.eps = problem.eps or 0.0
        self.grain = problem.grain
        self.reject_class = problem.reject_class
        self.noise_drowns_rounding = problem.noise_drowns_rounding
        self.order = problem.order
        self.batch_size = problem.batch_size
        self.mask = problem.mask
        self.start = problem.start
        self.best = problem.clean.clone()
        self.distance = problem.clean.new_full((len(problem.clean),), torch.inf)
        self.curve = self.distance[:, None].repeat(1, len(problem.checkpoints))
        self.first_success = torch.full_like(oracle.spent, -1)
        self.done = torch.zeros_like(oracle.spent, dtype=torch.bool)
        self.found_no_start = torch.zeros_like(self.done)
        self.everyone = torch.arange(len(problem.clean), device=self.device)
        self._clean_logits = oracle.logits(self.everyone, problem.clean, exact=True, within_budget=True)[1]
        self.labels = self._own_labels() if problem.labels is None else problem.labels

    def _own_labels(self) -> Tensor:
        labels = top_classes(self._clean_logits.mean(1))
        if self.reject_class is not None:
            labels.masked_fill_(labels == self.reject_class, REJECTED)
        return known_labels(labels)

    @property
    def pixel_eps(self) -> float:
        """The root mean square change of a pixel in an example."""
        return self.eps / self.clean[0].numel() ** (1 / self.order)

    @abstractmethod
    def fools(self, ids: Tensor, points: Tensor) -> Tensor:
        """Whether the answer to each point meets the goal, for images that have the queries `left`."""

    def allow(self, max_queries: int) -> None:
        """Hold back the queries past so many, or give them out again."""
        self._oracle.limit = max_queries

    def left(self) -> Tensor:
        return self._oracle.left()

    def active(self, among: Tensor | None = None, nb_points: int = 1) -> Tensor:
        """The images that are not done, and can still ask about so many points."""
        is_active = self._oracle.can_pay(nb_points) & ~self.done
        return (is_active if among is None else is_active & among).nonzero().view(-1)

    def on_free_pixels(self, ids: Tensor, change: Tensor) -> Tensor:
        """Zero the change, in place, where the mask holds a pixel fixed."""
        return change if self.mask is None else change.mul_(self.mask[ids])

    def clip(self, points: Tensor) -> Tensor:
        """Clamp the points to the pixel range, in place."""
        return points.clamp_(self._problem.low, self._problem.high)

    def distances(self, ids: Tensor, points: Tensor) -> Tensor:
        return lengths(points - self.clean[ids], self.order)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._problem.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._problem.generator, device=self.device)

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self._problem.generator, device=self.device)

    def signs(self, *shape: int) -> Tensor:
        return self.integers(2, *shape) * 2.0 - 1

    def record(self, ids: Tensor, points: Tensor, hit: Tensor | None = None) -> None:
        """Note adversarial points, at most one for each image: all, or those that `hit` marks."""
        if hit is not None and reads_are_free(hit):
            rows = hit.nonzero()[:, 0]
            ids = ids[rows]
            points = points[rows]
            hit = None
        if not len(ids):
            return
        distance = self.distances(ids, points)
        spent = self._oracle.spent[ids]
        eps = self._problem.eps
        if hit is not None:
            distance = distance.masked_fill(~hit, torch.inf)
        put(self.best, ids, distance < self.distance[ids], points)
        self.distance[ids] = torch.minimum(distance, self.distance[ids])
        from_now = self._problem.checkpoints >= spent[:, None]
        self.curve[ids] = torch.where(from_now, self.distance[ids, None], self.curve[ids])
        inside = distance.isfinite() if eps is None else within_radius(distance, eps, self.span)
        put(self.first_success, ids, inside & (self.first_success[ids] < 0), spent)

    def _reached(self, ids: Tensor, logits: Tensor) -> Tensor:
        """For logits (queries, repeats, K), whether most of the repeats meet the goal."""
        hits = goal_reached(top_classes(logits), self.labels[ids, None], self._problem.targeted, self.reject_class)
        return 2 * hits.sum(1) > hits.shape[1]


class LabelSearch(Search):
    """Tells the attack whether a point is adversarial, and nothing more."""

    def __init__(self, oracle: Oracle, problem: SearchProblem) -> None:
        super().__init__(oracle, problem)
        self.done = self._reached(self.everyone, self._clean_logits)
        self.record(self.everyone, self.clean, self.done)

    def fools(self, ids: Tensor, points: Tensor) -> Tensor:
        return self.is_adversarial(ids, points, within_budget=True)

    def is_adversarial(
        self, ids: Tensor, points: Tensor, *, exact: bool = False, within_budget: bool = False
    ) -> Tensor:
        """False also where the budget has run out."""
        allowed, logits = self._oracle.logits(ids, points, exact=exact, within_budget=within_budget)
        if len(logits) == len(ids):
            return self._reached(ids, logits)
        return allowed.masked_scatter(allowed, self._reached(ids[allowed], logits))

    def attempt(self, ids: Tensor, points: Tensor, *, within_budget: bool = False) -> Tensor:
        """Ask about one point for each image, and record those that are adversarial."""
        hit = self.is_adversarial(ids, points, within_budget=within_budget)
        self.record(ids, points, hit)
        return hit

    def rows_with_budget(self, ids: Tensor, wanted: Tensor) -> Tensor:
        """The `wanted` positions in `ids` whose images have a query left."""
        return (wanted & self._oracle.can_pay()[ids]).nonzero()[:, 0]

    def bisect(self, ids: Tensor, point_at: Callable[[Tensor, Tensor], Tensor], steps: Tensor) -> Tensor:
        """The boundary on paths from clean (0) to adversarial (1); `point_at` takes positions in `ids` and shares."""
        low = self.clean.new_zeros(len(ids))
        high = self.clean.new_ones(len(ids))
        for step in itertools.count():
            rows = self.rows_with_budget(ids, steps > step)
            if not len(rows):
                break
            middle = (low[rows] + high[rows]) / 2
            hit = self.attempt(ids[rows], point_at(rows, middle), within_budget=True)
            low[rows] = torch.where(hit, low[rows], middle)
            high[rows] = torch.where(hit, middle, high[rows])
        return point_at(torch.arange(len(ids), device=self.device), high)

    def on_segment(self, ids: Tensor, far: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        clean = self.clean[ids]
        return lambda rows, shares: clean[rows].lerp_(far[rows], per_image(shares, far))

    def find_start(
        self, tries: int, draw: Callable[[Tensor, int], Tensor] | None = None, others_after: int = _WHITE_NOISE_TRIES
    ) -> None:
        """Find any adversarial point for each image, as `best`, and give up on the images where there is none.

        :param draw: Makes the random tries, from the images' indices and the try's number.
        :param others_after: After this many random tries, try another image of the group.
        """
        if self.start is not None:
            ids = self.active()
            self.attempt(ids, self._masked(ids, self.start[ids]), within_budget=True)
        for attempt in range(tries):
            ids = self.active(self.distance.isinf())
            if not len(ids):
                break
            self.attempt(ids, self._masked(ids, (draw or self.random_images)(ids, attempt)), within_budget=True)
            if attempt + 1 == min(others_after, tries):
                self.attempt(*self.starts_among_others(self.distance.isinf()), within_budget=True)
        self.found_no_start = self.distance.isinf()
        self.done |= self.found_no_start

    def starts_among_others(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Find the nearest other image whose answer would be a success. This takes no query.

        :return: The active `wanted` images that have one, and these starts, on the pixels that may change.
        """
        problem = self._problem
        answers = top_classes(self._clean_logits.mean(1))
        suits = goal_reached(answers[None], self.labels[:, None], problem.targeted, problem.reject_class)
        ids = self.active(wanted & suits.any(1))
        distances = torch.cdist(self.clean[ids].flatten(1), self.clean.flatten(1))
        return ids, self._masked(ids, self.clean[distances.masked_fill(~suits[ids], torch.inf).argmin(1)])

    def random_images(self, ids: Tensor, attempt: int) -> Tensor:
        """White noise first. A model may give all of it one class, so later tries are coarser, down to flat colour."""
        _, C, H, W = self.clean.shape
        tiles = max(H, W) if attempt < _WHITE_NOISE_TRIES else 2 ** (attempt % 4)
        noise = torch.nn.functional.interpolate(self.uniform(len(ids), C, min(H, tiles), min(W, tiles)), (H, W))
        return self._problem.low + (self._problem.high - self._problem.low) * noise

    def clear_boundary(self) -> None:
        """Spend the queries that were held back on moving each result to where rounding cannot undo it."""
        pending = (self.distance > 0) & self.distance.isfinite() & (self.left() > 0)
        for clearance in CLEARANCES if self.rounding else CLEARANCES[:1]:
            ids = self.rows_with_budget(self.everyone, pending)
            if not len(ids):
                break
            points = self.clip(self.clean[ids].lerp_(self.best[ids], 1 + clearance))
            hit = self.is_adversarial(ids, points, exact=True, within_budget=True)
            put(self.best, ids, hit, points)
            put(self.distance, ids, hit, self.distances(ids, points))
            pending[ids] = ~hit
        if self.rounding:
            self.distance.masked_fill_(pending, torch.inf)
            self.first_success.masked_fill_(pending, -1)
        self.curve = torch.maximum(self.curve, self.distance[:, None])

    def _masked(self, ids: Tensor, points: Tensor) -> Tensor:
        return points if self.mask is None else self.clean[ids].lerp_(points, self.mask[ids])


class ScoreSearch(Search):
    """Tells the attack a loss to lower. An image is done once it is adversarial by `margin`, in float32."""

    def __init__(
        self, oracle: Oracle, problem: SearchProblem, margin: float, aaa_period: float | None, odds: bool
    ) -> None:
        super().__init__(oracle, problem)
        self._margin = margin
        self._aaa_period = aaa_period
        self._odds = odds and not aaa_period
        # A target, a rejection and AAA's bent scores are allowed for in the loss alone.
        self.has_plain_rivals = not problem.targeted and self.reject_class is None and aaa_period is None
        self.clean_loss = self._judge(self.everyone, self.clean, self._clean_logits.mean(1, keepdim=True))

    def fools(self, ids: Tensor, points: Tensor) -> Tensor:
        return self.probe(ids, points, within_budget=True) < -self._margin

    def probe(self, ids: Tensor, points: Tensor, *, within_budget: bool = False) -> Tensor:
        """The loss at points that are no candidates. It is infinite where the budget has run out."""
        allowed, logits = self._oracle.logits(ids, points, within_budget=within_budget)
        return self._spread(allowed, self.loss(ids if len(logits) == len(ids) else ids[allowed], logits.mean(1)))

    def logits(self, ids: Tensor, points: Tensor) -> Tensor:
        """All the scores at points that are no candidates, for images that have the queries `left`."""
        return self._oracle.logits(ids, points, within_budget=True)[1].mean(1)

    def attempt(self, ids: Tensor, points: Tensor, *, within_budget: bool = False, tries: int = 1) -> Tensor:
        """The loss at one candidate for each image, or `within_budget` at `tries` of them, which follow each other."""
        allowed, logits = self._oracle.logits(ids, points, within_budget=within_budget)
        if len(logits) < len(ids):
            ids = ids[allowed]
            points = points[allowed]
        logits = logits.mean(1, keepdim=True)
        trusted = None
        if self.rounding:
            news = (self.first_success[ids] < 0) | (self._margins(ids, logits[:, 0]) <= -self._margin)
            trusted = self._reached(ids, logits) & news & self._oracle.can_pay(tries)[ids]
            rows = trusted.nonzero()[:, 0]
            confirmed = self._oracle.logits(ids[rows], points[rows], exact=True, within_budget=True)[1]
            logits[rows] = confirmed.mean(1, keepdim=True)
        return self._spread(allowed, self._judge(ids, points, logits, trusted, tries))

    def _judge(
        self, ids: Tensor, points: Tensor, logits: Tensor, trusted: Tensor | None = None, tries: int = 1
    ) -> Tensor:
        """Record the candidates that meet the goal, and return their losses."""
        loss = self.loss(ids, logits[:, 0])
        # Most steps fool no image. The log-odds cannot tell that, but the margin can.
        if reads_are_free(loss) and not self._odds and not (loss <= 0).any():
            return loss
        hit = self._reached(ids, logits) if trusted is None else self._reached(ids, logits) & trusted
        if not reads_are_free(hit) or hit.any():
            finished = hit & (self._margins(ids, logits[:, 0]) <= -self._margin)
            for turn in range(tries):
                part = slice(turn, None, tries)
                self.record(ids[part], points[part], hit[part])
                put(self.best, ids[part], finished[part], points[part])
                self.done[ids[part]] |= finished[part]
        return loss

    def _margins(self, ids: Tensor, logits: Tensor) -> Tensor:
        found = margins(logits, self.labels[ids], self._problem.targeted, self.reject_class)
        return found if self._aaa_period is None else found.sign() * mirror_margin(found.abs(), self._aaa_period)

    def loss(self, ids: Tensor, logits: Tensor) -> Tensor:
        """What the attack lowers. It is negative where the goal is met."""
        if not self._odds or self.reject_class is not None:
            return self._margins(ids, logits)
        # The log-odds rise and fall with the label's probability, and do not round to 1.
        odds = log_odds(logits, self.labels[ids])
        return (-odds if self._problem.targeted else odds).masked_fill_(rejections(logits), torch.inf)

    def _spread(self, allowed: Tensor, losses: Tensor) -> Tensor:
        if len(losses) == len(allowed):
            return losses
        return losses.new_full(allowed.shape, torch.inf).masked_scatter_(allowed, losses)
