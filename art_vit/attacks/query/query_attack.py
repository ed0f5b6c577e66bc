"""The base of the query attacks: budgets, groups of images, and the record of a run."""

import itertools
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import field, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from art.estimators.classification import ClassifierMixin
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from art_vit.attacks.base import (
    BaseAttack,
    attack_seed,
    broadcast,
    check_norm,
    given_labels,
    given_mask,
    pixel_span,
    refuse_unknown,
)
from art_vit.attacks.declaration import Cost, Declaration
from art_vit.attacks.query.rounding import LEAST_BUDGET, noise_drowns_rounding
from art_vit.attacks.query.search import CLEARANCES, LabelSearch, ScoreSearch, Search, SearchProblem
from art_vit.attacks.settings import Count, CountOrZero, Flag, NonNegative, Positive, with_settings
from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.estimators.inputs import checked_images, to_tensor
from art_vit.estimators.oracle import Budget, Oracle
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import checking_scores_later
from art_vit.estimators.views import Answers
from art_vit.plurals import counted
from art_vit.progress import progress
from art_vit.threats.geometry import norm_order, per_image, within_radius

_BATCHES_IN_A_GROUP = 4


@with_settings
class QueryAttack(BaseAttack):
    """Attacks many images at once, and shows the model at most `max_queries` images for each.

    :param max_iter: By default, as many as `max_queries` allows. Schedules follow it.
    :param repeats: Ask each question this many times, and pay for each. Scores are averaged, and labels vote.
    :param batch_size: The images in one call of the model.
    :param channels_first: The layout, for an estimator that does not state it. By default, as the shape suggests.

    After `generate`, one entry for each image:

    :ivar queries: The queries spent.
    :ivar first_success: The query that first gave a wrong answer, inside `eps` if the attack has one; else −1.
    :ivar found_no_start: The attack must start from a point that meets the goal, and found none at any distance.
    :ivar distances: The least adversarial distance after each of `checkpoints` queries; infinite before there is one.
    """

    declaration = Declaration(
        ("labels",),
        has_budget=True,
        half_precision=True,
        cost=lambda attack: Cost(queries=attack.max_queries),
        passes_rejections=True,
    )
    _estimator_requirements = (BaseEstimator, ClassifierMixin)
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    _upstream: ClassVar[Any] = None
    # Whether `generate` takes `x_adv_init`.
    _takes_starts: ClassVar[bool] = False
    # Whether its queries differ by far more than bfloat16 rounds a pixel.
    _takes_large_steps: ClassVar[bool] = False

    norm: Any = field(default=2, init=False)
    max_queries: Count = 10_000
    max_iter: CountOrZero | None = None
    repeats: Count = 1
    batch_size: Count = 128
    channels_first: Flag | None = None
    seed: CountOrZero | None = None

    def __post_init__(self, estimator: Any) -> None:
        super().__post_init__(estimator)
        self._start_record(0)

    @classmethod
    def preset(cls, name: str, estimator: Any, **changes: Any) -> Self:
        """The attack with a paper's settings, from `presets`."""
        check_choice("name", name, cls.presets)
        return cls(estimator, **{**cls.presets[name], **changes})

    @property
    def succeeded(self) -> np.ndarray:
        """For each image, whether the attacker saw its goal met."""
        return self.first_success >= 0

    def success_curve(self, eps: float) -> np.ndarray:
        """The share of images with an adversarial point within `eps`, after each of `checkpoints` queries."""
        return within_radius(self.distances, eps, pixel_span(self.estimator)).mean(0)

    @torch.inference_mode(False)
    @torch.no_grad()
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs, mask=self.declaration.takes_mask, x_adv_init=self._takes_starts)
        x = checked_images(self.estimator, x)
        if x.ndim != 4:
            raise UserError(f"{type(self).__name__} attacks batches of images with 4 axes, not shape {x.shape}.")
        labels = given_labels(self, y, len(x))
        mask = given_mask(kwargs, x)
        if (start := kwargs.get("x_adv_init")) is not None:
            start = checked_images(self.estimator, broadcast("x_adv_init", start, x))
        answers = Answers(self.estimator)
        generator = torch.Generator(answers.device).manual_seed(attack_seed(self))
        # bfloat16 rounds away the small differences that these attacks read. A tiny budget cannot confirm a success.
        exact = answers.dtype != torch.float16 or self.max_queries < 10 * len(CLEARANCES) * self.repeats
        may_round = self._may_round(answers)
        self._start_record(len(x))
        x_adv = np.empty_like(x)
        if not len(x):
            return x_adv
        low, high = self.estimator.clip_values if self.estimator.clip_values is not None else self._range_of(x)
        low, high = (
            self._inward(np.broadcast_to(b, x[:1].shape) if np.ndim(b) else b, answers.device) for b in (low, high)
        )
        groups = np.array_split(np.arange(len(x)), math.ceil(len(x) / self._group_size()))
        total = len(x) * self.max_queries
        bar = progress(title=type(self).__name__, total=total, unit="query", unit_scale=True, verbose=self.verbose)
        with bar, checking_scores_later():
            for group in groups:
                budget = Budget(self.max_queries, self.repeats, self.batch_size, bar.update)
                oracle = Oracle(answers, len(group), self._is_channels_first(), budget)
                clean = self._inward(x[group], answers.device)
                problem = SearchProblem(
                    clean=clean,
                    labels=None if labels is None else torch.from_numpy(labels[group]).to(answers.device),
                    targeted=self.targeted,
                    reject_class=answers.reject_class,
                    low=low,
                    high=high,
                    order=norm_order(self.norm),
                    eps=self._radius(),
                    rounding=0.0 if exact else torch.finfo(torch.float16).eps,
                    checkpoints=torch.from_numpy(self.checkpoints).to(answers.device),
                    generator=generator,
                    batch_size=self.batch_size,
                    mask=None if mask is None else self._inward(mask[group], answers.device),
                    start=None if start is None else self._inward(start[group], answers.device),
                    grain=self._grain(),
                    noise_drowns_rounding=may_round and noise_drowns_rounding(oracle, clean),
                )
                with full_precision(exact and not problem.noise_drowns_rounding):
                    search = self._open(oracle, problem)
                    self._run(search)
                x_adv[group] = search.best.movedim(1, 1 if self._is_channels_first() else 3).numpy(force=True)
                self.queries[group] = oracle.spent.numpy(force=True)
                self.first_success[group] = search.first_success.numpy(force=True)
                self.found_no_start[group] = search.found_no_start.numpy(force=True)
                self.distances[group] = search.curve.numpy(force=True)
                bar.update(int((self.max_queries - self.queries[group]).sum()))
        if self.found_no_start.any():
            warnings.warn(
                f"{type(self).__name__} found no adversarial point at any distance for {self.found_no_start.sum()} of "
                f"{counted(len(x), 'image')}, which says little about their robustness. Attack more "
                "images of several classes together, or in Python pass misclassified starts as `x_adv_init`.",
                stacklevel=4,
            )
        return x_adv

    @abstractmethod
    def _search(self, search: Any) -> Any:
        """Attack one group of images. Return the point to submit for each image that is not done at the end."""

    def _open(self, oracle: Oracle, problem: SearchProblem) -> Search:
        """The search that shows the attack what it may read."""
        return LabelSearch(oracle, problem)

    def _run(self, search: Any) -> None:
        last = self._search(search)
        search.best = torch.where(per_image(search.done, last), search.best, last)

    def _may_round(self, answers: Answers) -> bool:
        is_worth_asking = self._takes_large_steps and self.max_queries >= LEAST_BUDGET * self.repeats
        return is_worth_asking and answers.dtype == torch.bfloat16 and answers.is_large_and_defended

    def _grain(self) -> float:
        return pixel_span(self.estimator) / 255 if getattr(self.estimator, "quantised", False) else 0.0

    def _radius(self) -> float | None:
        """A model that rounds its images would see an L∞ radius rounded too, perhaps upwards."""
        eps = getattr(self, "eps", None)
        grain = self._grain()
        if eps is None or not 0 < grain <= eps or norm_order(self.norm) != math.inf:
            return eps
        return min(eps, math.floor(eps / grain + 1e-4) * grain)

    def _group_size(self) -> int:
        return _BATCHES_IN_A_GROUP * self.batch_size

    def _iterations(self) -> Iterable[int]:
        return itertools.count() if self.max_iter is None else range(self.max_iter)

    def _start_record(self, nb_images: int) -> None:
        self.checkpoints = np.unique(np.geomspace(1, self.max_queries, 64).round().astype(np.int64))
        self.queries = np.zeros(nb_images, np.int64)
        self.first_success = np.full(nb_images, -1)
        self.found_no_start = np.zeros(nb_images, bool)
        self.distances = np.full((nb_images, len(self.checkpoints)), np.inf, np.float32)

    def _range_of(self, x: np.ndarray) -> tuple[float, float]:
        if x.min() == x.max():
            raise UserError(
                "The pixel range cannot be told from images of one value. Give the estimator `clip_values`."
            )
        return x.min(), x.max()

    def _is_channels_first(self) -> bool:
        shape = self.estimator.input_shape
        guess = shape[0] <= shape[-1] if self.channels_first is None else self.channels_first
        return getattr(self.estimator, "channels_first", guess)

    def _inward(self, x: Any, device: torch.device) -> Tensor:
        tensor = to_tensor(np.array(x), device)
        return tensor if self._is_channels_first() or tensor.dim() < 4 else tensor.movedim(3, 1).contiguous()

    def _check_params(self) -> None:
        for name in self.attack_params:
            if isinstance(getattr(self, name), np.generic):
                setattr(self, name, getattr(self, name).item())
        super()._check_params()
        if "norm" in self.attack_params:
            order = check_norm(type(self).__name__, self.norm, self.declaration.norms)
            # As ART spells it.
            self.norm = self.norm if self.norm in ("inf", order) else order
        if self.repeats > self.max_queries:
            raise UserError(
                f"`repeats` is {self.repeats}, so one answer costs more than the `max_queries` of {self.max_queries}. "
                "Lower `repeats`, or raise `max_queries`."
            )
        if self.channels_first is not None and self.channels_first != self._is_channels_first():
            raise UserError(f"`channels_first` is {self.channels_first}, but the estimator states the opposite.")
        if self._upstream is not None:
            settings = {name: getattr(self, name) for name in self.attack_params}
            self._upstream._check_params(SimpleNamespace(**{**settings, "max_iter": 1, "batch_size": 1}))


