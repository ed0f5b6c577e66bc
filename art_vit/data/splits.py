"""The choice among a source's training, validation and test images."""

from collections.abc import Collection

from .errors import DataError

_SPELLINGS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
}


def split_named(word: str) -> str | None:
    """The split that `word` spells, if any."""
    return _SPELLINGS.get(word.lower())


def choose_split(available: Collection[str], wanted: str | None, place: object) -> str:
    """The entry of `available` that `wanted` means. The default is the test split, else the validation split."""
    for name in [wanted] if wanted else ["test", "validation"]:
        for entry in sorted(available):
            if (split_named(entry) or entry) == (split_named(name) or name):
                return entry
    raise DataError(
        f"{place}: has no {wanted or 'test'!r} split. Set the split to one of: {', '.join(sorted(available))}."
    )
