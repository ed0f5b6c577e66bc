"""Gradient First, Coimage Second (Lord, Mueller and Bertinetto 2022): https://arxiv.org/abs/2203.08725"""

import math
from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS
from art_vit.attacks.declaration import Cost, register_attack
from art_vit.attacks.query.guided_regression import MOST_DIRECTIONS, GuidedRegression
from art_vit.attacks.query.guided_search import GuidedSearch
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.search import SearchProblem
from art_vit.attacks.query.selection import indices_of, put
from art_vit.attacks.settings import Count, Flag, Positive, with_settings
from art_vit.attacks.transfer.mef import MEF
from art_vit.attacks.transfer.transfer_attack import Surrogates, single_models
from art_vit.errors import UserError
from art_vit.estimators.ensemble import check_compatible
from art_vit.estimators.inputs import real_classes, to_tensor
from art_vit.estimators.interface import Classifier
from art_vit.estimators.oracle import Oracle
from art_vit.estimators.precision import full_precision
from art_vit.estimators.scores import same_answers
from art_vit.estimators.views import as_tensor_classifier
from art_vit.threats.geometry import per_image, project, steepest

# A random choice between two models passes this many repeats unnoticed once in 4,000 runs.
_REPEATS_TO_SEE_NOISE = 12
_VALUES_IN_A_GROUP = 2**28


def _cost(attack: "GFCS") -> Cost:
    transfer = 0 if attack.noisy is False else attack.transfer_steps * attack.nb_copies
    return Cost(queries=attack.max_queries, gradients=attack.max_queries + transfer)


