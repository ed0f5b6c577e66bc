"""Progress, as a bar on a terminal or in a notebook, and as plain lines in a log."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from tqdm import std
from tqdm.auto import tqdm

from art_vit.plurals import plural

_SECONDS_BETWEEN_LINES = 30


class _Lines(std.tqdm):
    @staticmethod
    def status_printer(file: Any) -> Any:
        return lambda text: print(text, file=file, flush=True) if text else None

    def close(self) -> None:
        if not getattr(self, "disable", True):
            if self.leave:
                self.display(pos=0)
            self.disable = True
            self._decr_instances(self)


def _shows_bars() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress(items: Iterable[Any] | None = None, title: str = "", *, verbose: bool = True, **options: Any) -> Any:
    """A `tqdm`, which takes the `options`."""
    if _shows_bars():
        return tqdm(items, title, disable=not verbose, **options)
    units = plural(options["unit"]) if "unit" in options else ""
    # A title such as "Images" names the unit already.
    of_what = f" {units}" if units and units != title.lower() else ""
    layout = "{desc}: {n_fmt} of {total_fmt}" + of_what + " after {elapsed}{postfix}"
    plain = {"bar_format": layout, "position": 0, "mininterval": _SECONDS_BETWEEN_LINES, "maxinterval": 3600}
    # tqdm's scaling would write a count as "0.00".
    plain["unit_scale"] = False
    # After many quick items, tqdm would wait for as many slow ones before its next line.
    plain["miniters"] = 0
    return _Lines(items, title, disable=not verbose, **options | plain)


@contextmanager
def arts_bars_as_lines() -> Iterator[None]:
    """ART's attacks draw bars into a log too. Inside the block they print lines, and a short inner loop none."""

    def lines(items: Any = None, desc: str = "", *, disable: bool = False, leave: bool = True, **options: Any) -> Any:
        delay = 0 if leave else _SECONDS_BETWEEN_LINES
        return progress(items, desc, verbose=not disable, leave=leave, delay=delay, **options)

    stand_ins = {"tqdm": lines, "trange": lambda *bounds, **options: lines(range(*bounds), **options)}
    modules = [] if _shows_bars() else [each for name, each in list(sys.modules.items()) if name.startswith("art.")]
    with ExitStack() as stack:
        for module in modules:
            for name in stand_ins.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, stand_ins[name]))
        yield


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Where they would go into a log."""
    logging = sys.modules.get("transformers.utils.logging")
    with ExitStack() as stack:
        if logging and not _shows_bars() and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
