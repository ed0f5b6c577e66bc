"""Making any defence, ours or not, at a strength."""

import inspect
from collections.abc import Callable
from typing import Any

from art_vit.defences.base import InputDefence
from art_vit.defences.foreign import READS_PROBABILITIES, STOCK_RANGES, OnProbabilities
from art_vit.defences.strength import StrengthRange
from art_vit.errors import UserError

DefenceKind = Callable[..., Any]
RangeLike = StrengthRange | tuple[float, float]
_NOT_STRENGTHS = {"clip_values", "channels_first", "apply_fit", "apply_predict", "is_fitted", "device_type", "seed"}


def strength_argument(kind: DefenceKind) -> str | None:
    """The first argument that is the defence's own, and does not describe the images or ART's use of it."""
    for name, argument in inspect.signature(kind).parameters.items():
        if name not in _NOT_STRENGTHS and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            return name
    return None


def declared_range(kind: DefenceKind) -> StrengthRange | None:
    stock = next((STOCK_RANGES[parent] for parent in getattr(kind, "__mro__", ()) if parent in STOCK_RANGES), None)
    own = getattr(kind, "strength_range", None)
    return stock if own is None else _as_range(own)


def range_of(kind: DefenceKind, given: RangeLike | None = None) -> StrengthRange:
    found = declared_range(kind) if given is None else _as_range(given)
    if found is None:
        raise UserError(
            f"{getattr(kind, '__name__', kind)} has no known range. Give it a `strength_range`, which is its weakest "
            "and its strongest setting."
        )
    return found


def build_defence(
    kind: DefenceKind, strength: Any, *, clip_values: Any = (0.0, 1.0), channels_first: bool = True, **options: Any
) -> Any:
    """Without a strength, at its default. The pixel range and the layout go to a class that asks for them."""
    name = getattr(kind, "__name__", "The defence")
    arguments = inspect.signature(kind).parameters
    described = {"clip_values": clip_values, "channels_first": channels_first}
    if inspect.isclass(kind) and issubclass(kind, InputDefence):
        del described["channels_first"]  # The estimator sets it.
    options = {**{key: value for key, value in described.items() if key in arguments}, **options}
    argument = strength_argument(kind)
    if strength is None:
        made = kind(**options)
    elif argument is None:
        raise UserError(f"{name} takes no strength.")
    else:
        made = (
            kind(strength, **options) if argument == next(iter(arguments)) else kind(**{argument: strength}, **options)
        )
    if not getattr(made, "apply_predict", True):
        raise UserError(f"{name} acts only in training, so the model would be undefended. Set `apply_predict`.")
    return OnProbabilities(made) if isinstance(made, READS_PROBABILITIES) else made


def _as_range(value: RangeLike) -> StrengthRange:
    if isinstance(value, StrengthRange):
        return value
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise UserError(f"`strength_range` must be the weakest and the strongest setting, not {value!r}.")
    return StrengthRange(*value)
