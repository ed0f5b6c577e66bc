"""The flags of `art-vit report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(help="The folder of a run, finished or not.")],
    out: Annotated[Path | None, Option(help="Where to write the report. By default FOLDER/report.")] = None,
) -> None:
    """Write a run's report again: an HTML page, tables and figures."""
    from art_vit.commands.report import report_on

    report_on(folder, out)
