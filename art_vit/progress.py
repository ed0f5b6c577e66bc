"""Progress, as a bar on a terminal or in a notebook, and as plain lines in a log."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm.auto import tqdm

from art_vit.plurals import plural

_SECONDS_BETWEEN_LINES = 30


class _Lines:
    """A file for tqdm that prints each state of a bar on a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def shows_bars() -> bool:
    """Whether progress goes to a terminal or a notebook, and not to a log."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress(items: Iterable[Any] | None = None, title: str = "", *, verbose: bool = True, **options: Any) -> Any:
    """Return a `tqdm` with these `options`. In a log it prints a line every half minute."""
    if shows_bars():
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
    return tqdm(items, title, file=_Lines(), disable=not verbose, **options | plain)


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Turn off the progress bars of transformers, where they would go into a log."""
    logging = sys.modules.get("transformers.utils.logging")
    with ExitStack() as stack:
        if logging and not shows_bars() and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
