"""The flags of `art-vit report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(help="The folder of a run, finished or not.")],
    out: Annotated[Path | None, Option(help="Where to write the report. By default FOLDER/report.")] = None,
) -> int:
    """Write a run's report again: an HTML page, tables and figures. The status is 4 if a requirement is not met."""
    from art_vit.commands.report import NOT_MET, report_on

    return NOT_MET if report_on(folder, out).met is False else 0
