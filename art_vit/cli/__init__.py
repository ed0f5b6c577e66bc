"""The arguments of `art-vit`. Each command imports its work only once they are sound, as torch takes seconds."""

import argparse
import functools
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from art_vit.cli import assess, demo, export, finetune, run
from art_vit.cli.flags import with_groups
from art_vit.errors import MissingExtra, UserError
from art_vit.opening.description import without_secrets
from art_vit.runs.folder import clear_verdict


class _Commands(TyperGroup):
    """Sees to it that no earlier verdict outlives a failed start, even one whose flags cannot be parsed."""

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        context.meta["words"] = list(words)
        return super().parse_args(context, words)

    def invoke(self, context: Any) -> Any:
        words = context.meta["words"]
        folder = _verdict_folder(words)
        if folder is not None and "--dry-run" not in words:
            clear_verdict(folder)
        try:
            return super().invoke(context)
        except Exception as error:
            # A dry run that ends well leaves the folder alone.
            if folder is not None and "--dry-run" in words:
                clear_verdict(folder)
            # A usage error repeats what was typed.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = without_secrets(message)
            raise


def _verdict_folder(words: list[str]) -> Path | None:
    """Where the command in `words` would write its verdict, whatever else is wrong with them."""
    if words[0] not in ("assess", "run") or "--help" in words:
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?", type=Path)
    known, others = parser.parse_known_args(words[1:])
    if words[0] == "assess":
        return known.out or assess.DEFAULT_OUT
    studies = [word for word in others if word.lower().endswith(".toml")] or others[:1]
    return known.out or run.default_out(next((Path(word) for word in studies if not word.startswith("-")), None))


def _exiting(command: Callable[..., int | None]) -> Callable[..., None]:
    """Only what the command returns sets the exit status, and no code of the user's."""

    @functools.wraps(command)
    def exit_with_status(**values: Any) -> None:
        try:
            status = command(**values)
        except (SystemExit, typer.Exit) as error:
            raise UserError(f"Code of yours ended the command with {error!r} before its work was done.") from error
        if status:
            raise typer.Exit(status)

    return exit_with_status


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": demo.demo,
    "assess": assess.assess,
    "run": run.run,
    "list": run.list_available,
    "report": run.report,
    "finetune": finetune.finetune,
    "export": export.export,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_exiting(with_groups(_command)))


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
    except (UserError, OSError, MissingExtra) as error:
        sys.exit(f"Error: {without_secrets(str(error))}")
