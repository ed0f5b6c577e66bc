"""The arguments of `art-vit`. Each command imports its work only once they are sound, as torch takes seconds."""

import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from art_vit.cli import assess, demo, export, finetune, listing, report, run
from art_vit.cli.flags import with_groups

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(with_groups(demo.demo))
app.command()(with_groups(assess.assess))
app.command()(with_groups(run.run))
app.command("list")(listing.list_available)
app.command()(report.report)
app.command()(with_groups(finetune.finetune))
app.command()(with_groups(export.export))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"art-vit {metadata.version('art-vit')}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure how robust an image classifier is against attacks, and make it more robust."""


def _plain_warning(message: Warning | str, *_place: object, **_line: object) -> str:
    return f"Warning: {message}\n"


def main() -> None:
    # A line of our source tells the user of a command nothing.
    warnings.formatwarning = _plain_warning  # type: ignore[assignment]
    try:
        app()
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
