"""Names as users and files spell them. This module imports no other, so that a command starts at once."""

import re
import unicodedata
from collections.abc import Iterable


def writable(text: str) -> str:
    """`text` with the bytes of a file name that is not UTF-8 written as escapes, so that any file can hold it."""
    return text.encode("utf-8", "backslashreplace").decode()


def composed(name: str) -> str:
    """One form for an accent, which macOS stores apart from its letter."""
    return unicodedata.normalize("NFC", writable(name))


def loosely(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def bare(heading: str) -> str:
    """In lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", loosely(heading))


def words(name: str) -> list[str]:
    """The words of `seg_train`, `TestSet` or `test1`, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", composed(name)).lower())


def public_url(url: str) -> str:
    """The URL without its credentials, query and fragment."""
    return re.sub(r"//[^/]*@", "//", re.split("[?#]", url)[0])


def listed_names(names: object) -> list[str] | None:
    """Class names from a list, or from a table between indices and names, such as transformers' `id2label`.

    The result is None for anything else, and for a table that lacks an index.
    """
    if isinstance(names, dict):
        is_by_name = set(map(repr, names.values())) == set(map(str, range(len(names))))
        pairs = zip(names.values(), names, strict=True) if is_by_name else names.items()
        by_index = {str(index): name for index, name in pairs}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return [str(name) for name in names]
    return None


def are_reordered(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two lists of classes have some of the same names in other places, in any spelling."""
    pairs = [(loosely(str(one)), loosely(str(other))) for one, other in zip(first, second, strict=False)]
    differing = [(one, other) for one, other in pairs if one != other]
    # One name alone may stand for two classes, as ImageNet's "crane" does.
    return len({name for name, _ in differing} & {name for _, name in differing}) > 1
