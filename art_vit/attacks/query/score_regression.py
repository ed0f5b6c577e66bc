"""A score attack that withstands a random defence."""

import math
from dataclasses import field, replace
from functools import partial

import torch
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.regression import Regression, RegressionAttack
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.settings import with_settings
from art_vit.threats.geometry import unit


@register_attack("ScoreRegression")
@with_settings
class ScoreRegression(RegressionAttack, ScoreAttack):
    """Regresses the margin on pairs of large, opposite probes around its example.

    It takes the arguments of `RegressionAttack`, and `margin` and `aaa_period` as other score attacks do.
    """

    declaration = replace(
        ScoreAttack.declaration,
        norms=(math.inf, 2.0),
        takes_mask=True,
        probes_leave_radius=True,
        withstands_noise=lambda attack: True,
    )

    # It always reads afresh.
    reread: bool = field(default=True, init=False)

    def _search(self, search: ScoreSearch) -> Tensor:
        return _OnScores(self, search).run(self._iterations())


class _OnScores(Regression):
    search: ScoreSearch

    def _nb_changes(self, nb_probes: int) -> int:
        return nb_probes // 2

    def _responses(self, ids: Tensor, changes: Tensor, progress: float) -> Tensor:
        centres = self._offsets(ids).add_(self.search.clean[ids])
        losses = partial(self.search.probe, within_budget=True)
        plus, minus = self._answers(losses, ids, centres, torch.cat([changes, -changes])).chunk(2, 1)
        return unit((minus - plus).nan_to_num(0, 0, 0)) * math.sqrt(len(changes))
