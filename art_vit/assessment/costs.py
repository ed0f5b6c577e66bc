"""What an assessment will cost, and how many images a limit pays for."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from art_vit.assessment.lineups import Setup
from art_vit.runs.costs import duration

# In passes: the time of a gradient, and of a query with the attack's own work.
_GRADIENT_TIME = 3.0
_QUERY_TIME = 1.3
_IMAGES_IN_TRIALS = 3
# Standard deviations. With less, shards are often cut off. With more, they are needlessly small.
_CAUTION = 1.5


@dataclass(frozen=True)
class Costs:
    """The calls and the seconds of one image: under the leading attacks, and under those that are only tried."""

    leads: np.ndarray
    trials: np.ndarray
    unit: str

    @classmethod
    def of(cls, setup: Setup) -> Self:
        plan = setup.plan
        per_call = getattr(setup.estimator, "images_per_call", None)
        judging = plan.draws + 4 if setup.traits.is_random or not setup.traits.has_gradients else 2
        totals = {True: np.array([judging * (1.0 + len(plan.threat_models)), 0]), False: np.zeros(2)}
        for attacker in setup.everyone():
            totals[attacker.leads] += np.add(attacker.cost, (judging, 0))
        # An endpoint's calls do not include the gradients of other models.
        as_calls = (1 / per_call, 0) if per_call else (1, 1)
        rates = np.array([as_calls, np.multiply((_QUERY_TIME, _GRADIENT_TIME), setup.traits.seconds_per_pass)])
        return cls(rates @ totals[True], rates @ totals[False], "calls" if per_call else "passes through a model")

    def if_none_falls(self, nb_images: int) -> np.ndarray:
        return nb_images * self.leads + min(nb_images, _IMAGES_IN_TRIALS) * self.trials

    def statement(self, nb_images: int, max_calls: int | None, max_minutes: float | None) -> str:
        calls, seconds = self.if_none_falls(nb_images)
        most_calls, most_seconds = nb_images * (self.leads + self.trials)
        text = (
            f"If every attack fails, {nb_images:,} images take about {_rounded(calls)} {self.unit} and "
            f"{duration(seconds)} on one worker. An image costs less once an attack has fooled the model on it."
        )
        if _rounded(most_calls) != _rounded(calls):
            text += f" At the very most, it takes {_rounded(most_calls)} {self.unit} and {duration(most_seconds)}."
        limits = [f"{max_calls:,} {self.unit}"] if max_calls is not None else []
        limits += [f"{max_minutes:g} minutes"] if max_minutes is not None else []
        return text + f" It stops at {' or '.join(limits)}." * bool(limits)


class Pace:
    """What the next shard may cost, judged by those that this start has finished.

    An image that falls at once costs a hundredth of one that stands, so the mean of a few images is a poor guide. The
    forecast takes each image to cost either all or nothing, which is the widest spread that the mean allows.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._nb_images = 0
        self._stated, self._spent = np.zeros((2, 2))

    @property
    def has_measured(self) -> bool:
        return bool(self._nb_images)

    def record(self, sizes: list[int], spent: np.ndarray) -> None:
        self._nb_images += sum(sizes)
        self._stated += sum(map(self._costs.if_none_falls, sizes))
        self._spent += spent

    def forecast(self, size: int) -> np.ndarray:
        """The calls and the seconds that a shard of this size will seldom exceed."""
        # One imagined image that withstands everything keeps a run of easy ones from promising too much.
        count = self._nb_images + 1
        share = (self._nb_images * self._share + 1) / count
        spread = math.sqrt(share * (1 - share) * (1 / size + 1 / count))
        return self.if_none_falls(size) * min(1.0, share + _CAUTION * spread)

    def if_none_falls(self, size: int) -> np.ndarray:
        """The stated cost, at the speed that was measured."""
        correction = self._spent / (self._stated * self._share + 1e-12) if self._share else 1.0
        return self._costs.if_none_falls(size) * correction

    @property
    def _share(self) -> float:
        """Of the stated calls, those that were needed."""
        return min(1.0, float(self._spent[0] / self._stated[0])) if self._nb_images else 0.0


def _rounded(count: float) -> str:
    """Upwards, to two digits."""
    step = 10 ** max(0, int(math.log10(max(count, 1))) - 1)
    return f"{math.ceil(count / step) * step:,}"