@with_settings
class ScoreAttack(QueryAttack):
    """Reads logits or probabilities.

    :param margin: Go on past the first wrong answer, until it is wrong by this many logits.
    :param reread: Ask about the current point afresh at each step, so that one lucky draw cannot freeze the search.
    :param aaa_period: Undo the AAA defence of this period.
    """

    declaration = replace(QueryAttack.declaration, needs=("scores",))
    _reads_odds: ClassVar[bool] = False

    margin: NonNegative = 0.0
    reread: Flag = False
    aaa_period: Positive | None = None

    def _open(self, oracle: Oracle, problem: SearchProblem) -> ScoreSearch:
        return ScoreSearch(oracle, problem, self.margin, self.aaa_period, self._reads_odds)


@with_settings
class BoundaryWalk(QueryAttack):
    """Reads labels only, starts from any adversarial point, and returns the closest that it finds.

    :param probe_scale: Multiplies the size of the probes. A noise defence hides small ones.
    """

    declaration = replace(
        QueryAttack.declaration, norms=(2.0, math.inf), has_radius=False, probes_leave_radius=True, revision=1
    )
    _takes_starts = True

    probe_scale: Positive = 1.0

    def _run(self, search: LabelSearch) -> None:
        held_back = min(len(CLEARANCES) if search.rounding else 1, self.max_queries // self.repeats // 10)
        search.allow(self.max_queries - held_back * self.repeats)
        self._search(search)
        search.allow(self.max_queries)
        search.clear_boundary()

    @abstractmethod
    def _search(self, search: LabelSearch) -> None:
        """Ask `search` about points. It keeps the closest adversarial one of each image."""
