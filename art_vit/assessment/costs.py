"""What an assessment will cost, and how many images a limit pays for."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from art_vit.assessment.lineups import Setup
from art_vit.studies.estimates import duration

# In passes: the time of a gradient, and of a query with the attack's own work.
_GRADIENT_TIME, _QUERY_TIME = 3.0, 1.3
_IMAGES_IN_TRIALS = 3


@dataclass(frozen=True)
class Costs:
    """The calls and the seconds of one image: under the leading attacks, and under those that are only tried."""

    leads: np.ndarray
    trials: np.ndarray
    unit: str

    @classmethod
    def of(cls, setup: Setup) -> Self:
        plan, per_call = setup.plan, getattr(setup.estimator, "images_per_call", None)
        judging = plan.draws + 4 if setup.traits.is_random or not setup.traits.has_gradients else 2
        totals = {True: np.array([judging * (1.0 + len(plan.threat_models)), 0]), False: np.zeros(2)}
        for attacker in setup.everyone():
            totals[attacker.leads] += np.add(attacker.cost, (judging, 0))
        # An endpoint's calls do not include the gradients of other models.
        as_calls = (1 / per_call, 0) if per_call else (1, 1)
        rates = np.array([as_calls, np.multiply((_QUERY_TIME, _GRADIENT_TIME), setup.traits.seconds_per_pass)])
        return cls(rates @ totals[True], rates @ totals[False], "calls" if per_call else "passes through a model")

    def affordable(self, left: np.ndarray) -> float:
        """The images that the calls and seconds that are `left` pay for, even if none falls."""
        in_trials = np.minimum(left / (self.leads + self.trials + 1e-12), _IMAGES_IN_TRIALS)
        return float(((left - in_trials * self.trials) / (self.leads + 1e-12)).min())

    def statement(self, nb_images: int, max_calls: int | None, max_minutes: float | None) -> str:
        calls, seconds = nb_images * self.leads + min(nb_images, _IMAGES_IN_TRIALS) * self.trials
        most_calls, most_seconds = nb_images * (self.leads + self.trials)
        text = (
            f"If no image falls, {nb_images:,} images take about {_rounded(calls)} {self.unit} and "
            f"{duration(seconds)} on one worker. Each image that falls costs less. If every attack has to meet every "
            f"image, it is {_rounded(most_calls)} and {duration(most_seconds)}."
        )
        limits = [f"{max_calls:,} {self.unit}"] if max_calls is not None else []
        limits += [f"{max_minutes:g} minutes"] if max_minutes is not None else []
        return text + f" It stops at {' or '.join(limits)}." * bool(limits)


def _rounded(count: float) -> str:
    """Upwards, to two digits."""
    step = 10 ** max(0, int(math.log10(max(count, 1))) - 1)
    return f"{math.ceil(count / step) * step:,}"
