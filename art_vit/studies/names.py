"""Defences as users type them: `PRDrop`, `SND:0.02`, `PRPerm:5%+PAttnPert`."""

import re
from fractions import Fraction
from typing import Any

from art_vit import defences
from art_vit.checks import suggestion
from art_vit.defences import Defence

DEFENCES: dict[str, Any] = {
    "PRPerm": defences.PatchPermutation,
    "PRDrop": defences.PatchDrop,
    "PAttnPert": defences.AttentionPerturbation,
    "PNI": defences.ActivationNoise,
    "SND": defences.SmallNoise,
    "R&P": defences.RandomResizePad,
    "PatchShuffle": defences.PatchShuffle,
    "RFD": defences.RandomFeatureNoise,
    "AAA": defences.AAA,
}
_DEFENCE_ALIASES = {"RP": "R&P", **{kind.__name__: name for name, kind in DEFENCES.items()}}


def parse_number(text: Any) -> int | float:
    """A number, a fraction such as `8/255`, or a percentage."""
    if isinstance(text, int | float) and not isinstance(text, bool):
        return text
    top, _, bottom = str(text).strip().replace("%", "/100").partition("/")
    try:
        value = Fraction(top.strip()) / Fraction(bottom.strip() or 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a number. Write it as 0.03, 8/255 or 5%.") from None
    return int(value) if value.denominator == 1 else float(value)


def canonical(name: str, kind: str, known: dict[str, Any], aliases: dict[str, str]) -> str:
    """The listed spelling of `name`. Case, spaces, hyphens and underscores do not count."""
    spellings = {**{key: key for key in known}, **aliases}
    for spelling, listed in spellings.items():
        if re.sub(r"[-_\s]", "", spelling).lower() == re.sub(r"[-_\s]", "", name).lower():
            return listed
    raise ValueError(f"Unknown {kind} {name!r}.{suggestion(name, spellings)} The {kind}s are {', '.join(known)}.")


def defence_name(name: str) -> str:
    return canonical(name, "defence", DEFENCES, _DEFENCE_ALIASES)


def sized_options(name: str, image_size: int, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, over the defaults that depend on the image's size."""
    shuffles = DEFENCES[defence_name(name)] is defences.PatchShuffle
    return {"patch_size": 16 if image_size > 64 else 4, **options} if shuffles else options


def make_defence(name: str, strength: Any, image_size: int, **options: Any) -> Defence:
    """Without a strength, the class's default; for the two that depend on the image's size, scaled from 224 px."""
    kind = DEFENCES[defence_name(name)]
    if kind is defences.RandomResizePad and strength is None:
        strength = round(image_size * 208 / 224)
    options = sized_options(name, image_size, options)
    try:
        if strength is None:
            return kind(**options)
        return kind(
            [parse_number(s) for s in strength] if isinstance(strength, list) else parse_number(strength), **options
        )
    except TypeError as error:
        raise ValueError(f"{name} does not take these options: {', '.join(options)}.") from error


def split_defences(text: str) -> list[tuple[str, str | None]]:
    """The name and the strength of each part of a combination. `none` has no parts."""
    parts = [re.split("[:=]", part, maxsplit=1) for part in text.split("+") if part.strip().lower() != "none"]
    return [(defence_name(part[0]), part[1] if len(part) > 1 else None) for part in parts]