@register_attack("GFCS")
@with_settings
class GFCS(ScoreAttack):
    """Reads the target's scores, and takes its directions from the gradients of other models.

    The paper's search tries a step along each surrogate's gradient of the margin, both ways, and keeps one that lowers
    the target's margin. When all fail, it tries the gradients of random mixes of a surrogate's logits.

    A random model's lucky draws mislead that test, so there is a second form, by regression. It starts from the
    example that `MEF` transfers, and measures the target's slopes with large probes, which leave the radius. It takes
    the example that the slopes suggest only if that does better over several draws.

    :param surrogates: One model or a list, with the target's classes and pixel range, and of any input size.
    :param noisy: `False` is the paper's search, and `True` the regression. By default it asks about the clean images
        again, and takes the regression if an answer differs. Otherwise the paper's search gets the first quarter of
        the budget, and the regression takes on the images that are left.
    :param eps_step: The step of the paper's search. By default `eps` in L∞, and half of it in L2.
    :param transfer_steps: MEF's steps.
    :param nb_copies: MEF's copies in each step. Pass `x_adv_init` to `generate` to start from your own examples.
    """

    declaration = replace(
        ScoreAttack.declaration,
        needs=("scores", "surrogate"),
        norms=(math.inf, 2.0),
        cost=_cost,
        takes_mask=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: attack.noisy is not False,
    )
    _takes_starts = True

    surrogates: Surrogates = field(default=(), kw_only=False)
    eps: Positive = DEFAULT_EPS
    norm: float | str = np.inf
    noisy: Flag | None = None
    eps_step: Positive | None = None
    transfer_steps: Count = 20
    nb_copies: Count = 20

    def _open(self, oracle: Oracle, problem: SearchProblem) -> GuidedSearch:
        return GuidedSearch(oracle, problem, self.margin, self.aaa_period, self._models())

    def _search(self, search: GuidedSearch) -> Tensor:
        if (start := search.start) is not None:
            start = search.clean + search.on_free_pixels(search.everyone, start - search.clean)
            start = search.clip(project(start, search.clean, search.eps, search.order))
        if self.noisy or (self.noisy is None and self._answers_vary(search)):
            # One wrong answer to a clean image may be luck.
            search.done.zero_()
            start = self._transferred(search, search.everyone) if start is None else start
            return GuidedRegression(search, start, is_noisy=True).run(self._iterations())
        if self.noisy is not None:
            return self._descend(search, start)
        search.allow(self.max_queries // 4)
        last = self._descend(search, start)
        search.allow(self.max_queries)
        if len(ids := (search.first_success < 0).nonzero()[:, 0]):
            last[ids] = self._transferred(search, ids) if start is None else start[ids]
        return GuidedRegression(search, last, is_noisy=False).run(self._iterations())

    def _descend(self, search: GuidedSearch, start: Tensor | None) -> Tensor:
        """The paper's search."""
        current = search.clean.clone()
        loss = search.clean_loss.clone()
        logits = search.clean_logits.clone()
        # The failed tries since the last gain. Each direction gets two, one each way.
        failures = torch.zeros_like(search.first_success)
        steps = torch.zeros_like(current)
        step_size = self.eps_step or search.eps / (1 if search.order == math.inf else 2)

        def attempt(ids: Tensor, points: Tensor) -> Tensor:
            new_loss = search.attempt(ids, points, within_budget=True)
            better = new_loss < loss[ids]
            for kept, new in (current, points), (loss, new_loss), (logits, search.latest_logits):
                put(kept, ids, better, new)
            return better

        if start is not None and len(ids := search.active()):
            attempt(ids, start[ids])
        for _ in self._iterations():
            if self.reread and len(ids := search.active(search.left() > 1)):
                loss[ids] = search.attempt(ids, current[ids], within_budget=True)
            turn = failures // 2
            is_active = ~search.done & (search.left() > 0)
            needs_direction = is_active & (failures % 2 == 0)
            ids, *askers = indices_of(
                is_active, *(needs_direction & (turn % search.nb_surrogates == k) for k in range(search.nb_surrogates))
            )
            if not len(ids):
                break
            for surrogate, rows in enumerate(askers):
                if len(rows):
                    is_first = turn[rows, None] < search.nb_surrogates
                    mix = torch.where(is_first, search.margin_mix(rows, logits[rows]), search.random_mix(len(rows)))
                    steps[rows] = steepest(search.gradients(surrogate, rows, current[rows], mix), search.order)
            lengths = step_size * (2.0 * (failures[ids] % 2) - 1)
            points = current[ids].addcmul_(steps[ids], per_image(lengths, current))
            better = attempt(ids, search.clip(project(points, search.clean[ids], search.eps, search.order)))
            failures[ids] = (failures[ids] + 1) * ~better
        return current

    def _answers_vary(self, search: GuidedSearch) -> bool:
        for _ in range(min(math.ceil(_REPEATS_TO_SEE_NOISE / len(search.clean)), int(search.left().min()) // 2)):
            with full_precision():
                search.probe(search.everyone, search.clean, within_budget=True)
            if not same_answers(search.latest_logits, search.clean_logits).all():
                return True
        return False

    def _transferred(self, search: GuidedSearch, ids: Tensor) -> Tensor:
        models = self._models()
        axis = 1 if models[0].channels_first else 3
        x = search.clean[ids].movedim(1, axis).numpy(force=True)
        mask = None if search.mask is None else search.mask[ids].movedim(1, axis).numpy(force=True)
        shared = {name: getattr(self, name) for name in ("norm", "nb_copies", "targeted", "batch_size")}
        attack = MEF(models, search.eps, self.transfer_steps, seed=int(search.integers(2**31)), verbose=False, **shared)
        x_adv = attack.generate(x, search.labels[ids].numpy(force=True), mask=mask)
        return search.clip(to_tensor(x_adv, search.device).movedim(axis, 1).contiguous())

    def _models(self) -> list[PyTorchClassifier]:
        given = self.surrogates if isinstance(self.surrogates, Sequence) else [self.surrogates]
        return [model for surrogate in given for model in single_models(surrogate)]

    def _group_size(self) -> int:
        values = MOST_DIRECTIONS * math.prod(self.estimator.input_shape)
        return max(1, min(super()._group_size(), _VALUES_IN_A_GROUP // values))

    def _check_params(self) -> None:
        super()._check_params()
        if self.noisy and (self.eps_step is not None or self.reread):
            raise UserError(
                "`eps_step` and `reread` belong to the paper's search, which is not used with `noisy=True`. Leave them "
                "out."
            )
        shape = self.estimator.input_shape
        check_surrogates(self.estimator, self._models(), shape[0 if self._is_channels_first() else -1])


def check_surrogates(target: Classifier, surrogates: Sequence[PyTorchClassifier], nb_channels: int) -> None:
    """Require models with gradients, to which the target's images and labels mean the same."""
    if not surrogates or not all(isinstance(surrogate, PyTorchClassifier) for surrogate in surrogates):
        raise UserError("`surrogates` must be a PyTorchClassifier, or a list of at least one.")
    check_compatible([as_tensor_classifier(surrogate) for surrogate in surrogates])
    first = surrogates[0]
    traits = {
        "number of classes": (real_classes(target), first.nb_classes),
        "`clip_values`": tuple(np.asarray(model.clip_values).tolist() for model in (target, first)),
        "number of channels": (nb_channels, first.input_shape[0 if first.channels_first else -1]),
    }
    for name, (targets, surrogates_own) in traits.items():
        if targets != surrogates_own:
            raise UserError(f"The `surrogates` must have the target's {name}, {targets}, but have {surrogates_own}.")
