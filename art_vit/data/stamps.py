"""Notices files that were overwritten after a data set was opened."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .errors import DataError, reading

_UNREADABLE = "Restore the file, or make it readable."


class Stamps:
    """The size and time of change of each file, which cost far less to compare than its bytes."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self._stamps = np.array([_stamp(path) for path in paths], dtype=np.int64)
        self._digests: dict[int, bytes] = {}

    def remember(self, number: int, path: Path, content: bytes | None = None) -> None:
        """Note the file's bytes too, so that a mere touch, or a copy on a worker's machine, passes `check`."""
        if number not in self._digests and self._is_untouched(number, path):
            self._digests[number] = _digest(path) if content is None else hashlib.sha256(content).digest()

    def check(self, number: int, path: Path) -> None:
        if self._is_untouched(number, path):
            return
        stamp = _stamp(path)
        if number not in self._digests or self._digests[number] != _digest(path):
            raise DataError(
                f"{path}: was changed or removed after the data was opened. "
                "Restore it, or start again to use the data as it is now."
            )
        self._stamps[number] = stamp

    def _is_untouched(self, number: int, path: Path) -> bool:
        return tuple(self._stamps[number]) == _stamp(path)


def _stamp(path: str | Path) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:  # such as a broken link, which is reported when it is read
        return -1, -1
    return status.st_size, status.st_mtime_ns


def _digest(path: Path) -> bytes:
    with reading(path, _UNREADABLE), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
