"""Intervals and tests over images. Draws of a defence on one image are not independent, so images are the unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from art_vit.errors import UserError

VOID = "void"
OUTDATED = "outdated"
_ENOUGH_TO_JUDGE = 20
# An interval may miss 5% of the time in all: at the planned number of images, or at any number before it.
_MISSES_AT_THE_END = 0.04
_MISSES_ON_THE_WAY = 0.01


@dataclass(frozen=True)
class Share:
    """A mean over `count` images, with its 95% interval. All three numbers are NaN where there are no images.

    `mark` is `"void"` where a check of the attack failed, and `"outdated"` where the code has been corrected since.
    """

    value: float
    low: float
    high: float
    count: int
    mark: str = ""

    @property
    def is_void(self) -> bool:
        return self.mark == VOID

    def __str__(self) -> str:
        text = f"{self.value:.1%} ({self.low * 100:.1f}–{self.high * 100:.1f})" if self.count else "no images"
        return f"{self.mark}: {text}" if self.mark else text


def share(values: np.ndarray, void: bool = False, *, is_final: bool = True, error: float = 0.0) -> Share:
    """A mean whose interval holds 95% of the time, even if one looks after each image and stops at will.

    For values between 0 and 1 the interval errs on the wide side, since their variance is at most p(1 − p).

    :param is_final: These are all the images that were planned.
    :param error: The chance that an image counts by mistake, as under a proof from samples. It lowers the lower end.
    """
    if not len(values):
        return Share(math.nan, math.nan, math.nan, 0)
    low, high = (final_interval if is_final else _running_interval)(float(np.sum(values)), len(values))
    low = max(0.0, (low - error) / (1 - error))
    return Share(float(np.mean(values)), low, high, len(values), VOID if void else "")


def final_interval(total: float, count: int) -> tuple[float, float]:
    """Clopper and Pearson's. Wilson's misses too often near 0 and 1 for a requirement to rest on it."""
    tail = _MISSES_AT_THE_END / 2
    low = special.betaincinv(total, count - total + 1, tail) if total > 0 else 0.0
    high = special.betaincinv(total + 1, count - total, 1 - tail) if total < count else 1.0
    return float(low), float(high)


def _running_interval(total: float, count: int) -> tuple[float, float]:
    """Robbins's confidence sequence: the means that fit the values at least a hundredth as well as a uniform mix."""
    floor = special.betaln(total + 1, count - total + 1) + math.log(_MISSES_ON_THE_WAY)
    mean = total / count

    def excess(p: float) -> float:
        return special.xlogy(total, p) + special.xlog1py(count - total, -p) - floor

    low, high = (optimize.brentq(excess, mean, end) if excess(end) < 0 else round(end) for end in (1e-12, 1 - 1e-12))
    return float(low), float(high)


def error_over(submissions: int, error: float) -> float:
    """Half of a sampled proof's chance of error is that of one answer, which each further submission adds again."""
    return error * (submissions + 1) / 2


def is_near_chance(accuracy: float, nb_images: int, nb_classes: int) -> bool:
    return nb_images >= _ENOUGH_TO_JUDGE and accuracy <= min(2 / nb_classes + 0.02, 1 / nb_classes + 0.1)


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Two-sided, for equal means on the same images: McNemar's exact test for 0s and 1s, else a sign-flip test."""
    differences = np.asarray(first, float) - np.asarray(second, float)
    differences = differences[differences != 0]
    if np.allclose(np.abs(differences), np.abs(differences[:1])):
        return (
            float(stats.binomtest(int((differences > 0).sum()), len(differences)).pvalue) if len(differences) else 1.0
        )
    test = stats.permutation_test((differences,), np.mean, permutation_type="samples", batch=100, random_state=0)
    return float(test.pvalue)


@dataclass(frozen=True)
class PValue:
    """`value` is corrected for the `nb_tests` that were made together."""

    value: float
    uncorrected: float
    nb_tests: int

    def __str__(self) -> str:
        return "< 0.001" if self.value < 0.001 else f"{self.value:.2g}"


def against_leader(leader: np.ndarray, others: Sequence[np.ndarray]) -> list[PValue]:
    """Paired tests on the same images, corrected for their number by Holm's (1979) method."""
    single = np.array([paired_p_value(leader, other) for other in others])
    order = np.argsort(single)
    corrected = np.empty_like(single)
    corrected[order] = np.maximum.accumulate(single[order] * np.arange(len(single), 0, -1)).clip(max=1)
    return [PValue(p, own, len(single)) for p, own in zip(corrected.tolist(), single.tolist(), strict=True)]


def margin_of_error(values: np.ndarray) -> float:
    """Half of the 95% interval of their mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def survives_repeats(held: np.ndarray, nb_draws: int, repeats: int) -> np.ndarray:
    """For each image, the unbiased estimate of holding `repeats` times running, from `held` of `nb_draws` draws."""
    if not 1 <= repeats <= nb_draws:
        raise UserError(f"`repeats` must be from 1 to the {nb_draws} draws that were taken, not {repeats}.")
    return special.comb(held, repeats) / special.comb(nb_draws, repeats)
