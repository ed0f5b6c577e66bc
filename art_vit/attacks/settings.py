"""An attack's settings, each written once: as a field of its class, whose annotation says which values are allowed."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial, wraps
from types import NoneType
from typing import Annotated, Any, TypeVar, dataclass_transform, get_args

from art_vit.checks import check_choice, check_count, check_number

AttackClass = TypeVar("AttackClass", bound=type[Any])
Check = Callable[[str, Any], None]


def one_of(*choices: object) -> Check:
    return partial(check_choice, choices=choices)


def within(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


Count = Annotated[int, check_count]
CountOrZero = Annotated[int, partial(check_count, low=0)]
NonNegative = Annotated[float, check_number]
Positive = Annotated[float, partial(check_number, above=True)]
Share = Annotated[float, within(0, 1)]
PositiveShare = Annotated[float, partial(check_number, high=1, above=True)]
Flag = Annotated[bool, one_of(False, True)]


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
def with_settings(kind: AttackClass) -> AttackClass:
    """Make a `BaseAttack` a dataclass, whose fields are its keywords and its `attack_params`."""
    dataclass(eq=False, repr=False, kw_only=True)(kind)
    kind.attack_params = [each.name for each in fields(kind) if each.init]
    store = kind.__init__

    @wraps(store)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        if "classifier" in keywords:
            # Some of ART's classes have this name for it.
            keywords["estimator"] = keywords.pop("classifier")
        for name in [name for name in keywords if name not in ("estimator", *kind.attack_params)]:
            self._check_other_keyword(name, keywords.pop(name))
        store(self, *arguments, **keywords)

    kind.__init__ = __init__
    return kind


def check_settings(attack: Any) -> None:
    """Run the checks in the annotation of each field. `X | None` also allows None."""
    for setting in fields(attack):
        value = getattr(attack, setting.name)
        kinds = get_args(setting.type) if NoneType in get_args(setting.type) else (setting.type,)
        if value is not None or NoneType not in kinds:
            for check in getattr(kinds[0], "__metadata__", ()):
                check(setting.name, value)
