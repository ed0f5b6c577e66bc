"""AAA, "adversarial attack on attackers" (Chen et al. 2022, https://arxiv.org/abs/2205.12134)."""

import torch
from torch import Tensor

from art_vit.checks import check_number
from art_vit.defences.base import (
    DeclaredDefence,
    TensorPostprocessor,
    check_score_per_class,
    describe,
    is_largest,
    rejections,
    sum_to_one,
)
from art_vit.errors import UserError

_LEAST_GAP = 1e-4  # between two ranks, in logits
_LEAST_ODDS = 1e-3  # of all lower classes together, against the second
_LARGEST_EXPONENT = 80  # that float32 holds
_SUM_TOLERANCE = 1e-4


def mirror_margin(margin: Tensor, period: float) -> Tensor:
    """Reflect a margin about the middle of its period. Doing so twice gives the margin back."""
    return (2 * margin.div(period, rounding_mode="floor") + 1) * period - margin


class AAA(DeclaredDefence, TensorPostprocessor):
    """Reports logits whose top-two margin runs backwards within each period, and never changes the label.

    The classes below the top two are shifted together, as far as their rank allows, to keep the top probability.

    :param period: The length τ of a period, in logits.
    :param temperature: The calibration temperature of the top probability.
    """

    name = "AAA"
    params = ["period", "temperature"]

    def __init__(self, period: float = 6.0, *, temperature: float = 1.0) -> None:
        super().__init__(is_fitted=True, apply_fit=False, apply_predict=True)
        self.period = period
        self.temperature = temperature
        self._check_params()

    def forward(self, scores: Tensor) -> Tensor:
        check_score_per_class(self, scores)
        is_telling = not torch.compiler.is_exporting() and scores.shape[1] > 2 and len(scores) > 0
        if is_telling and sum_to_one(scores, _SUM_TOLERANCE):
            raise UserError("AAA works on logits, but the model returns probabilities. Remove its final softmax.")
        top = scores.amax(1, keepdim=True)
        is_top = is_largest(scores)
        others = (scores - top).masked_fill(is_top, -torch.inf)
        # Mirror the margin between the top two.
        is_second = is_largest(others)
        second = -mirror_margin(-others.amax(1, keepdim=True), self.period).clamp_min(_LEAST_GAP)
        rest = others.masked_fill(is_second, -torch.inf)
        if scores.shape[1] > 2:
            # Shift the rest so that the odds against the top class stay, but not above the second class.
            wanted_odds = (others / self.temperature).logsumexp(1, keepdim=True)
            missing_odds = ((wanted_odds - second).clamp_max(_LARGEST_EXPONENT).exp() - 1).clamp_min(_LEAST_ODDS)
            shift = second + missing_odds.log() - rest.logsumexp(1, keepdim=True)
            rest = rest + torch.minimum(shift, second - rest.amax(1, keepdim=True) - _LEAST_GAP)
        return torch.where(is_top | rejections(scores)[:, None], scores, top + torch.where(is_second, second, rest))

    def _check_params(self) -> None:
        check_number("period", self.period, above=True)
        check_number("temperature", self.temperature, above=True)

    def __repr__(self) -> str:
        return describe(self, self.params)
