"""AAA, "adversarial attack on attackers" (Chen et al. 2022)."""

from typing import Any

import numpy as np
from art.defences.postprocessor import Postprocessor
from scipy.special import logsumexp

from art_vit.checks import check_number
from art_vit.defences.base import DeclaredDefence, describe
from art_vit.errors import UserError


def mirror_margin(margin: Any, period: float) -> Any:
    """Reflect a margin about the middle of its period. Doing so twice gives the margin back."""
    return (2 * (margin // period) + 1) * period - margin


class AAA(DeclaredDefence, Postprocessor):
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

    def __call__(self, preds: np.ndarray) -> np.ndarray:
        if preds.shape[1] > 2 and len(preds) and (preds >= 0).all() and np.allclose(preds.sum(1), 1, atol=1e-4):
            raise UserError("AAA works on logits, but the model returns probabilities. Remove its final softmax.")
        order = np.argsort(-preds, axis=1, kind="stable")
        ranked = np.take_along_axis(preds, order, axis=1).astype(np.float64)
        top = ranked[:, :1].copy()
        ranked -= top
        wanted_odds = np.exp(logsumexp(ranked[:, 1:] / self.temperature, axis=1, keepdims=True))
        ranked[:, 1] = -np.maximum(mirror_margin(-ranked[:, 1], self.period), 1e-4)
        if preds.shape[1] > 2:
            second = ranked[:, 1:2]
            rest = ranked[:, 2:]
            missing_odds = np.maximum(wanted_odds - np.exp(second), 1e-3 * np.exp(second) + 1e-300)
            shift = np.log(missing_odds) - logsumexp(rest, axis=1, keepdims=True)
            rest += np.minimum(shift, second - rest[:, :1] - 1e-4)
        reported = np.empty_like(preds)
        np.put_along_axis(reported, order, ranked + top, axis=1)
        return reported

    def _check_params(self) -> None:
        check_number("period", self.period, above=True)
        check_number("temperature", self.temperature, above=True)

    def __repr__(self) -> str:
        return describe(self, self.params)
