"""The limit on the size of one image."""

import math
from collections.abc import Sequence
from numbers import Integral

from art_vit.errors import UserError

MOST_VALUES = 4 * 4096 * 4096


def check_input_shape(shape: Sequence[int]) -> None:
    """Refuse a shape before anything of that size is made."""
    if not len(shape) or not all(isinstance(side, Integral) and side > 0 for side in shape):
        raise UserError(f"`input_shape` must hold positive whole numbers, such as (3, 224, 224), not {shape}.")
    if math.prod(map(int, shape)) > MOST_VALUES:
        raise UserError(
            f"`input_shape` {tuple(shape)} is too large. The limit is {MOST_VALUES:,} values for one image, which is "
            "four channels of 4096×4096."
        )
