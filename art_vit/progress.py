"""Progress, as a bar on a terminal or in a notebook, and as plain lines in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import std
from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(std.tqdm):
    @staticmethod
    def status_printer(file: Any) -> Any:
        return lambda text: print(text, file=file, flush=True) if text else None

    def close(self) -> None:
        if not getattr(self, "disable", True):
            self.display(pos=0)
            self.disable = True
            self._decr_instances(self)


def progress(items: Iterable[Any] | None = None, title: str = "", *, verbose: bool = True, **options: Any) -> Any:
    """A `tqdm`, which takes the `options`."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(items, title, disable=not verbose, **options)
    layout = "{desc}: {n_fmt} of {total_fmt} after {elapsed}{postfix}"
    plain = {"bar_format": layout, "position": 0, "mininterval": _SECONDS_BETWEEN_LINES, "maxinterval": 3600}
    return _Lines(items, title, disable=not verbose, **options | plain)
