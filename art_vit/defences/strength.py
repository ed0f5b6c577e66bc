"""The range of a defence's strength."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np

from art_vit.checks import check_choice, check_number
from art_vit.errors import UserError

_RUNG = 0.07
_MOST_EVEN_RUNGS = 256
_REFERENCE_SIDE = 224


@dataclass(frozen=True)
class StrengthRange:
    """Set one as a defence's class attribute `strength_range`. The strength may also fall as the defence grows.

    Two whole numbers that lie more than 1 apart, such as 95 and 10, stand for the whole numbers between them.

    :param usual: The part that a trade-off curve covers, such as a paper's range. By default all of it.
    :param unit: `"pixel range"` where the values are for pixels in 0…1, and `"side"` where they are for 224 px.
    """

    weakest: float
    strongest: float
    usual: tuple[float, float] | None = None
    unit: Literal["pixel range", "side"] | None = None

    def __post_init__(self) -> None:
        check_number("weakest", self.weakest)
        check_number("strongest", self.strongest)
        check_choice("unit", self.unit, (None, "pixel range", "side"))
        if self.weakest == self.strongest:
            raise UserError(f"A range of strengths needs two different ends, but both are {self.weakest}.")

    def __str__(self) -> str:
        ends = f"{self.weakest:g} to {self.strongest:g}"
        return f"{ends} at {_REFERENCE_SIDE} px" if self.unit == "side" else ends

    @property
    def is_whole(self) -> bool:
        ends = self.weakest, self.strongest
        return all(isinstance(end, Integral) for end in ends) and abs(ends[0] - ends[1]) > 1

    def spread(self, count: int, side: int, span: float = 1.0) -> list[float]:
        """Even steps over the usual range, weakest first."""
        values = np.linspace(*(self.usual or (self.weakest, self.strongest)), count) * self._scale(side, span)
        return list(dict.fromkeys(values.astype(int).tolist() if self.is_whole else values.round(5).tolist()))

    def ladder(self, side: int, span: float = 1.0) -> list[float]:
        """Fine steps over the whole range, weakest first: 7% apart, or even where an end is 0."""
        first, last = (end * self._scale(side, span) for end in (self.weakest, self.strongest))
        if self.is_whole:
            count = min(abs(int(last) - int(first)) + 1, _MOST_EVEN_RUNGS)
            return np.linspace(int(first), int(last), count).round().astype(int).tolist()
        if first and last:
            values = np.exp(np.arange(np.log(first), np.log(last), _RUNG * np.sign(last - first)))
        else:
            values = np.linspace(first, last, _MOST_EVEN_RUNGS + 1)[1:]
        return [*(float(f"{value:.3g}") for value in values[:-1]), last]

    def _scale(self, side: int, span: float) -> float:
        return {None: 1.0, "pixel range": span, "side": side / _REFERENCE_SIDE}[self.unit]


RATES = StrengthRange(0.002, 0.9, usual=(0.01, 0.1))
FEATURE_SIGMAS = StrengthRange(0.001, 20.0, usual=(0.001, 0.2))
