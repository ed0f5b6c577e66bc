"""What each command of `art-vit` does. `art_vit.cli` only parses their arguments."""

import sys
from collections.abc import Callable, Sequence

# From changes to its flags to the words of the command that was typed.
Again = Callable[..., list[str]]

# The exit statuses beyond 0, 1 for an error and 2 for a mistyped command.
INCOMPLETE = 3
NOT_MET = 4
INTERRUPTED = 130


def dry_run_status(has_requirements: bool) -> int:
    if not has_requirements:
        return 0
    print("A dry run checks no requirement. Leave out --dry-run to get a verdict.", file=sys.stderr)
    return NOT_MET


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table. A row with fewer cells than the first may run over the columns."""
    whole = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
