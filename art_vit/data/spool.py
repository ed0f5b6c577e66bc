"""Random access, in constant memory, to formats that can only be read from the start."""

import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable
from typing import IO


class Spool:
    """Copies each part of a source to an anonymous temporary file when one of its records is first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._file: IO[bytes]
        self._offsets: dict[int, array[int]] = {}

    def __reduce__(self) -> tuple[type["Spool"], tuple[()]]:
        return Spool, ()

    def record(self, part: int, row: int, read_part: Callable[[], Iterable[bytes]]) -> bytes:
        with self._lock:
            if self._owner != os.getpid():  # a forked worker must not share its parent's file position
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
                weakref.finalize(self, self._file.close)
                self._owner = os.getpid()
                self._offsets = {}
            if part not in self._offsets:
                self._offsets[part] = self._append(read_part())
            start, end = self._offsets[part][row : row + 2]
            self._file.seek(start)
            return self._file.read(end - start)

    def _append(self, records: Iterable[bytes]) -> "array[int]":
        try:
            offsets = array("q", [self._file.seek(0, os.SEEK_END)])
            for record in records:
                offsets.append(offsets[-1] + self._file.write(record))
            self._file.flush()
        except OSError as error:
            cure = f"Images cannot be unpacked into {tempfile.gettempdir()}. Free some space there, or set TMPDIR."
            raise OSError(error.errno, f"{error.strerror}. {cure}") from error
        return offsets
