"""What an assessment will cost, and whether its limits pay for a figure."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from art_vit.evaluation.plans import Setup
from art_vit.plurals import counted
from art_vit.runs.costs import Rates, duration
from art_vit.runs.limits import Spending

# About so many images of a shard meet the attacks that are only tried.
_IMAGES_IN_TRIALS = 3
# The passes that rank an example by its margin, beside those that judge it.
_MARGIN_DRAWS = 4


@dataclass(frozen=True)
class Costs:
    """The calls and the seconds of one image: under the main attacks, and under those that are only tried."""

    main: np.ndarray
    trials: np.ndarray
    unit: str

    @classmethod
    def of(cls, setup: Setup) -> Self:
        plan = setup.plan
        judging = plan.effort.draws + _MARGIN_DRAWS if setup.traits.is_random or not setup.traits.has_gradients else 2
        # Queries and gradients.
        main = np.array([judging * (1.0 + len(plan.threat_models)), 0])
        trials = np.zeros(2)
        for attacker in setup.everyone():
            total = main if attacker.meets_all else trials
            total += np.add(attacker.cost, (judging, 0))
        per_call = getattr(setup.estimator, "images_per_call", None)
        rates = Rates.from_pass(setup.traits.seconds_per_pass)
        # An endpoint's calls do not include the gradients of other models.
        prices = np.array([(1 / per_call, 0) if per_call else (1, 1), (rates.query, rates.gradient)])
        return cls(prices @ main, prices @ trials, "calls" if per_call else "passes through a model")

    def if_attacks_fail(self, nb_images: int) -> np.ndarray:
        """The calls and the seconds of so many images, if the model withstands every attack."""
        return nb_images * self.main + min(nb_images, _IMAGES_IN_TRIALS) * self.trials

    def at_most(self, nb_images: int) -> np.ndarray:
        return nb_images * (self.main + self.trials)

    def statement(self, nb_images: int, shard_size: int, spending: Spending) -> str:
        usual = self.if_attacks_fail(nb_images)
        most = self.at_most(nb_images)
        sentences = [
            f"If every attack fails, {nb_images:,} images take about {self._spelled(usual)} on one worker.",
            "An image costs less once an attack has fooled the model on it.",
        ]
        if _rounded(most[0]) != _rounded(usual[0]):
            sentences.append(f"At the very most, it takes {self._spelled(most)}.")
        left = np.maximum(0, [spending.calls_left, spending.seconds_left])
        limits = [f"{left[0]:,.0f} more {self.unit}"] if math.isfinite(left[0]) else []
        if math.isfinite(left[1]):
            limits.append(duration(left[1]))
        if limits:
            sentences.append(f"It stops after {' or '.join(limits)}.")
        if (self.if_attacks_fail(shard_size) > left).any():
            sentences.append(f"That may be too little for a figure. {self.advice(shard_size)}")
        return " ".join(sentences)

    def advice(self, shard_size: int) -> str:
        """What to do about a limit that finishes no shard."""
        return (
            f"A figure needs one finished group of {counted(shard_size, 'image')}, which takes up to about "
            f"{self._spelled(self.if_attacks_fail(shard_size))}. Raise the limit, or run again with the same folder, "
            "which keeps the finished attacks. Fewer images, queries or threat models cost less."
        )

    def _spelled(self, cost: np.ndarray) -> str:
        calls, seconds = cost
        return f"{_rounded(calls):,} {self.unit} and {duration(seconds)}"


def _rounded(count: float) -> int:
    """Round up to two digits."""
    step = 10 ** max(0, int(math.log10(max(count, 1))) - 1)
    return math.ceil(count / step) * step
