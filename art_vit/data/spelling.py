"""When two spellings are the same name."""

import re
import unicodedata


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
